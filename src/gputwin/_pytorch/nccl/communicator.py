"""NCCL's collectives, with its checks and its streams. `native/collectives.h` calls these."""

import atexit
import contextlib
import datetime
import hashlib
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false, suggest_memory_format
from torch.distributed import ReduceOp

from gputwin._pytorch.activation import MACHINE_VARIABLE
from gputwin._pytorch.bridge import BRIDGE, caveat
from gputwin._pytorch.kernels.elementwise import type_name
from gputwin._pytorch.nccl.transport import Transport
from gputwin._pytorch.nccl.work import Work
from gputwin._runtime.streams import Stream

Tensors = list[Tensor]
_UNSUPPORTED = torch.int16, torch.uint16, torch.uint32, torch.uint64
_BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
_GATHERING = (
    "output tensor must have the same type as input tensor",
    "output tensor size must be equal to world_size times input tensor size",
)
_SCATTERING = (
    "input tensor must be the same type as the output tensor.",
    "input tensor must be the same size as output size times world size",
)


def _require(holds: object, message: str, kind: type[Exception] = ValueError) -> None:
    if not holds:
        raise kind(message)


def _flat(tensor: Tensor) -> Tensor:
    """NCCL sees a tensor as the bytes that it spans."""
    return BRIDGE.native.host_alias(tensor).as_strided((tensor.numel(),), (1,))


class Communicator:
    def __init__(self, transport: Transport, is_nccl: bool = True) -> None:
        self._transport = transport
        self._rank, self._size, self._is_nccl = transport.rank, transport.size, is_nccl
        self._streams: dict[int, Stream] = {}
        self._connected: set[int] = set()
        self._receiving: list[Work] = []
        self._batch: list[Work] | None = None
        self._count = 0
        atexit.register(self._close_at_exit, os.getpid())

    # Collectives. A root of -1 means every rank.

    def broadcast(self, tensors: Tensors, root: int, own_stream: bool) -> Work:
        (host,) = map(_flat, self._checked(*tensors))
        uses = (tensors, []) if root == self._rank else ([], tensors)
        run = lambda: self._transport.broadcast(host, root)  # noqa: E731
        return self._launch("broadcast", *uses, run, own_stream, results=tensors)

    def reduce(self, tensors: Tensors, op: Any, root: int, own_stream: bool) -> Work:
        hosts, receives = list(map(_flat, self._checked(*tensors))), root in (-1, self._rank)
        self._require_reducible(tensors[0].dtype, op)

        def run() -> None:
            for host in hosts:
                total = self._transport.reduced(host, op)
                if receives:
                    host.copy_(total)

        name = "all_reduce" if root < 0 else "reduce"
        return self._launch(name, tensors, tensors * receives, run, own_stream, results=tensors)

    def gather(self, lists: list[Tensors], inputs: Tensors, root: int, own_stream: bool) -> Work:
        (tensor,), outputs = self._checked(*inputs), lists[0] if lists else []
        host, targets = _flat(tensor), list(map(BRIDGE.native.host_alias, outputs))
        _require(
            len(outputs) == self._size * (root in (-1, self._rank)), "Incorrect output list size"
        )

        def run() -> None:
            parts = [host.new_empty(t.numel()) for t in targets or [host] * self._size]
            self._transport.gather(parts, host)
            for target, part in zip(targets, parts, strict=False):
                same = target.shape == tensor_shape
                target.copy_(
                    part.as_strided(target.shape, strides) if same else part.view(target.shape)
                )

        tensor_shape, strides = tensor.shape, tensor.stride()
        name, buffers = ("gather", []) if root >= 0 else ("all_gather", self._buffer_for(outputs))
        return self._launch(name, inputs, outputs, run, own_stream, buffers)

    def gather_into(self, outputs: Tensors, inputs: Tensors, own_stream: bool) -> Work:
        pairs = self._wholes_and_parts(outputs, inputs, _GATHERING)

        def run() -> None:
            for whole, part in pairs:
                self._transport.gather(list(whole.view(self._size, len(part))), part)

        return self._launch("all_gather", inputs, outputs, run, own_stream)

    def scatter(self, outputs: Tensors, lists: list[Tensors], root: int, own_stream: bool) -> Work:
        inputs = lists[0] if lists else []
        host, *sources = map(_flat, self._checked(*outputs, *inputs))
        _require(len(inputs) == self._size * (root == self._rank), "Incorrect input list size")
        nothing = [host[:0]] * self._size
        targets = [*nothing[:root], host, *nothing[root + 1 :]]
        run = lambda: self._transport.exchange(targets, sources or nothing)  # noqa: E731
        return self._launch("scatter", inputs, outputs, run, own_stream)

    def reduce_scatter(
        self, outputs: Tensors, lists: list[Tensors], op: Any, own_stream: bool
    ) -> Work:
        (host,), (inputs,) = map(_flat, self._checked(*outputs)), lists
        _require(len(inputs) == self._size, "Incorrect input list size")
        self._require_reducible(host.dtype, op)
        sources = list(map(BRIDGE.native.host_alias, inputs))

        def run() -> None:
            total = self._transport.reduced(torch.cat([part.flatten() for part in sources]), op)
            host.copy_(total.split([part.numel() for part in sources])[self._rank])

        return self._launch(
            "reduce_scatter", inputs, outputs, run, own_stream, self._buffer_for(inputs)
        )

    def reduce_scatter_from(
        self, outputs: Tensors, inputs: Tensors, op: Any, own_stream: bool
    ) -> Work:
        pairs = self._wholes_and_parts(inputs, outputs, _SCATTERING)
        self._require_reducible(inputs[0].dtype, op)

        def run() -> None:
            for whole, part in pairs:
                part.copy_(
                    self._transport.reduced(whole, op).view(self._size, len(part))[self._rank]
                )

        return self._launch("reduce_scatter", inputs, outputs, run, own_stream)

    def exchange(self, outputs: Tensors, inputs: Tensors, own_stream: bool) -> Work:
        _require(len(outputs) == len(inputs) == self._size, "Incorrect list size")
        self._checked(*outputs, *inputs)
        targets, sources = list(map(_flat, outputs)), list(map(_flat, inputs))
        run = lambda: self._transport.exchange(targets, sources)  # noqa: E731
        # Ranks could differ on whether uneven messages are large enough for a dry run to skip.
        return self._launch(
            "all_to_all", inputs, outputs, run, own_stream, always=not self._transport.is_fake
        )

    def exchange_rows(
        self, output: Tensor, tensor: Tensor, received: list[int], sent: list[int], own_stream: bool
    ) -> Work:
        def parts(whole: Tensor, rows: list[int]) -> Tensors:
            even = "Tensor's dim 0 does not divide equally across group size"
            _require(rows or len(whole) % self._size == 0, even, RuntimeError)
            rows = rows or [len(whole) // self._size] * self._size
            _require(
                sum(rows) == len(whole), "Split sizes doesn't match total dim 0 size", RuntimeError
            )
            return list(whole.detach().split(rows))

        self._checked(output, tensor)
        work = self.exchange(parts(output, received), parts(tensor, sent), own_stream)
        work.results = [output]
        return work

    def barrier(self, device: int | None, own_stream: bool) -> Work:
        if device is None:  # PyTorch's guess.
            device = min(self._connected, default=self._rank % torch.cuda.device_count())
        token = torch.zeros(1, device=torch.device("cuda", device))
        work = self.reduce([token], ReduceOp(ReduceOp.SUM), -1, own_stream)
        work.blocks_host = True
        if not own_stream:
            work.wait()
        return work

    # Point to point

    def send(self, tensors: Tensors, peer: int) -> Work:
        (host,) = map(_flat, self._checked(*tensors, any_order=True))
        run = lambda: self._transport.send(host, peer)  # noqa: E731
        return self._launch("send", tensors, [], run, True, results=tensors, with_all=False)

    def receive(self, tensors: Tensors, peer: int) -> Work:
        (host,) = map(_flat, self._checked(*tensors, any_order=True))
        _require(
            not torch.cuda.is_current_stream_capturing(),
            "gputwin cannot capture a receive",
            NotImplementedError,
        )
        arrivals: list[Callable[[], object]] = []
        run = lambda: arrivals.append(self._transport.receive(host, peer))  # noqa: E731
        work = self._launch("recv", [], tensors, run, True, with_all=False)
        work.arrivals = arrivals
        self._receiving = [*(other for other in self._receiving if other.arrivals), work]
        return work

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        works, self._batch = self._batch or [], None
        stream = works[-1].stream if works else self._stream(torch.cuda.current_device())
        batch = Work(
            stream, [t for w in works for t in w.results], [t for w in works for t in w.held]
        )
        batch.arrivals = [work.finish for work in works]
        for work in works:
            work.held = []
        return batch

    # The group

    def count(self) -> int:
        return self._count

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._transport.group._set_default_timeout(timeout)

    def connect(self, device: int) -> None:
        """All ranks come here together, at their first collective or with `device_id=`."""
        if device in self._connected or not self._is_nccl:
            return
        self._connected.add(device)
        caveat("NCCL's own buffers, a few hundred MiB outside PyTorch's allocator, are not counted")
        if self._transport.is_fake:
            return
        properties = BRIDGE.session().properties(device)
        name = hashlib.sha256(f"{os.environ.get(MACHINE_VARIABLE)} {properties.uuid}".encode())
        own = torch.frombuffer(bytearray(name.digest()), dtype=torch.uint8)
        names = [torch.empty_like(own) for _ in range(self._size)]
        self._transport.gather(names, own)
        seen: dict[bytes, int] = {}
        for rank, other in enumerate(names):
            if (first := seen.setdefault(bytes(other.tolist()), rank)) != rank:
                self._connected.remove(device)
                raise torch.distributed.DistBackendError(
                    "NCCL error: invalid usage\nncclInvalidUsage: This usually reflects invalid "
                    "usage of NCCL library.\nLast error:\nDuplicate GPU detected : "
                    f"rank {first} and rank {rank} both on CUDA device {properties.pci_bus_id:x}000"
                )

    def finish(self) -> None:
        while self._receiving:
            self._receiving.pop(0).finish()

    def close(self, in_order: bool) -> None:
        transport = self._transport
        if transport.group is not None and in_order:
            self.finish()
            transport.flush()
        transport.group = None

    def _close_at_exit(self, pid: int) -> None:
        if pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # The peer may have gone.
                self._receiving = []
                self.close(in_order=True)

    def _checked(self, *tensors: Tensor, any_order: bool = False) -> Tensors:
        for tensor in tensors:
            _require(
                tensor.is_cuda and tensor.layout == torch.strided, "Tensors must be CUDA and dense"
            )
            if any_order or not self._is_nccl:
                what = "Tensors for P2P" if any_order else "On gputwin, gloo's CUDA tensors"
                _require(
                    is_non_overlapping_and_dense_or_false(tensor),
                    f"{what} must be non-overlapping and dense",
                )
            else:
                in_order = tensor.is_contiguous(memory_format=suggest_memory_format(tensor))
                _require(in_order, "Tensors must be contiguous")
            if tensor.dtype in _UNSUPPORTED and self._is_nccl:
                name = type_name(tensor.new_empty(0, device="cpu"))
                raise TypeError(
                    f"Input tensor data type is not supported for NCCL process group: {name}"
                )
        _require(len({t.device for t in tensors}) < 2, "Expecting all tensors on the same device")
        return list(tensors)

    def _require_reducible(self, dtype: torch.dtype, op: Any) -> None:
        _require(
            op.op not in _BITWISE or not self._is_nccl,
            f"Cannot use ReduceOp.{op.op.name} with NCCL",
        )
        if dtype.is_floating_point and dtype.itemsize == 1 and BRIDGE.card.capability < (9, 0):
            raise RuntimeError("Unsupported Float8 type for NCCL reduction")
        if dtype == torch.bool and op.op == ReduceOp.AVG:
            raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")

    def _wholes_and_parts(
        self, wholes: Tensors, parts: Tensors, complaints: tuple[str, str]
    ) -> list[tuple[Tensor, Tensor]]:
        self._checked(*wholes, *parts)
        for whole, part in zip(wholes, parts, strict=True):
            _require(whole.dtype == part.dtype, complaints[0], TypeError)
            _require(whole.numel() == part.numel() * self._size, complaints[1])
        return list(zip(map(_flat, wholes), map(_flat, parts), strict=True))

    def _buffer_for(self, parts: Tensors) -> Tensors:
        """NCCL needs a list of equal tensors as one."""
        if len({part.shape for part in parts}) > 1:
            return []
        return [parts[0].new_empty(len(parts) * parts[0].numel())]

    def _stream(self, device: int) -> Stream:
        if device not in self._streams:
            streams = BRIDGE.session().streams
            name = "NCCL's stream" if self._is_nccl else "gloo's stream"
            self._streams[device] = streams.make_own(device, name)
            streams.before_waiting.append(self.finish)
        return self._streams[device]

    def _launch(
        self,
        name: str,
        reads: Tensors,
        writes: Tensors,
        run: Callable[[], object],
        own_stream: bool,
        buffers: Sequence[Tensor] = (),
        results: Tensors | None = None,
        with_all: bool = True,
        always: bool = False,
    ) -> Work:
        _require(self._transport.group is not None, "NCCL communicator was aborted", RuntimeError)
        session, tensors = BRIDGE.session(), [*reads, *writes, *buffers]
        _require(all(tensor.is_cuda for tensor in tensors), "Tensors must be CUDA and dense")
        device, before = tensors[0].get_device(), session.current_device()
        if with_all:
            self.connect(device)
        caller = stream = session.current_stream(device)
        if own_stream:
            stream = self._stream(device)
            stream.wait_stream(caller)
        session.set_stream(stream)
        try:
            if BRIDGE.native.launch_outside(reads, [*writes, *buffers]) or always:
                stream.submit(
                    "kernel", f"nccl:{name}", lambda to: session.driver.launch(device, to, run)
                )
        finally:
            session.set_stream(caller)
            session.set_device(before)
        self._count += 1
        work = Work(stream, writes if results is None else results, tensors if own_stream else [])
        if self._batch is not None:
            self._batch.append(work)
        return work

"""How a group puts collectives, sends and receives on streams, and how it shuts down."""

import collections
import contextlib
import datetime
import functools
import os
import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gputwin._checks.collectives import Call
from gputwin._checks.deadlock import Lane
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.integrations.nccl import costs, exchange
from gputwin._pytorch.integrations.nccl.backlog import Slot, backlog
from gputwin._pytorch.integrations.nccl.buffers import SendBuffer
from gputwin._pytorch.integrations.nccl.checks import Tensors, require
from gputwin._pytorch.integrations.nccl.connections import Backend, Connections, Route
from gputwin._pytorch.integrations.nccl.membership import Membership, callers_place
from gputwin._pytorch.integrations.nccl.operation import Operation
from gputwin._pytorch.integrations.nccl.transfer import Transfer
from gputwin._pytorch.integrations.nccl.work import Work
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.options import MACHINE_VARIABLE, OPTIONS
from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.streams import Stream
from gputwin._timing.kernels import Kernel


class _Batch:
    def __init__(self) -> None:
        self.works: list[Work] = []
        self.handshakes: list[Operation] = []


class Channel:
    def __init__(self, group: Membership, backend: Backend, timeout: datetime.timedelta) -> None:
        self.group, self.backend = group, backend
        self._rank, self._size = group.position, len(group.ranks)
        self._is_nccl, self._is_open = backend is not Backend.GLOO, True
        self._seconds = timeout.total_seconds()
        self._connections = Connections(group, backend)
        self._streams: dict[tuple[int, int | None], Stream] = {}
        self._batch: _Batch | None = None
        self._launched: collections.Counter[Lane] = collections.Counter()
        self._send_buffers: dict[Lane, SendBuffer] = collections.defaultdict(SendBuffer)

    def begin_batch(self) -> None:
        self._batch = _Batch()

    def end_batch(self) -> Work:
        batch, self._batch = self._batch or _Batch(), None
        self._connections.wait(batch.handshakes, self._seconds)
        works = batch.works
        stream = works[-1].stream if works else self._stream(torch.cuda.current_device(), None)
        results, held = [t for w in works for t in w.results], [t for w in works for t in w.held]
        for work in works:
            work.held = []
        return Work(stream, results, held, self._is_nccl)

    def count(self) -> int:
        return self._launched.total()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def connect(self, device: int) -> None:
        """Make the communicator eagerly, as `device_id=` does. Sends and receives then share it."""
        call = self._with_details(Call("communicator setup"), device)
        self._connections.connect_eagerly(call, device, self._seconds)

    def finish(self) -> None:
        if self._launched:
            clock = {stream.key: sys.maxsize for stream in self._streams.values()}
            backlog().wait(clock)

    def close(self, in_order: bool) -> None:
        if not self._is_open or RUNTIME.in_bad_fork:
            return
        self._is_open, error = False, sys.exception()
        is_failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        try:
            if job := self.group.job:
                job.leave(self.group.id, self._seconds if in_order and not is_failing else None)
            if self._launched and not is_failing:
                backlog().finish()
        finally:
            self._connections.release()

    def _launch(
        self,
        call: Call,
        transfer: Transfer,
        reads: Tensors,
        writes: Tensors,
        own_stream: bool,
        buffers: Sequence[Tensor] = (),
        results: Tensors | None = None,
    ) -> Work:
        """Every collective, send and receive is launched here."""
        require(self._is_open, "NCCL communicator was aborted", RuntimeError)
        session, tensors = BRIDGE.session(), [*reads, *writes, *buffers]
        require(all(tensor.is_cuda for tensor in tensors), "Tensors must be CUDA and dense")
        device, before = tensors[0].get_device(), session.current_device()
        call = self._with_details(call, device)
        route = self._connect_for(call, device)
        self._launched[route.lane] += 1
        caller = stream = session.current_stream(device)
        if own_stream:
            stream = self._stream(device, route.pair)
            stream.wait_stream(caller)
        session.monitor.ipc.release_all()  # A collective orders the ranks' streams.
        session.set_stream(stream)
        try:
            costs.announce(call, self.group, route.lane, self._launched[route.lane], stream)
            cost = functools.partial(costs.kernels, call, self.group, reads, writes, self._is_nccl)
            self._submit(call, transfer, route, stream, reads, [*writes, *buffers], cost)
        finally:
            session.set_stream(caller)
            session.set_device(before)
        results = writes if results is None else results
        work = Work(stream, results, tensors if own_stream else [], self._is_nccl)
        if self._batch:
            self._batch.works.append(work)
        return work

    def _meet_on_host(self, call: Call, device: int) -> Work:
        """For gloo's barrier, which uses no stream."""
        if job := self.group.job:
            lane = Lane(self.group.id, call.name)
            operation = Operation(self._with_details(call, device), lane, self.group.ranks)
            job.launch(operation)
            self._connections.wait([operation], self._seconds)
        return Work(self._stream(device, None), [], [], self._is_nccl)

    def _submit(
        self,
        call: Call,
        transfer: Transfer,
        route: Route,
        stream: Stream,
        reads: Tensors,
        writes: Tensors,
        cost: Callable[[], Sequence[Kernel]],
    ) -> None:
        job, captured = self.group.job, bool(stream.capture)
        skipped = self._is_skipped(call, [*reads, *writes])
        lane, peers, pair = route

        def slot() -> Slot:
            assert job
            key = BRIDGE.session().current_stream(stream.device).key  # A replay has its own.
            batch = None if captured else self._batch
            return Slot(job, key, (self.group.id, stream.device, pair), batch, self._seconds)

        def run() -> None:
            if not job:
                if not skipped:
                    exchange.imitate_peers(call.name, 0 if call.is_p2p else self._rank, transfer)
                return
            operation = Operation(call, lane, peers)
            if lane.side == "send":
                operation.buffered = self._send_buffers[lane].add(transfer.sent[0][0].size)
            last = exchange.launch(operation, slot(), transfer, skipped)
            if captured and transfer.targets():  # The graph's next kernel may use them.
                backlog().finish([last])

        waits = job and not captured
        with backlog().launching(slot(), transfer.sources()) if waits else contextlib.nullcontext():
            native.launch(f"nccl:{_kernel_name(call)}", run, reads, writes, False, cost)

    def _is_skipped(self, call: Call, tensors: Tensors) -> bool:
        """A dry run moves no large tensors, unless its ranks could differ on which those are."""
        if not OPTIONS.dry or (call.name == "all_to_all" and self.group.job):
            return False
        return any(map(native.is_large, tensors))

    def _connect_for(self, call: Call, device: int) -> Route:
        route, handshakes = self._connections.route(call, device, self._seconds)
        if self._batch:
            self._batch.handshakes += handshakes
        else:
            self._connections.wait(handshakes, self._seconds)
        return route

    def _with_details(self, call: Call, device: int) -> Call:
        gpu = ""
        if self._is_nccl:
            properties = BRIDGE.session().properties(device)
            machine = os.environ.get(MACHINE_VARIABLE)
            gpu = f"{properties.pci_bus_id:x}000 {machine}/{properties.uuid}"
        batched = call.is_p2p and self._batch is not None
        return call._replace(
            group=self.group.title, batched=batched, gpu=gpu, place=callers_place()
        )

    def _stream(self, device: int, pair: int | None) -> Stream:
        if (device, pair) not in self._streams:
            name = "NCCL's stream" if self._is_nccl else "gloo's stream"
            name += "" if pair is None else f" for rank {pair}"
            self._streams[device, pair] = BRIDGE.session().streams.make_own(device, name)
        return self._streams[device, pair]


def _kernel_name(call: Call) -> str:
    return "all_reduce" if call.name == "barrier" else call.name

"""The bytes that a collective moves: read at its launch, and written once they have arrived."""

import contextlib
import ctypes
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from gputwin._pytorch.integrations.nccl.mesh import Buffer
from gputwin._pytorch.layouts import last_offset
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.unobserved import unobserved

_COMBINE = {
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """The program's modes must not see this arithmetic."""
    with unobserved(), torch.no_grad():
        yield


class Span(NamedTuple):
    """NCCL sees a tensor as the bytes that it spans."""

    base: int  # Where its storage begins.
    address: int
    size: int
    dtype: torch.dtype
    # PyTorch copies the tensors of a list to or from a buffer. These are a CPU alias of one, and
    # its strides in that buffer, if they are not its own.
    strided: tuple[Tensor, tuple[int, ...]] | None = None

    @classmethod
    def of(cls, tensor: Tensor, like: Tensor | None = None) -> "Span":
        """With `like`, its elements are in the order that they have in that tensor's memory."""
        dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
        span = cls(tensor.untyped_storage().data_ptr(), tensor.data_ptr(), tensor.nbytes, dtype)
        if like is None or (tensor.is_contiguous() and like.is_contiguous()) or not span.size:
            return span
        order = like if like.shape == tensor.shape else torch.empty(tensor.shape, device="meta")
        return span._replace(strided=(native.alias_as_cpu(tensor), order.stride()))

    @property
    def numel(self) -> int:
        return self.size // int(self.dtype.itemsize)

    @property
    def end(self) -> int:
        if not self.strided:
            return self.address + self.size
        host = self.strided[0]
        return self.address + int((last_offset(host) + 1) * host.itemsize)

    def split(self, counts: Sequence[int]) -> list["Span"]:
        sizes = [count * self.dtype.itemsize for count in counts]
        starts = itertools.accumulate(sizes, initial=self.address)
        return [Span(self.base, *part, self.dtype) for part in zip(starts, sizes, strict=False)]

    def read(self) -> bytearray:
        if not self.strided:
            return bytearray(self._memory()) if self.size else bytearray()
        with _unobserved():
            self._in_buffer(data := bytearray(self.size)).copy_(self.strided[0])
        return data

    def write(self, data: Buffer) -> None:
        if self.strided:
            with _unobserved():
                self.strided[0].copy_(self._in_buffer(data))
        elif self.size:
            self._memory()[:] = data

    def _memory(self) -> memoryview:
        """A device's pointer is an address on the host."""
        return _memory_at(self.address, self.size, _WRITABLE)

    def _in_buffer(self, data: Buffer) -> Tensor:
        assert self.strided
        host, strides = self.strided
        return torch.frombuffer(data, dtype=host.dtype).as_strided(host.shape, strides)


_WRITABLE = 0x200  # PyBUF_WRITE
_memory_at: Callable[[int, int, int], memoryview] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))


class Reduction(NamedTuple):
    name: str
    factor: Tensor | float | None = None  # Of PREMUL_SUM. A tensor is on the host.

    @classmethod
    def of(cls, op: Any) -> "Reduction":
        factor = op.__getstate__()[1] if op.op == ReduceOp.PREMUL_SUM else None
        if isinstance(factor, Tensor):
            factor = native.alias_as_cpu(factor)
        return cls(op.op.name.lower(), factor)

    def scale(self, data: bytearray, dtype: torch.dtype) -> bytearray:
        if self.factor is not None and data:
            with _unobserved():
                torch.frombuffer(data, dtype=dtype).mul_(self.factor)
        return data

    def combine(self, parts: Sequence[Buffer], dtype: torch.dtype) -> Buffer:
        """In the order of the ranks, and in float32 for narrower reals. It overwrites the first."""
        if len(parts) == 1 or not parts[0]:
            return parts[0]
        with _unobserved():
            first, *others = (torch.frombuffer(part, dtype=dtype) for part in parts)
            total = first.float() if dtype.is_floating_point and dtype.itemsize < 4 else first
            for other in others:
                _COMBINE.get(self.name, torch.add)(total, other.to(total.dtype), out=total)
            if self.name == "avg":
                total.div_(len(parts), rounding_mode=None if dtype.is_floating_point else "trunc")
            first.copy_(total)
        return parts[0]


Spans = Sequence[Span]


@dataclasses.dataclass(slots=True)
class Transfer:
    """A peer's payload is the spans that are sent to it, end to end."""

    sent: Sequence[Spans]  # To each peer.
    received: Sequence[Spans] = ()  # From each peer. Or else:
    reduced: Spans = ()  # What all the peers' payloads are combined into.
    reduction: Reduction | None = None

    def sources(self) -> list[Span]:
        return [span for spans in {id(one): one for one in self.sent}.values() for span in spans]

    def targets(self) -> list[Span]:
        return [span for spans in (self.reduced, *self.received) for span in spans if span.size]

    def payloads(self) -> list[bytearray]:
        """Peers that are sent the same list share one copy."""
        copies = {id(spans): self._read(spans) for spans in {id(s): s for s in self.sent}.values()}
        return [copies[id(spans)] for spans in self.sent]

    def results(self, payloads: Sequence[Buffer]) -> Iterator[tuple[Span, Buffer]]:
        if self.reduction:
            pieces = zip(*(_cut(payload, self.reduced) for payload in payloads), strict=True)
            for span, parts in zip(self.reduced, pieces, strict=True):
                yield span, self.reduction.combine(parts, span.dtype)
        for spans, payload in zip(self.received, payloads, strict=False):
            yield from zip(spans, _cut(payload, spans), strict=True)

    def _read(self, spans: Spans) -> bytearray:
        parts = [span.read() for span in spans]
        if self.reduction:
            parts = list(map(self.reduction.scale, parts, (span.dtype for span in spans)))
        return parts[0] if len(parts) == 1 else bytearray().join(parts)


def _cut(payload: Buffer, spans: Spans) -> list[Buffer]:
    """Several parts are copied, so that each is aligned for its dtype."""
    if len(spans) == 1:
        return [payload]
    ends = itertools.accumulate(span.size for span in spans)
    return [payload[end - span.size : end] for span, end in zip(spans, ends, strict=True)]

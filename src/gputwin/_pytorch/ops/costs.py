"""Which kernels a call launches, for predicting its time: by its family's rule, or by its bytes."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.ops.rules import Target, passes
from gputwin._pytorch.ops.rules.binding import Arguments, Schema
from gputwin._timing.kernels import HostCopy, Kernel, MemoryBound, PeerCopy

# A function for C++: from a call's arguments, the target and its results to its number.
Numbering = Callable[[Arguments, Target, list[Any]], int]


def numbering(name: str, rule: Callable[..., Any] | None, overwrites_self: bool) -> Numbering:
    """`rule` is a bound cost rule. Without one, a call is one pass over its tensors."""

    def number(arguments: Arguments, target: Target, results: list[Any]) -> int:
        try:
            kernels = rule(arguments, target, results=results) if rule else None
            if kernels is None:
                kernels = _by_schema(Schema(name), arguments, results, overwrites_self)
        except Exception as error:  # The call itself has succeeded, so the program goes on.
            kernels = [MemoryBound(0, 0)]
            caveat(
                f"{name} is timed as a kernel that does nothing, which is too short: "
                f"gputwin's rule for it failed with {error!r}"
            )
        return number_call(name.partition(".")[0], kernels)

    return number


def number_call(name: str, kernels: Sequence[Kernel]) -> int:
    schedule = BRIDGE.session().monitor.schedule
    return schedule.number(name, kernels) if schedule and kernels else 0


def number_copy(target: Tensor, source: Tensor) -> int:
    return number_call("aten::copy_", _copy(target, source)) if target.numel() else 0


def one_pass(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> list[Kernel]:
    """For a library's kernel that has no cost of its own. Such kernels are written for speed."""
    return passes.one_pass("vectorized", list(reads), list(writes))


def _copy(target: Tensor, source: Tensor) -> list[Kernel]:
    if target.device == source.device:
        return passes.copy(target, source)
    if target.is_cuda and source.is_cuda:
        return [PeerCopy(target.nbytes)]
    host, own = (source, target) if target.is_cuda else (target, source)
    staging = [] if own.stride() == host.stride() else passes.made_contiguous(own)
    return [*staging, HostCopy(target.nbytes, target.is_cuda, host.is_pinned())]


def _by_schema(
    schema: Schema, arguments: Arguments, results: list[Any], overwrites_self: bool
) -> list[Kernel]:
    if schema.only_describes:
        return []
    reads: list[Tensor] = []
    writes: list[Tensor] = []
    for declared, value in zip(schema.arguments, arguments, strict=True):
        is_written = declared.alias_info is not None and declared.alias_info.is_write
        if is_written:
            writes += passes.tensors_in(value)
        if not (declared.is_out or (is_written and overwrites_self)):
            reads += passes.tensors_in(value)
    writes += [t for t in passes.tensors_in(results) if not any(t is other for other in writes)]
    if len(writes) == 1 and all(_broadcasts(tensor, writes[0]) for tensor in reads):
        return passes.elementwise(reads, writes[0])
    return passes.one_pass("other", reads, writes)


def _broadcasts(tensor: Tensor, out: Tensor) -> bool:
    pairs = zip(reversed(tensor.shape), reversed(out.shape), strict=False)
    return tensor.dim() <= out.dim() and all(own in (1, length) for own, length in pairs)

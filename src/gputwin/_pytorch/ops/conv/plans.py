"""Choosing among cuDNN's plans for a convolution, as PyTorch's `Conv_v8.cpp` does."""

import contextlib
import functools
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gputwin._cudnn.process import UnavailableError
from gputwin._cudnn.questions import Convolution, Direction, Plan
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, users_place
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import cudnn_library, tf32
from gputwin._pytorch.ops.conv.compute import Geometry
from gputwin._pytorch.ops.rules import Target
from gputwin._pytorch.ops.rules.dtypes import dtype_name
from gputwin._runtime.errors import handling_out_of_memory
from gputwin._runtime.runtime import RUNTIME

_ALIGNED = 32  # The most that `getAlignment` tells.
_CHANNELS_FOR_TENSOR_CORES = 16  # With fewer, cuDNN mostly picks engines that do without.


class Settings(NamedTuple):
    """By their names in the operators' schemas."""

    benchmark: bool
    deterministic: bool
    allow_tf32: bool

    @classmethod
    def of(cls, target: Target) -> "Settings":
        flags = target.flags
        deterministic = flags.cudnn_deterministic or flags.deterministic
        return cls(flags.cudnn_benchmark, deterministic, flags.tf32_convolutions)


Operand: TypeAlias = Tensor | Sequence[int]  # A shape stands for a new tensor.


def describe(
    direction: Direction,
    dtype: torch.dtype,
    operands: tuple[Operand, Operand, Operand],
    layout: torch.memory_format,
    geometry: Geometry,
) -> Convolution:
    """`operands` are x, w and y. A one-dimensional convolution gets a height of 1."""
    x, w, y = (tuple(one.shape if isinstance(one, Tensor) else one) for one in operands)
    stride, padding, dilation = map(tuple, geometry.expanded(len(x) - 2)[:3])
    if len(x) == 3:
        x, w, y = ((*shape[:2], 1, shape[2]) for shape in (x, w, y))
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    return Convolution(
        *(direction, dtype_name(dtype), x, w, y),
        tuple(_alignment(one, layout) for one in operands),
        layout != torch.contiguous_format,
        *(stride, padding, dilation),
        mode_b=os.environ.get("TORCH_CUDNN_USE_HEURISTIC_MODE_B") == "1",
    )


def _alignment(operand: Operand, layout: torch.memory_format) -> int:
    if not isinstance(operand, Tensor) or not operand.is_contiguous(memory_format=layout):
        return _ALIGNED
    offset = int(operand.storage_offset() * operand.itemsize) | _ALIGNED
    return offset & -offset


class _Chosen(threading.local):
    """As `benchmark_cache`: the workspace of each plan that has run on this thread."""

    def __init__(self) -> None:
        self.workspaces: dict[object, int] = {}


_CHOSEN = _Chosen()


class Search(NamedTuple):
    """For the plan of one convolution."""

    target: Target
    question: Convolution
    settings: Settings

    def uses_tensor_cores(self) -> bool:
        """By the first plan. If cuDNN cannot be asked, by the number of channels."""
        if plans := _candidates(self)[0]:
            return plans[0].tensor_cores
        groups = max(self.question.x[1] // max(self.question.w[1], 1), 1)
        return min(self.question.w[0] // groups, self.question.w[1]) >= _CHANNELS_FOR_TENSOR_CORES

    def allocate(self) -> None:
        """Allocate and free what `run_single_conv` does."""
        device = BRIDGE.session().current_device()
        key = device, self.target.card, self.question, *self.settings[1:]
        chosen = _CHOSEN.workspaces.get(key)
        if 0 in self.question.y or (chosen is not None and _fits(chosen)):
            return
        plans, reason = _candidates(self)
        if not plans:
            cudnn_library.note_unanswered(reason, "convolution")
            return
        cudnn_library.note_version(self.target)
        sizes = [plan.workspace for plan in plans]
        if self.settings.benchmark:
            sizes = _benchmark(sizes, device, empties_cache=not self.question.fused)
        for size in sizes:
            if _fits(size):
                _CHOSEN.workspaces[key] = size
                RUNTIME.record.note_cudnn_workspace(size)
                return
        with contextlib.suppress(torch.OutOfMemoryError):  # This one the report must show.
            native.allocate_transient(min(plan.workspace for plan in plans))
        search = "FIND" if self.settings.benchmark else "GET"
        raise RuntimeError(f"{search} was unable to find an engine to execute this computation")


@functools.lru_cache(4096)
def _candidates(search: Search) -> tuple[list[Plan], str]:
    """Those that pass `filterEngineConfigs`, or else why there are none."""
    if os.environ.get("TORCH_CUDNN_V8_API_DISABLED") == "1":
        return [], "TORCH_CUDNN_V8_API_DISABLED picks an interface that answers only on a GPU"
    try:
        plans = cudnn_library.library(search.target).plans(search.question)
    except UnavailableError as error:
        return [], str(error)
    _, deterministic, allow_tf32 = search.settings
    exact = search.question.dtype == "float32" and (not allow_tf32 or tf32.is_overridden())
    return [
        plan
        for plan in plans
        if not plan.converts_inputs
        and not (deterministic and plan.nondeterministic)
        and not (exact and plan.tensor_cores)
    ], "cuDNN offers no engine with these settings, so on a GPU the call may fail"


def _fits(size: int) -> bool:
    """A failure counts in the allocator's statistics, as on a GPU, but is not raised."""
    if size:
        try:
            with handling_out_of_memory():
                native.allocate_transient(size)
        except torch.OutOfMemoryError:
            return False
    return True


def _benchmark(sizes: list[int], device: int, empties_cache: bool) -> list[int]:
    """As `generate_and_filter_plans`, which allocates one workspace for timing all of them.

    Returns the sizes that are still in the running. Only a GPU could put them in order of speed.
    """
    _note_benchmark()
    room = _largest_block(device)
    trial = max((size for size in sizes if size <= room), default=0)
    while not _fits(trial):
        trial //= 2
    RUNTIME.record.note_cudnn_workspace(trial)
    # Inductor's CUDA graphs switch this off, on a wheel that has the switch.
    if empties_cache and getattr(torch._C, "_cuda_get_conv_benchmark_empty_cache", lambda: True)():
        BRIDGE.session().allocator.empty_cache()
    return [size for size in sizes if size <= trial]


def _largest_block(device: int) -> int:
    """As the allocator's `cacheInfo`: the free memory, or a cached block if one is larger."""
    segments = (s for s in BRIDGE.session().allocator.segments() if s["device"] == device)
    cached = (b["size"] for s in segments for b in s["blocks"] if b["state"] == "inactive")
    return int(max([RUNTIME.driver.mem_info(device)[0], *cached]))


@functools.cache
def _note_benchmark() -> None:
    caveat(
        f"From {users_place()} on, cudnn.benchmark would time cuDNN's "
        "plans. The workspace for that trial is counted. Afterwards the heuristic's plan stands in "
        "for the fastest, so later peaks may be lower, or higher by up to the trial's size"
    )

"""Pooling. Few of these kernels take channels-last tensors as they are."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.rules import (
    HALF_TYPES,
    Family,
    Operator,
    Outs,
    Scratch,
    Target,
    ceil_div,
    passes,
    require,
)
from gputwin._timing.kernels import Kernel

family = Family()
aten = torch.ops.aten

_POOLED_IN_FLOAT32 = torch.float32, *HALF_TYPES
_FEW_ELEMENTS = 1 << 14

family.ignores(
    ["self"],
    *("avg_pool2d_backward", "avg_pool3d_backward", "adaptive_avg_pool3d_backward"),
    *("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward"),
    *("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward"),
    *("fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
)

for _name in (
    *("avg_pool3d", "adaptive_max_pool2d", "max_pool3d_with_indices"),
    *("fractional_max_pool2d", "fractional_max_pool3d"),
):
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")

family.scratch_copies(["self"], "avg_pool3d.out")
family.scratch_copies(["grad_output"], "avg_pool3d_backward.grad_input")


@family.kernel("max_pool2d_with_indices.out")
def _max_pool2d(
    operator: Operator, self: Tensor, out: Tensor, indices: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The CPU's results, sooner. The functional form gives this its `out` and `indices`."""
    usual = self.is_cpu and self.dim() == 4 and self.dtype == out.dtype in _POOLED_IN_FLOAT32
    if usual and _FEW_ELEMENTS < self.numel() <= limits.INT_MAX and indices.dtype == torch.int64:
        # With no samples, the CPU's kernel only checks the arguments.
        shape = len(self), *aten.max_pool2d_with_indices.default(self[:0], **options)[0].shape[1:]
        is_sized = out.shape == indices.shape == shape
        if is_sized and all(tensor.is_contiguous() for tensor in (self, out, indices)):
            size = options["kernel_size"]
            sizes = size, options["stride"] or size, options["padding"], options["dilation"]
            down, across = (tuple(pair[dim] for pair in sizes) for dim in (0, -1))
            wide = out if out.dtype == torch.float32 else out.new_empty(shape, dtype=torch.float32)
            native.max_pool2d(self.float(), wide, indices, [down, across])
            return out.copy_(wide), indices
    operator(self, **options, out=out, indices=indices)
    return out, indices


@family.scratch("max_pool2d_with_indices.out", "avg_pool2d.out")
def _pool(scratch: Scratch, self: Tensor) -> None:
    scratch.contiguous(self, layout=native.suggest_memory_format(self))


@family.scratch("max_pool2d_with_indices_backward.grad_input", "avg_pool2d_backward.grad_input")
def _pool_backward(scratch: Scratch, grad_output: Tensor, self: Tensor) -> None:
    scratch.contiguous(self, grad_output, layout=native.suggest_memory_format(self))


@family.scratch("max_pool3d_with_indices")
def _max_pool3d(scratch: Scratch, self: Tensor) -> None:
    scratch.alloc_results()
    _pool(scratch, self)


@family.scratch("max_pool3d_with_indices_backward")
def _max_pool3d_backward(scratch: Scratch, grad_output: Tensor, self: Tensor) -> None:
    scratch.alloc_results()
    scratch.contiguous(grad_output, layout=native.suggest_memory_format(self))


# Unpooling

family.device_assert(r"Found an invalid max index")
family.contiguous_results("max_unpool2d.default")
family.scratch_copies(["self", "indices"], "max_unpool2d", "max_unpool3d", before_results=True)

# Adaptive pooling. These kernels follow a single sample's strides, and copy only a batch.

family.nondeterministic("adaptive_avg_pool2d_backward_cuda", "_adaptive_avg_pool2d_backward")
family.nondeterministic("adaptive_avg_pool3d_backward_cuda", "_adaptive_avg_pool3d_backward")
family.nondeterministic("adaptive_avg_pool3d_backward_out_cuda", "adaptive_avg_pool3d_backward")
family.scratch_copies(["grad_output"], "_adaptive_avg_pool3d_backward")
family.scratch_copies(["grad_output", "indices"], "adaptive_max_pool3d_backward.grad_input")
family.scratch_copies(
    ["grad_output", "indices", "grad_input"], "adaptive_max_pool2d_backward.grad_input"
)


@family.scratch("_adaptive_avg_pool2d.default")
def _adaptive_avg_pool2d(scratch: Scratch, self: Tensor) -> None:
    if self.dim() == 4:
        _pool(scratch, self)


@family.scratch("_adaptive_avg_pool2d_backward.default")
def _adaptive_avg_pool2d_backward(scratch: Scratch, grad_output: Tensor, self: Tensor) -> None:
    scratch.alloc_results()
    if native.suggest_memory_format(self) == torch.contiguous_format:
        scratch.contiguous(grad_output)


@family.scratch("adaptive_max_pool2d.out")
def _adaptive_max_pool2d(scratch: Scratch, self: Tensor, outs: Outs) -> None:
    scratch.contiguous(*outs, self if self.dim() == 4 else None)


@family.scratch("_adaptive_avg_pool3d.default", "adaptive_max_pool3d.out")
def _adaptive_pool3d(scratch: Scratch, self: Tensor) -> None:
    if self.dim() == 5:
        scratch.contiguous(self)


# Launch limits


@family.launch_limits("avg_pool2d.out")
def _avg_pool2d_limits(target: Target, out: Tensor) -> None:
    require(out.numel() <= limits.INT_MAX, target.profile.limits.int32_overflow)


@family.launch_limits("avg_pool3d.out")
def _avg_pool3d_limits(out: Tensor) -> None:
    limits.require_grid("3D pooling", y=ceil_div(out.shape[-2], 8))


@family.launch_limits("max_pool3d_with_indices")
def _max_pool3d_limits(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> None:
    size, step, pad, spacing = (
        each[len(each) // 2] for each in (kernel_size, stride or kernel_size, padding, dilation)
    )
    if step > 0:
        span = self.shape[-2] + 2 * pad - spacing * (size - 1) - 1
        rows = (ceil_div(span, step) if ceil_mode else span // step) + 1
        limits.require_grid("3D pooling", y=ceil_div(rows, 8))


@family.launch_limits("fractional_max_pool2d.output", "fractional_max_pool3d.output")
def _fractional_limits(self: Tensor, output_size: list[int]) -> None:
    """The channels and the batch each have a dimension of the grid."""
    limits.require_grid("fractional pooling", y=max(self.shape[: -len(output_size)], default=1))


@family.launch_limits("_adaptive_avg_pool2d.default")
def _adaptive_limits(self: Tensor) -> None:
    if native.suggest_memory_format(self) == torch.channels_last:
        limits.internal_assert(
            self.numel() < limits.INT_MAX, "input_.numel() < std::numeric_limits<int32_t>::max()"
        )


@family.launch_limits("_adaptive_avg_pool2d_backward.default")
def _adaptive_backward_limits(grad_output: Tensor, self: Tensor) -> None:
    """The channels-last kernel keeps two indices for each column in shared memory."""
    if self.numel() and native.suggest_memory_format(self) == torch.channels_last:
        channels = ceil_div(self.shape[1], ceil_div(self.shape[1], 4))
        needed = (channels + sum(grad_output.shape[2:])) * self.itemsize + 8 * self.shape[3]
        limits.internal_assert(
            needed <= limits.SHARED_MEMORY,
            "false",
            "Couldn't reduce launch bounds to accommodate sharedMemPerBlock limit",
        )


# Time

family.cost_of_one_pass("pool", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
family.cost_of_one_pass("pool", "adaptive_max_pool2d.out", "adaptive_max_pool3d.out")


@family.cost("max_pool2d_with_indices.out", "avg_pool2d.out")
def _pool2d_cost(self: Tensor, kernel_size: list[int], outs: Outs) -> list[Kernel]:
    return passes.one_pass("pool", self, outs, outs[0].numel() * math.prod((kernel_size * 2)[:2]))


@family.cost("max_pool3d_with_indices", "avg_pool3d.out")
def _pool3d_cost(self: Tensor, kernel_size: list[int], outs: Outs) -> list[Kernel]:
    return passes.one_pass("pool", self, outs, outs[0].numel() * math.prod((kernel_size * 3)[:3]))


@family.cost("avg_pool2d_backward.grad_input", "avg_pool3d_backward.grad_input")
@family.cost("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _average_backward_cost(grad_output: Tensor, outs: Outs) -> list[Kernel]:
    return passes.one_pass("pool_backward", grad_output, outs)


@family.cost("max_pool2d_with_indices_backward.grad_input", "max_pool3d_with_indices_backward")
@family.cost("adaptive_max_pool2d_backward.grad_input", "adaptive_max_pool3d_backward.grad_input")
def _max_backward_cost(grad_output: Tensor, indices: Tensor, outs: Outs) -> list[Kernel]:
    zeroing = passes.one_pass("vectorized", (), outs)
    return zeroing + passes.one_pass("pool_backward", [grad_output, indices], outs)

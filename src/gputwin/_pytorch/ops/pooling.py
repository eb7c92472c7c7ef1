"""Pooling. Few of these kernels take channels-last tensors as they are."""

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.ops.rules import Family, Outs, Scratch

family = Family()

for _name in (
    *("avg_pool3d", "adaptive_max_pool2d", "max_pool3d_with_indices"),
    *("fractional_max_pool2d", "fractional_max_pool3d"),
):
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")

family.scratch_copies(["self"], "avg_pool3d.out")
family.scratch_copies(["grad_output"], "avg_pool3d_backward.grad_input")


@family.scratch("max_pool2d_with_indices.out", "avg_pool2d.out")
def _pool(scratch: Scratch, self: Tensor) -> None:
    scratch.contiguous(self, layout=suggest_memory_format(self))


@family.scratch("max_pool2d_with_indices_backward.grad_input", "avg_pool2d_backward.grad_input")
def _pool_backward(scratch: Scratch, grad_output: Tensor, self: Tensor) -> None:
    scratch.contiguous(self, grad_output, layout=suggest_memory_format(self))


@family.scratch("max_pool3d_with_indices")
def _max_pool3d(scratch: Scratch, self: Tensor) -> None:
    scratch.alloc_results()
    _pool(scratch, self)


@family.scratch("max_pool3d_with_indices_backward")
def _max_pool3d_backward(scratch: Scratch, grad_output: Tensor, self: Tensor) -> None:
    scratch.alloc_results()
    scratch.contiguous(grad_output, layout=suggest_memory_format(self))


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
    if suggest_memory_format(self) == torch.contiguous_format:
        scratch.contiguous(grad_output)


@family.scratch("adaptive_max_pool2d.out")
def _adaptive_max_pool2d(scratch: Scratch, self: Tensor, outs: Outs) -> None:
    scratch.contiguous(*outs, self if self.dim() == 4 else None)


@family.scratch("_adaptive_avg_pool3d.default", "adaptive_max_pool3d.out")
def _adaptive_pool3d(scratch: Scratch, self: Tensor) -> None:
    if self.dim() == 5:
        scratch.contiguous(self)

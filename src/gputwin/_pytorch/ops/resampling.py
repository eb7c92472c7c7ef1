"""Padding, upsampling and grid sampling."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.ops.rules import Family, Scratch

family = Family()
aten = torch.ops.aten

# Padding

family.contiguous_results(
    *("reflection_pad2d.default", "reflection_pad2d_backward.default"),
    *("reflection_pad3d.out", "reflection_pad3d_backward.grad_input"),
    *("replication_pad2d.out", "replication_pad2d_backward.default"),
    *("replication_pad3d.out", "replication_pad3d_backward.default"),
)
family.scratch_copies(
    ["self"], "reflection_pad1d.out", "reflection_pad2d.default", "reflection_pad3d.out"
)
family.scratch_copies(
    ["grad_output"], "reflection_pad1d_backward.grad_input", "reflection_pad2d_backward.default"
)
for _name in "replication_pad1d", "replication_pad2d", "replication_pad3d":
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")
for _name in "reflection_pad1d", "reflection_pad3d":
    family.nondeterministic(f"{_name}_backward_out_cuda", f"{_name}_backward")

# Upsampling

_FEWEST_CHANNELS = 4  # With fewer, the channels-last kernels are not used.

family.scratch_copies(["self"], "upsample_nearest1d.out", "_upsample_nearest_exact1d.out")
family.scratch_copies(["out", "self"], "upsample_nearest3d.out", "_upsample_nearest_exact3d.out")
family.scratch_copies(["out", "self"], "_upsample_bilinear2d_aa.out", "_upsample_bicubic2d_aa.out")
family.scratch_copies(["grad_output", "grad_input"], "upsample_trilinear3d_backward.grad_input")
for _name in (
    *("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_linear1d"),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d"),
):
    family.scratch_copies(["grad_output"], f"{_name}_backward.grad_input")
for _name in (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
):
    family.nondeterministic(f"{_name.lstrip('_')}_backward_out_cuda", f"{_name}_backward")


@family.scratch("upsample_nearest2d.out", "_upsample_nearest_exact2d.out")
@family.scratch(
    "upsample_nearest2d_backward.grad_input",
    "_upsample_nearest_exact2d_backward.grad_input",
    "upsample_bilinear2d_backward.grad_input",
    rename={"self": "grad_output", "out": "grad_input"},
)
def _upsample2d(scratch: Scratch, self: Tensor, out: Tensor) -> None:
    layout = suggest_memory_format(self)
    if layout == torch.channels_last and self.shape[1] >= _FEWEST_CHANNELS:
        scratch.contiguous(self, out, layout=layout)
    else:
        scratch.contiguous(out, self)


# Grid sampling. cuDNN's sampler is bilinear, pads with zeros and aligns corners.

_BILINEAR, _ZEROS = 0, 0

for _name in "grid_sampler_2d", "grid_sampler_3d":
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")
    family.widen(_name, f"{_name}_backward")
family.widen("cudnn_grid_sampler", "cudnn_grid_sampler_backward")


@family.kernel("cudnn_grid_sampler")
def _cudnn_grid_sampler(self: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(self, grid, _BILINEAR, _ZEROS, align_corners=True)


@family.kernel("cudnn_grid_sampler_backward")
def _cudnn_grid_sampler_backward(self: Tensor, grid: Tensor, grad_output: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(
        grad_output, self, grid, _BILINEAR, _ZEROS, align_corners=True, output_mask=[True, True]
    )

"""Grid sampling. cuDNN's sampler is bilinear, pads with zeros and aligns corners."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import Family, Operator

family = Family()
aten = torch.ops.aten

_BILINEAR, _BICUBIC = 0, 2
_ZEROS, _BORDER = 0, 1
_OUTSIDE = -100.0

for _name in "grid_sampler_2d", "grid_sampler_3d":
    family.nondeterministic(f"{_name}_backward_cuda", f"{_name}_backward")
    family.widen(_name, f"{_name}_backward")
family.widen("cudnn_grid_sampler", "cudnn_grid_sampler_backward")


@family.kernel("grid_sampler_2d.default", "grid_sampler_2d_backward.default")
@family.kernel("grid_sampler_3d.default", "grid_sampler_3d_backward.default")
def _grid_sampler(
    operator: Operator, grid: Tensor, interpolation_mode: int, padding_mode: int, **others: Any
) -> Any:
    """`compute_coordinates` puts NaN outside the input or at its first edge. The CPU gives NaN."""
    if not grid.is_meta and interpolation_mode != _BICUBIC and not grid.sum().isfinite():
        low = _OUTSIDE if padding_mode == _ZEROS else -1.0
        grid = grid.nan_to_num(low, 1.0 if padding_mode == _BORDER else low, low)
    return operator(
        grid=grid, interpolation_mode=interpolation_mode, padding_mode=padding_mode, **others
    )


@family.kernel("cudnn_grid_sampler")
def _cudnn_grid_sampler(self: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(self, grid, _BILINEAR, _ZEROS, align_corners=True)


@family.kernel("cudnn_grid_sampler_backward")
def _cudnn_grid_sampler_backward(self: Tensor, grid: Tensor, grad_output: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(
        grad_output, self, grid, _BILINEAR, _ZEROS, align_corners=True, output_mask=[True, True]
    )


family.cost_of_one_pass("resample", "grid_sampler_*", "cudnn_grid_sampler*")

"""Upsampling, as `interpolate` does it."""

import math

import torch
from torch import Tensor

from gputwin._pytorch.errors import caveat, users_place
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.rules import Family, Operator, Scratch, Target, ceil_div, passes, require
from gputwin._timing.kernels import Kernel, MemoryBound

family = Family()
aten = torch.ops.aten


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
    if _takes_channels_last(self):
        scratch.contiguous(self, out, layout=torch.channels_last)
    else:
        scratch.contiguous(out, self)


def _takes_channels_last(x: Tensor, fewest: int = _FEWEST_CHANNELS) -> bool:
    return bool(native.suggest_memory_format(x) == torch.channels_last and x.shape[1] >= fewest)


def _require_under_int_max(kernel: str, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        require(
            tensor.numel() < limits.INT_MAX,
            f"{kernel} only supports {name} tensors with less than INT_MAX elements, "
            f"but got {list(tensor.shape)}",
        )


@family.launch_limits("upsample_nearest1d.out", "_upsample_nearest_exact1d.out")
def _nearest1d_limits(out: Tensor) -> None:
    fits = out.numel() <= limits.INT_MAX
    limits.expect({"output.numel() <= std::numeric_limits<int32_t>::max()": fits})


@family.launch_limits("upsample_nearest2d.out", "_upsample_nearest_exact2d.out")
def _nearest2d_limits(self: Tensor, out: Tensor) -> None:
    """A block of 512 threads covers as much of a row as it can. The grid's y covers the rows."""
    if self.numel() and self.shape != out.shape and not _takes_channels_last(self):
        rows = 512 // min(limits.last_power_of_two(out.shape[3]), 512)
        require(
            ceil_div(out.shape[2], rows) <= limits.LARGEST_GRID_YZ,
            "input tensor has spatial dimension larger than the kernel capacity",
        )


@family.launch_limits(
    "upsample_nearest2d_backward.grad_input", "_upsample_nearest_exact2d_backward.grad_input"
)
def _nearest2d_backward_limits(grad_output: Tensor, grad_input: Tensor) -> None:
    if grad_input.shape != grad_output.shape and _takes_channels_last(grad_output):
        _require_under_int_max(
            "upsample_nearest_nhwc", grad_input=grad_input, grad_output=grad_output
        )
        limits.require_int_threads("nearest upsampling", grad_input.numel(), 1024)


@family.launch_limits("upsample_bilinear2d.out")
def _bilinear_limits(target: Target, self: Tensor, out: Tensor) -> None:
    limited = target.profile.limits.bilinear_upsampling and self.shape != out.shape
    if limited and _takes_channels_last(self, fewest=16):
        _require_under_int_max("upsample_bilinear2d_nhwc", input=self, output=out)
        limits.require_int_threads("bilinear upsampling", out.numel(), 1024)


@family.launch_limits("upsample_bilinear2d_backward.grad_input")
def _bilinear_backward_limits(target: Target, grad_output: Tensor, grad_input: Tensor) -> None:
    """The count of threads is an `int`. Past 2 ** 32 it is positive again, and too small."""
    count = grad_output.numel()
    if target.profile.limits.bilinear_upsampling and grad_input.shape != grad_output.shape:
        if (count + 1023) % (1 << 32) > limits.INT_MAX + 1023:
            limits.require_int_threads("bilinear upsampling", count)
        if count > limits.INT_MAX:
            caveat(
                f"In the backward pass at {users_place()}, a bilinear upsampling has over 2 ** 32 "
                "elements. This release of torch computes only a part of that gradient on a GPU, "
                "and raises no error"
            )


@family.launch_limits("_upsample_bilinear2d_aa.out", "_upsample_bicubic2d_aa.out")
def _antialiased_limits(
    operator: Operator,
    self: Tensor,
    align_corners: bool,
    scales_h: float | None,
    scales_w: float | None,
    out: Tensor,
) -> None:
    """`upsample_gen2d_aa_out_cuda_template` keeps a warp's filters in shared memory."""

    def taps(dim: int, factor: float | None) -> int:
        size, new_size = self.shape[dim], out.shape[dim]
        if align_corners:
            scale = (size - 1) / (new_size - 1) if new_size > 1 else 0
        else:
            scale = 1 / factor if factor else size / new_size
        radius = 2 if operator is aten._upsample_bicubic2d_aa.out else 1
        return 1 + 2 * math.ceil(radius * max(scale, 1))

    if out.numel():
        needed = (33 * taps(2, scales_h) + 32 * taps(3, scales_w)) * self.itemsize
        require(
            needed <= limits.SHARED_MEMORY,
            "Provided interpolation parameters can not be handled with current algorithm "
            "implementation. Please reduce the scale factor. Too much shared memory required: "
            f"{needed} vs {limits.SHARED_MEMORY}",
        )


family.cost_of_one_pass("resample", "upsample_*", "_upsample_*")


@family.cost("upsample_linear1d.out", "upsample_bilinear2d.out", "upsample_trilinear3d.out")
def _linear_cost(self: Tensor, out: Tensor) -> list[Kernel]:
    """Unless the channels are last, one thread does a position of all images and channels."""
    in_turn = 0 if self.dim() == 4 and _takes_channels_last(self) else out.shape[:2].numel()
    return [MemoryBound(passes.size_of(self), out.nbytes, "resample", out.numel(), in_turn)]

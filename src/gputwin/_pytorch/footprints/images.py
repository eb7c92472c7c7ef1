"""Pooling, padding and resampling. Few of these kernels take channels-last tensors as they are."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.footprints.script import Script, copying, footprint

_VECTOR = 4  # With fewer channels, resampling has no use for its channels-last kernels.

copying([0, 1], "max_unpool2d", "max_unpool3d", before_results=True)
copying([0], "reflection_pad1d.out", "reflection_pad2d.default", "reflection_pad3d.out")
copying([0], "reflection_pad1d_backward.grad_input", "reflection_pad2d_backward.default")
copying([0], "upsample_nearest1d.out", "_upsample_nearest_exact1d.out")
copying([-1, 0], "upsample_nearest3d.out", "_upsample_nearest_exact3d.out")
copying([-1, 0], "_upsample_bilinear2d_aa.out", "_upsample_bicubic2d_aa.out")
copying([0, -1], "upsample_trilinear3d_backward.grad_input")
copying([0, 2, -1], "adaptive_max_pool2d_backward.grad_input")
copying([0, 2], "adaptive_max_pool3d_backward.grad_input")
copying([0], "avg_pool3d.out", "avg_pool3d_backward.grad_input", "_adaptive_avg_pool3d_backward")
for _name in (
    *("upsample_nearest1d", "_upsample_nearest_exact1d", "upsample_linear1d"),
    *("upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("upsample_nearest3d", "_upsample_nearest_exact3d"),
):
    copying([0], f"{_name}_backward.grad_input")


@footprint("max_pool2d_with_indices.out", "avg_pool2d.out")
def _pool(script: Script, x: Tensor, *rest: object) -> None:
    script.contiguous(x, like=suggest_memory_format(x))


@footprint("max_pool3d_with_indices")
def _pool_3d(script: Script, x: Tensor, *rest: object) -> None:
    script.results()
    _pool(script, x)


@footprint("max_pool2d_with_indices_backward.grad_input", "avg_pool2d_backward.grad_input")
def _pool_backward(script: Script, grad: Tensor, x: Tensor, *rest: object) -> None:
    script.contiguous(x, grad, like=suggest_memory_format(x))


@footprint("max_pool3d_with_indices_backward")
def _pool_3d_backward(script: Script, grad: Tensor, x: Tensor, *rest: object) -> None:
    script.results()
    script.contiguous(grad, like=suggest_memory_format(x))


# Adaptive pooling follows one sample's strides, and copies only a batch.


@footprint("_adaptive_avg_pool2d.default")
def _adaptive_mean(script: Script, x: Tensor, size: object) -> None:
    if x.dim() == 4:
        _pool(script, x)


@footprint("_adaptive_avg_pool2d_backward.default")
def _adaptive_mean_backward(script: Script, grad: Tensor, x: Tensor) -> None:
    script.results()
    if suggest_memory_format(x) == torch.contiguous_format:
        script.contiguous(grad)


@footprint("_adaptive_avg_pool3d.default", "adaptive_max_pool3d.out")
def _adaptive_3d(script: Script, x: Tensor, *rest: object) -> None:
    script.contiguous(*[x] * (x.dim() == 5))


@footprint("adaptive_max_pool2d.out")
def _adaptive_max(script: Script, x: Tensor, size: object, *outs: Tensor) -> None:
    script.contiguous(*outs, *[x] * (x.dim() == 4))


@footprint("upsample_nearest2d.out", "upsample_nearest2d_backward.grad_input")
@footprint("_upsample_nearest_exact2d.out", "_upsample_nearest_exact2d_backward.grad_input")
@footprint("upsample_bilinear2d_backward.grad_input")
def _resample(script: Script, x: Tensor, *rest: Any) -> None:
    like, out = suggest_memory_format(x), rest[-1]
    if like == torch.channels_last and x.shape[1] >= _VECTOR:
        script.contiguous(x, out, like=like)
    else:
        script.contiguous(out, x)

"""Convolutions: the copies that cuDNN is given, and the matrices that stand in for it."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.footprints.reductions import add_up
from gputwin._pytorch.footprints.script import Script, footprint
from gputwin._pytorch.footprints.unknown import UNUSUAL_CONVOLUTIONS, note_unknown
from gputwin._pytorch.kernels.convolution import CUDNN, layout


@footprint(*CUDNN)
def _cudnn(script: Script, x: Tensor, weight: Tensor, *rest: object) -> None:
    script.results()
    script.contiguous(weight, x, like=layout(x, weight))


def _is_pointwise(weight: Tensor, stride: list[int], padding: list[int]) -> bool:
    return set(weight.shape[2:]) == set(stride) == {1} and not any(padding)


def _columns(weight: Tensor, sizes: list[int]) -> int:
    """Without cuDNN, one sample at a time is unfolded into a matrix."""
    return int(math.prod(weight.shape[1:]) * math.prod(sizes) * weight.itemsize)


@footprint("_slow_conv2d_forward")
def _unfolding(
    script: Script, x: Tensor, weight: Tensor, size: list[int], bias: object, *rest: Any
) -> None:
    stride, padding = rest[:2]
    sizes = [
        (n + 2 * p - k) // s + 1
        for n, p, k, s in zip(x.shape[-2:], padding, size, stride, strict=True)
    ]
    script.contiguous(x, weight)
    script.results()
    script.take(0 if _is_pointwise(weight, stride, padding) else _columns(weight, sizes))
    script.blas()


@footprint("convolution_backward.default")
def _convolution_backward(
    script: Script, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any
) -> None:
    _, stride, padding, dilation, transposed, _, groups, wanted = rest
    with_cudnn = torch._C._get_cudnn_enabled()
    with script.scope():
        script.contiguous(
            x, weight, grad, like=layout(x, weight) if with_cudnn else torch.contiguous_format
        )
        script.results(0 if wanted[0] else 1)
        if not with_cudnn and (groups == 1 or groups != x.shape[1]):
            if groups > 1 or transposed or x.dim() > 4 or max(dilation) > 1:
                note_unknown(UNUSUAL_CONVOLUTIONS)
            if wanted[0] or not _is_pointwise(weight, stride, padding):
                script.take(_columns(weight, grad.shape[2:]))
            script.blas()
        script.results(1)
    script.results(2)
    if wanted[2]:
        if not with_cudnn and groups == 1:  # That kernel sums its contiguous copy.
            grad = torch.empty(grad.shape, dtype=grad.dtype, device="meta")
        add_up(script, grad, [0, *range(2, grad.dim())])


def _resized_from_input(script: Script, x: Tensor, elements: int) -> None:
    """The result begins as large as the input, and moves if it has to grow."""
    if elements > x.numel():
        script.take(x.nbytes)
    else:
        script.results()
    script.contiguous(x)


@footprint("im2col.default")
def _unfold(script: Script, x: Tensor, *window: list[int]) -> None:
    places = math.prod(
        size * ((length + 2 * padding - dilation * (size - 1) - 1) // stride + 1)
        for length, size, dilation, padding, stride in zip(x.shape[-2:], *window, strict=True)
    )
    _resized_from_input(script, x, math.prod(x.shape[:-2]) * places)


@footprint("col2im.default")
def _fold(script: Script, x: Tensor, sizes: list[int], window: list[int], *rest: object) -> None:
    _resized_from_input(script, x, math.prod(x.shape[:-1]) // math.prod(window) * math.prod(sizes))

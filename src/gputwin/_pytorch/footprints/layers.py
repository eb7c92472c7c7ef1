"""Normalisation, softmax, losses and random draws."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, accumulator, ceil_div, copying, footprint

copying([0], "_softmax.out", "_log_softmax.out", "nll_loss_forward.output", before_results=True)
copying([0, 1], "_log_softmax_backward_data.out", before_results=True)


@footprint("native_dropout.default")
def _dropout(script: Script, *arguments: object) -> None:
    script.results(1, 0)


@footprint("nll_loss2d_forward")
def _pixel_loss(
    script: Script, x: Tensor, target: Tensor, weight: object, reduction: int, *rest: object
) -> None:
    script.contiguous(*[x, target] * bool(reduction))


@footprint("_softmax_backward_data.out")
def _softmax_backward(script: Script, grad: Tensor, output: Tensor, *rest: object) -> None:
    product = torch.empty_like(grad, device="meta") if 0 not in grad.stride() else output
    script.take(output.nbytes)
    script.contiguous(product, output)


@footprint("native_layer_norm.default", "_fused_rms_norm.default")
def _norm(script: Script, *arguments: object) -> None:
    script.contiguous(*arguments)


@footprint("native_layer_norm_backward.default", "_fused_rms_norm_backward.default")
def _norm_backward(script: Script, grad: Tensor, x: Tensor, *rest: Any) -> None:
    script.contiguous(x, *rest[1:-1])
    script.results()
    script.contiguous(grad)
    width = math.prod(rest[0])
    rows = x.numel() // width
    too_narrow_for_the_card = width // 32 < BRIDGE.card.multiprocessors // 2
    if rows > 1 << 16 and too_narrow_for_the_card:
        script.take_all(
            *[min(ceil_div(rows, 32), 1 << 15) * width * x.itemsize] * sum(rest[-1][1:])
        )


@footprint("native_group_norm.default")
def _group_norm(
    script: Script, x: Tensor, weight: Any, bias: Any, n: int, c: int, *rest: Any
) -> None:
    script.results()
    script.contiguous(x)
    if rest[0] > 1 and (weight is not None or bias is not None):
        script.briefly(*[n * c * accumulator(x.dtype)] * 2)


@footprint("native_group_norm_backward.default")
def _group_norm_backward(script: Script, grad: Tensor, x: Tensor, *rest: Any) -> None:
    n, c, _, groups, _ = rest[3:]
    script.contiguous(grad, x)
    script.results()
    script.briefly(*(n * count * accumulator(x.dtype) for count in (c, c, groups, groups, c)))


@footprint("bernoulli_.Tensor")
def _toss(script: Script, x: Tensor, chances: Tensor, generator: object) -> None:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if chances.dtype != dtype or not chances.is_cuda:
        script.take(chances.numel() * dtype.itemsize)


@footprint("normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(script: Script, mean: object, spread: Tensor, generator: object) -> None:
    """The least spread is checked before the result is made, and again after."""
    with script.scope():
        script.contiguous(spread)
    script.results()
    script.contiguous(spread)


@footprint("ldexp.Tensor")
def _scaled(script: Script, x: Tensor, exponents: Tensor) -> None:
    script.results()
    if exponents.is_floating_point():
        script.take(exponents.nbytes)

"""Normalisation, softmax, dropout and convolutions."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.reductions import add_up
from gputwin._pytorch.footprints.script import Script, accumulator, ceil_div, footprint
from gputwin._pytorch.footprints.unknown import UNUSUAL_CONVOLUTIONS, note_unknown
from gputwin._pytorch.kernels.convolution import CUDNN, layout


@footprint("native_dropout.default")
def _dropout(script: Script, *arguments: object) -> None:
    script.results(1, 0)


@footprint("_softmax.out", "_log_softmax.out", "nll_loss_forward.output", "nll_loss2d_forward")
@footprint("reflection_pad2d.default", "upsample_bicubic2d_backward.grad_input", "im2col.default")
def _dense_input(script: Script, x: Tensor, *rest: object) -> None:
    script.contiguous(x)


@footprint("_softmax_backward_data.out")
def _softmax_backward(script: Script, grad: Tensor, output: Tensor, *rest: object) -> None:
    product = torch.empty_like(grad, device="meta") if 0 not in grad.stride() else output
    script.take(output.nbytes)
    script.contiguous(product, output)


@footprint("_log_softmax_backward_data.out")
def _log_softmax_backward(script: Script, grad: Tensor, output: Tensor, *rest: object) -> None:
    script.contiguous(grad, output)


@footprint("native_layer_norm.default", "_fused_rms_norm.default")
def _norm(script: Script, *arguments: object) -> None:
    script.contiguous(*arguments)


@footprint("native_layer_norm_backward.default", "_fused_rms_norm_backward.default")
def _norm_backward(script: Script, grad: Tensor, x: Tensor, *rest: Any) -> None:
    script.contiguous(x)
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
    script.contiguous(x)
    script.results()
    if rest[0] > 1 and (weight is not None or bias is not None):
        script.briefly(*[n * c * accumulator(x.dtype)] * 2)


@footprint("native_group_norm_backward.default")
def _group_norm_backward(script: Script, grad: Tensor, x: Tensor, *rest: Any) -> None:
    n, c, _, groups, _ = rest[3:]
    script.contiguous(grad, x)
    script.results()
    script.briefly(*(n * count * accumulator(x.dtype) for count in (c, c, groups, groups, c)))


@footprint("max_pool2d_with_indices.out", "avg_pool2d.out")
def _pool(script: Script, x: Tensor, *rest: object) -> None:
    script.contiguous(x, like=suggest_memory_format(x))


@footprint("max_pool2d_with_indices_backward.grad_input", "avg_pool2d_backward.grad_input")
def _pool_backward(script: Script, grad: Tensor, x: Tensor, *rest: object) -> None:
    script.contiguous(x, grad, like=suggest_memory_format(x))


@footprint("adaptive_max_pool2d.out", "adaptive_max_pool2d_backward.grad_input")
def _dense_operands(script: Script, *arguments: object) -> None:
    script.contiguous(*arguments)


@footprint("bernoulli_.Tensor")
def _toss(script: Script, x: Tensor, chances: Tensor, generator: object) -> None:
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    if chances.dtype != dtype or not chances.is_cuda:
        script.take(chances.numel() * dtype.itemsize)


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

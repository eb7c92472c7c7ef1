"""cuDNN's convolutions and grid sampling, and PyTorch's own depthwise kernels."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.bridge import BRIDGE, caveat
from gputwin._pytorch.kernels.matmul import slow_half_types
from gputwin._pytorch.rules import check, kernel, require, widen

aten = torch.ops.aten
Sizes = list[int]

CUDNN = (
    "cudnn_convolution",
    "cudnn_convolution_transpose",
    "cudnn_convolution_relu",
    "cudnn_convolution_add_relu",
)
_OWN = "_conv_depthwise2d", "conv_depthwise3d", "_slow_conv2d_forward", "_slow_conv2d_backward"

widen(*CUDNN, *_OWN, "convolution_backward.default", dtypes=slow_half_types())


@check(*CUDNN)
def _start_cudnn(x: Tensor, *rest: object) -> None:
    has_engine = x.dtype != torch.bfloat16 or BRIDGE.card.capability >= (8, 0)
    require(
        x.is_floating_point() and has_engine,
        "GET was unable to find an engine to execute this computation",
    )
    caveat("cuDNN workspaces are not counted", "convolution")


def layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """cuDNN works channels-last if either operand is, except in double precision."""
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats and x.dtype != torch.float64 else torch.contiguous_format


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    extra: Sizes | None = None,
) -> Tensor:
    transposed = extra is not None
    result = aten.convolution(
        x, weight, bias, stride, padding, dilation, transposed, extra or [0], groups
    )
    return result.contiguous(memory_format=layout(x, weight))


@kernel("cudnn_convolution")
def _forward(
    x: Tensor,
    weight: Tensor,
    padding: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *rest: Any,
) -> Tensor:
    return _deliver(_convolve(x, weight, None, stride, padding, dilation, groups), rest)


@kernel("cudnn_convolution_transpose")
def _transposed(
    x: Tensor,
    weight: Tensor,
    padding: Sizes,
    extra: Sizes,
    stride: Sizes,
    dilation: Sizes,
    groups: int,
    *flags: bool,
) -> Tensor:
    return _convolve(x, weight, None, stride, padding, dilation, groups, extra)


@kernel("cudnn_convolution_relu")
def _with_relu(*arguments: Any) -> Tensor:
    return _convolve(*arguments).relu_()


@kernel("cudnn_convolution_add_relu")
def _with_sum_and_relu(
    x: Tensor, weight: Tensor, z: Tensor, alpha: float | None, *rest: Any
) -> Tensor:
    return _convolve(x, weight, *rest).add_(z, alpha=1 if alpha is None else alpha).relu_()


@kernel("convolution_backward.default")
def _backward(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    """The CPU's kernels have their own ideas of when gradients are channels-last."""
    *grads, of_bias = aten.convolution_backward(grad, x, weight, *rest)
    form = layout(x, weight) if torch._C._get_cudnn_enabled() else torch.contiguous_format
    return *(None if g is None else g.contiguous(memory_format=form) for g in grads), of_bias


@kernel("_conv_depthwise2d", "conv_depthwise3d", "slow_conv_dilated2d", "slow_conv_dilated3d")
def _without_cudnn(
    x: Tensor,
    weight: Tensor,
    size: Sizes,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    *out: Tensor,
) -> Tensor:
    result = _convolve(x, weight, bias, stride, padding, dilation, x.shape[1] // weight.shape[1])
    return _deliver(result.contiguous(), out)


@kernel("_slow_conv2d_forward")
def _undilated(*arguments: Any) -> Tensor:
    return _without_cudnn(*arguments[:6], [1, 1], *arguments[6:])


@kernel("slow_conv_transpose3d.default")
def _transposed_3d(x: Tensor, weight: Tensor, size: Sizes, *rest: Any) -> Tensor:
    bias, stride, padding, extra, dilation = rest
    return _convolve(x, weight, bias, stride, padding, dilation, 1, extra).contiguous()


def _deliver(result: Tensor, trailing: tuple[Any, ...]) -> Tensor:
    if trailing and isinstance(trailing[-1], Tensor):
        return trailing[-1].resize_(result.shape).copy_(result)
    return result


# cuDNN's sampler is bilinear, pads with zeros and aligns corners.


@kernel("cudnn_grid_sampler")
def _sample(x: Tensor, grid: Tensor) -> Tensor:
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


@kernel("cudnn_grid_sampler_backward")
def _sample_backward(x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


@kernel("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss", on_device=True)
def _never(*arguments: object) -> bool:
    """PyTorch then uses its own CTC kernel, which gives the same loss."""
    return False

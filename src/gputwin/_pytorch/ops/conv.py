"""Convolutions: cuDNN's, and PyTorch's own, which unfold the input into a matrix."""

import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.ops.matmul import slow_half_types
from gputwin._pytorch.ops.reductions import sum_scratch
from gputwin._pytorch.ops.rules import Family, Operator, Outs, Scratch, Target, meta_tensor, require

family = Family()
aten = torch.ops.aten
Sizes = list[int]

_CUDNN = (
    "cudnn_convolution",
    "cudnn_convolution_transpose",
    "cudnn_convolution_relu",
    "cudnn_convolution_add_relu",
)
_CUDNN_SETTINGS = "benchmark", "deterministic", "allow_tf32"
_WITHOUT_RULE = "3D, grouped, dilated and transposed convolutions without cuDNN"

family.widen(
    *_CUDNN,
    *("_conv_depthwise2d", "conv_depthwise3d", "_slow_conv2d_forward", "_slow_conv2d_backward"),
    "convolution_backward.default",
    dtypes=slow_half_types(),
)


def _cudnn_layout(x: Tensor, weight: Tensor) -> torch.memory_format:
    """As `cudnn_conv_suggest_memory_format`: channels-last if either operand is, but in float64."""
    formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats and x.dtype != torch.float64 else torch.contiguous_format


def _convolve(
    x: Tensor,
    weight: Tensor,
    *,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    bias: Tensor | None = None,
    output_padding: Sizes | None = None,
) -> Tensor:
    """With `output_padding`, the convolution is a transposed one."""
    transposed = output_padding is not None
    result = aten.convolution(
        x, weight, bias, stride, padding, dilation, transposed, output_padding or [0], groups
    )
    return result.contiguous(memory_format=_cudnn_layout(x, weight))


def _stored(result: Tensor, outs: Outs) -> Tensor:
    return outs[0].resize_(result.shape).copy_(result) if outs else result


# With cuDNN


@family.check(*_CUDNN)
def _check_cudnn_engine(target: Target, self: Tensor) -> None:
    has_engine = self.dtype != torch.bfloat16 or target.card.capability >= (8, 0)
    require(
        self.is_floating_point() and has_engine,
        "GET was unable to find an engine to execute this computation",
    )
    caveat("cuDNN workspaces are not counted", "convolution")


@family.scratch(*_CUDNN)
def _cudnn_scratch(scratch: Scratch, self: Tensor, weight: Tensor) -> None:
    scratch.alloc_results()
    scratch.contiguous(weight, self, layout=_cudnn_layout(self, weight))


@family.kernel("cudnn_convolution", "cudnn_convolution_transpose")
def _cudnn_convolution(self: Tensor, weight: Tensor, outs: Outs, **options: Any) -> Tensor:
    geometry = {name: value for name, value in options.items() if name not in _CUDNN_SETTINGS}
    return _stored(_convolve(self, weight, **geometry), outs)


@family.kernel("cudnn_convolution_relu")
def _cudnn_convolution_relu(self: Tensor, weight: Tensor, **options: Any) -> Tensor:
    return _convolve(self, weight, **options).relu_()


@family.kernel("cudnn_convolution_add_relu")
def _cudnn_convolution_add_relu(
    self: Tensor, weight: Tensor, z: Tensor, alpha: float | None, **options: Any
) -> Tensor:
    return _convolve(self, weight, **options).add_(z, alpha=1 if alpha is None else alpha).relu_()


# Without cuDNN

family.scratch_not_counted(
    _WITHOUT_RULE,
    *("slow_conv_dilated2d", "slow_conv_dilated3d"),
    *("slow_conv_transpose2d", "slow_conv_transpose3d"),
)


@family.kernel(
    *("_conv_depthwise2d", "conv_depthwise3d", "slow_conv_dilated2d", "slow_conv_dilated3d"),
    "slow_conv_transpose3d.default",
)
def _own_convolution(
    self: Tensor, weight: Tensor, kernel_size: Sizes, outs: Outs, **options: Any
) -> Tensor:
    groups = 1 if "output_padding" in options else self.shape[1] // weight.shape[1]
    return _stored(_convolve(self, weight, groups=groups, **options).contiguous(), outs)


@family.kernel("_slow_conv2d_forward")
def _slow_conv2d(self: Tensor, weight: Tensor, outs: Outs, **options: Any) -> Tensor:
    return _own_convolution(self, weight, outs=outs, dilation=[1, 1], **options)


def _is_pointwise(weight: Tensor, stride: Sizes, padding: Sizes) -> bool:
    return set(weight.shape[2:]) == set(stride) == {1} and not any(padding)


def _columns_size(weight: Tensor, output_sizes: Sizes) -> int:
    """The bytes of the matrix into which one sample at a time is unfolded."""
    return int(math.prod(weight.shape[1:]) * math.prod(output_sizes) * weight.itemsize)


@family.scratch("_slow_conv2d_forward")
def _slow_conv2d_scratch(
    scratch: Scratch,
    self: Tensor,
    weight: Tensor,
    kernel_size: Sizes,
    stride: Sizes,
    padding: Sizes,
) -> None:
    sizes = [
        (n + 2 * p - k) // s + 1
        for n, p, k, s in zip(self.shape[-2:], padding, kernel_size, stride, strict=True)
    ]
    scratch.contiguous(self, weight)
    scratch.alloc_results()
    scratch.alloc(0 if _is_pointwise(weight, stride, padding) else _columns_size(weight, sizes))
    scratch.blas_workspace()


# The backward pass, with cuDNN or without


def _backward_layout(target: Target, x: Tensor, weight: Tensor) -> torch.memory_format:
    return _cudnn_layout(x, weight) if target.flags.cudnn else torch.contiguous_format


@family.kernel("convolution_backward.default")
def _backward(
    target: Target, grad_output: Tensor, input: Tensor, weight: Tensor, **options: Any
) -> tuple[Tensor | None, ...]:
    """The CPU's kernels choose their gradients' layout by other rules."""
    *grads, grad_bias = aten.convolution_backward.default(grad_output, input, weight, **options)
    layout = _backward_layout(target, input, weight)
    return *(None if g is None else g.contiguous(memory_format=layout) for g in grads), grad_bias


@family.scratch("convolution_backward.default")
def _backward_scratch(
    scratch: Scratch,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    groups: int,
    output_mask: list[bool],
) -> None:
    with_cudnn, (of_input, _, of_bias) = scratch.target.flags.cudnn, output_mask
    with scratch.scope():
        layout = _backward_layout(scratch.target, input, weight)
        scratch.contiguous(input, weight, grad_output, layout=layout)
        scratch.alloc_results(0 if of_input else 1)
        if not with_cudnn and (groups == 1 or groups != input.shape[1]):
            if groups > 1 or transposed or input.dim() > 4 or max(dilation) > 1:
                scratch.not_counted(_WITHOUT_RULE)
            if of_input or not _is_pointwise(weight, stride, padding):
                scratch.alloc(_columns_size(weight, grad_output.shape[2:]))
            scratch.blas_workspace()
        scratch.alloc_results(1)
    scratch.alloc_results(2)
    if of_bias:
        if not with_cudnn and groups == 1:  # `slow_conv2d_backward_cuda` sums its contiguous copy.
            grad_output = meta_tensor(grad_output.shape, grad_output.dtype)
        sum_scratch(scratch, grad_output, [0, *range(2, grad_output.dim())])


# Unfolding and folding


@family.kernel("im2col.default", "col2im.default")
def _in_storage_of_inputs_size(operator: Operator, self: Tensor, **options: Any) -> Any:
    """CUDA's result starts as `empty_like(self)`, and keeps that storage unless it has to grow."""
    result = operator(self, **options)
    if result.untyped_storage().nbytes() >= self.nbytes:
        return result
    return self.new_empty(self.numel()).as_strided(result.shape, result.stride()).copy_(result)


def _resized_from_input(scratch: Scratch, x: Tensor, elements: int) -> None:
    if elements > x.numel():
        scratch.alloc(x.nbytes)
    else:
        scratch.alloc_results()
    scratch.contiguous(x)


@family.scratch("im2col.default")
def _im2col(
    scratch: Scratch,
    self: Tensor,
    kernel_size: Sizes,
    dilation: Sizes,
    padding: Sizes,
    stride: Sizes,
) -> None:
    dims = zip(self.shape[-2:], kernel_size, dilation, padding, stride, strict=True)
    per_channel = math.prod(k * ((n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, d, p, s in dims)
    _resized_from_input(scratch, self, math.prod(self.shape[:-2]) * per_channel)


@family.scratch("col2im.default")
def _col2im(scratch: Scratch, self: Tensor, output_size: Sizes, kernel_size: Sizes) -> None:
    channels = math.prod(self.shape[:-1]) // math.prod(kernel_size)
    _resized_from_input(scratch, self, channels * math.prod(output_size))

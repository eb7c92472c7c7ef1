"""`convolution_backward`, one operator for cuDNN's kernels and for PyTorch's own."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.layouts import all_but_channels
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import tf32
from gputwin._pytorch.ops.conv.compute import Geometry, cudnn_layout, is_depthwise
from gputwin._pytorch.ops.conv.costs import convolution
from gputwin._pytorch.ops.conv.native import columns_size, is_pointwise
from gputwin._pytorch.ops.conv.plans import Search, Settings, describe
from gputwin._pytorch.ops.matmul import slow_half_types
from gputwin._pytorch.ops.reductions import sum_scratch
from gputwin._pytorch.ops.rules import Family, Operator, Scratch, Target, meta_tensor, passes
from gputwin._timing.kernels import Kernel

family = Family()
Backend = torch._C._ConvBackend

_INPUT, _WEIGHT, _BIAS = range(3)  # The results, and their flags in `output_mask`.

family.widen("convolution_backward.default", dtypes=slow_half_types())


class _Call:
    def __init__(
        self, target: Target, grad: Tensor, x: Tensor, weight: Tensor, options: dict[str, Any]
    ) -> None:
        self.target, self.grad, self.x, self.weight = target, grad, x, weight
        self.wanted: list[bool] = options["output_mask"]
        self.geometry = Geometry(**{name: options[name] for name in Geometry._fields})
        if not options["transposed"]:
            self.geometry = self.geometry._replace(output_padding=None)
        self.layout = cudnn_layout(x, weight) if target.flags.cudnn else torch.contiguous_format

    def search(self, result: int) -> Search:
        """In a transposed convolution, the input and the output change places."""
        x = self.x.shape if result == _INPUT else self.x
        weight = self.weight.shape if result == _WEIGHT else self.weight
        transposed = self.geometry.transposed
        question = describe(
            "filter" if result == _WEIGHT else "forward" if transposed else "data",
            self.x.dtype,
            (self.grad, weight, x) if transposed else (x, weight, self.grad),
            self.layout,
            self.geometry,
        )
        return Search(self.target, question, Settings.of(self.target))

    def in_tf32(self, result: int) -> bool:
        flags = self.target.flags
        allowed = flags.tf32_convolutions if flags.cudnn else flags.tf32_products
        return (
            self.wanted[result]
            and tf32.applies(self.target, allowed, self.x)
            and not is_depthwise(self.weight, self.geometry)
            and (not flags.cudnn or self.search(result).uses_tensor_cores())
        )

    def backend(self) -> object:
        """PyTorch's own choice. It would copy a one-dimensional input, so that gets a height."""
        x, weight = self.x, self.weight
        stride, padding, dilation, groups, extra = self.geometry.expanded(x.dim() - 2)
        extra = extra or [0] * len(stride)
        if x.dim() == 3:
            x, weight = (t.as_strided((*t.shape[:2], 1, t.shape[2]), [0] * 4) for t in (x, weight))
            stride, padding, dilation, extra = (
                [1, *stride],
                [0, *padding],
                [1, *dilation],
                [0, *extra],
            )
        return torch._C._select_conv_backend(
            x, weight, None, stride, padding, dilation, self.geometry.transposed, extra, groups
        )

    def sum_for_bias(self, scratch: Scratch, contiguous: bool = False) -> None:
        scratch.alloc_results(_BIAS)
        if self.wanted[_BIAS]:
            grad = meta_tensor(self.grad.shape, self.grad.dtype) if contiguous else self.grad
            sum_scratch(scratch, grad, all_but_channels(grad))


@family.kernel("convolution_backward.default", traced=True)
def _backward(
    operator: Operator,
    target: Target,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    call = _Call(target, grad_output, input, weight, options)
    of_input, of_weight, of_bias = call.wanted
    data, filter_ = call.in_tf32(_INPUT), call.in_tf32(_WEIGHT)

    def gradients(grad: Tensor, mask: list[bool]) -> Any:
        x, w = tf32.rounded(input) if filter_ else input, tf32.rounded(weight) if data else weight
        return operator(grad, x, w, **{**options, "output_mask": mask})

    if not (data or filter_):
        *grads, grad_bias = gradients(grad_output, call.wanted)
    else:
        rounded = tf32.rounded(grad_output)
        if data == filter_ or not (of_input and of_weight):
            grads = gradients(rounded, [of_input, of_weight, False])[:_BIAS]
        else:
            grads = [
                gradients(rounded if data else grad_output, [True, False, False])[_INPUT],
                gradients(rounded if filter_ else grad_output, [False, True, False])[_WEIGHT],
            ]
        grad_bias = grad_output.sum(all_but_channels(grad_output)) if of_bias else None
    # The CPU's kernels choose their gradients' layout by other rules.
    laid_out = (None if g is None else g.contiguous(memory_format=call.layout) for g in grads)
    return *laid_out, grad_bias


@family.cost("convolution_backward.default")
def _cost(
    target: Target, grad_output: Tensor, input: Tensor, weight: Tensor, **options: Any
) -> list[Kernel]:
    call, flags = _Call(target, grad_output, input, weight, options), target.flags
    layout = call.layout if call.backend() in (Backend.Cudnn, Backend.CudnnTranspose) else None
    allow_tf32 = flags.tf32_products if layout is None else flags.tf32_convolutions
    kernels = passes.made_contiguous(grad_output, input, layout=layout or torch.contiguous_format)
    for result, direction in (_INPUT, "data"), (_WEIGHT, "filter"):
        if call.wanted[result]:
            operands = input, weight, grad_output, call.geometry.transposed
            kernels += convolution(direction, *operands, allow_tf32, layout)
    return kernels + (passes.one_pass("reduce", grad_output, ()) if call.wanted[_BIAS] else [])


@family.scratch("convolution_backward.default")
def _scratch(
    scratch: Scratch, grad_output: Tensor, input: Tensor, weight: Tensor, **options: Any
) -> None:
    call = _Call(scratch.target, grad_output, input, weight, options)
    backend = call.backend()
    if backend in _UNFOLDING and call.geometry.groups > 1:
        scratch.not_counted("grouped convolutions without cuDNN")
    if rule := (_DIRECT | _UNFOLDING).get(backend):
        rule(scratch, call)


def _cudnn(scratch: Scratch, call: _Call) -> None:
    """As `cudnn_convolution_backward`, which first gives the gradient the input's layout."""
    with scratch.scope():
        of_weight = call.wanted[_WEIGHT]
        scratch.contiguous(call.x if of_weight else None, layout=call.layout)
        layout = call.layout if of_weight else native.suggest_memory_format(call.x)
        scratch.contiguous(call.grad, layout=layout)
        if call.wanted[_INPUT]:
            scratch.alloc_results(_INPUT)
            with scratch.scope():
                scratch.contiguous(call.weight, layout=call.layout)
                scratch.workspace(call.search(_INPUT))
        if of_weight:
            scratch.alloc_results(_WEIGHT)
            scratch.workspace(call.search(_WEIGHT))
    call.sum_for_bias(scratch)


def _depthwise2d(scratch: Scratch, call: _Call) -> None:
    with scratch.scope():
        scratch.contiguous(call.grad)
        for result, operand in (_WEIGHT, call.x), (_INPUT, call.weight):
            with scratch.scope():
                scratch.contiguous(operand if call.wanted[result] else None)
                scratch.alloc_results(result)
    call.sum_for_bias(scratch)


def _depthwise3d(scratch: Scratch, call: _Call) -> None:
    scratch.alloc_results(_INPUT, _WEIGHT)
    scratch.contiguous(call.grad)
    for result, operand in (_INPUT, call.weight), (_WEIGHT, call.x):
        with scratch.scope():
            scratch.contiguous(operand if call.wanted[result] else None)
    call.sum_for_bias(scratch, contiguous=True)


def _slow2d(scratch: Scratch, call: _Call) -> None:
    columns = columns_size(call.weight, call.grad)
    scratch.contiguous(call.x, call.weight, call.grad)
    if call.wanted[_INPUT]:
        scratch.alloc_results(_INPUT)
        scratch.alloc(columns)
        scratch.blas_workspace()
    call.sum_for_bias(scratch, contiguous=True)
    scratch.alloc_results(_WEIGHT)
    if call.wanted[_WEIGHT] and not call.wanted[_INPUT]:
        scratch.alloc(columns)
        scratch.blas_workspace()


def _dilated(scratch: Scratch, call: _Call) -> None:
    """It sums for the bias one sample at a time."""
    scratch.contiguous(call.x, call.weight, call.grad)
    scratch.alloc_results()
    scratch.alloc(columns_size(call.weight, call.grad))
    scratch.blas_workspace()
    for _ in range(len(call.grad) * call.wanted[_BIAS]):
        scratch.transient(len(call.weight) * call.weight.itemsize)


def _transposed(scratch: Scratch, call: _Call) -> None:
    pointwise = is_pointwise(call.weight, call.geometry)
    columns = 0 if pointwise else columns_size(call.weight, call.x)
    scratch.contiguous(call.x, call.weight)
    if call.wanted[_INPUT]:
        with scratch.scope():
            scratch.contiguous(call.grad)
            scratch.alloc_results(_INPUT)
            scratch.alloc(columns)
            scratch.blas_workspace()
    scratch.alloc_results()
    if call.wanted[_WEIGHT] or call.wanted[_BIAS]:
        scratch.contiguous(call.grad)
        scratch.alloc(columns)
        scratch.blas_workspace()
        call.sum_for_bias(scratch, contiguous=True)


_DIRECT = {
    Backend.Cudnn: _cudnn,
    Backend.CudnnTranspose: _cudnn,
    Backend.CudaDepthwise2d: _depthwise2d,
    Backend.CudaDepthwise3d: _depthwise3d,
}
_UNFOLDING = {
    Backend.Slow2d: _slow2d,
    Backend.SlowDilated2d: _dilated,
    Backend.SlowDilated3d: _dilated,
    Backend.SlowTranspose2d: _transposed,
    Backend.SlowTranspose3d: _transposed,
}

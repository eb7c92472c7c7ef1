"""Layer, RMS and group norm. CUDA keeps the statistics of half-precision inputs in float32."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.rules import (
    HALF_TYPES,
    Family,
    Operator,
    Scratch,
    Target,
    When,
    accumulator_size,
    ceil_div,
    passes,
    require,
    type_name,
)
from gputwin._timing.kernels import Kernel, RowWise

family = Family()

family.ignores(["bias"], "native_layer_norm_backward")


def widened(value: Any) -> Any:
    """A half-precision tensor in float32, and anything else as it is."""
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value


def call_widened(operator: Operator, **arguments: Any) -> Any:
    return operator(**{name: widened(value) for name, value in arguments.items()})


def typed_like(result: Tensor | None, argument: Tensor | None) -> Any:
    return result if result is None or argument is None else result.to(argument.dtype)


@family.check("native_layer_norm", "native_group_norm", when=When.HALF)
def _require_one_dtype(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    """The CPU's kernels take float32 parameters with half-precision inputs, and CUDA's do not."""
    for other in weight, bias:
        if other is not None:
            require(
                other.dtype == input.dtype,
                f"expected scalar type {type_name(input)} but found {type_name(other)}",
            )


# Layer norm and RMS norm


@family.kernel("native_layer_norm.default", when=When.HALF, traced=True)
def _layer_norm(operator: Operator, input: Tensor, **others: Any) -> tuple[Tensor, ...]:
    result, mean, rstd = call_widened(operator, input=input, **others)
    return result.to(input.dtype), mean, rstd


@family.kernel("native_layer_norm_backward.default", when=When.HALF, traced=True)
def _layer_norm_backward(
    operator: Operator, input: Tensor, weight: Tensor | None, bias: Tensor | None, **others: Any
) -> list[Tensor | None]:
    grads = call_widened(operator, input=input, weight=weight, bias=bias, **others)
    return list(map(typed_like, grads, (input, weight, bias)))


def _last_dims(normalized_shape: list[int]) -> list[int]:
    return list(range(-len(normalized_shape), 0))


@family.kernel("_fused_rms_norm", traced=True)
def _rms_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float | None
) -> tuple[Tensor, Tensor]:
    x = widened(input).contiguous()
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    rstd = x.square().mean(_last_dims(normalized_shape), keepdim=True).add_(eps).rsqrt_()
    result = x * rstd
    return (result if weight is None else result.mul_(weight)).to(input.dtype), rstd


@family.kernel("_fused_rms_norm_backward", traced=True)
def _rms_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    rstd: Tensor,
    weight: Tensor | None,
    output_mask: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normal, grad = input.contiguous() * rstd, widened(grad_out).contiguous()
    grad_input = grad_weight = None
    if output_mask[0]:
        weighted = grad if weight is None else grad * weight
        along = (weighted * normal).mean(_last_dims(normalized_shape), keepdim=True)
        grad_input = ((weighted - normal * along) * rstd).to(input.dtype)
    if output_mask[1] and weight is not None:
        grad_weight = (grad * normal).sum_to_size(normalized_shape).to(weight.dtype)
    return grad_input, grad_weight


family.scratch_copies(["input", "weight", "bias"], "native_layer_norm.default", before_results=True)
family.scratch_copies(["input", "weight"], "_fused_rms_norm.default", before_results=True)


@family.scratch("_fused_rms_norm_backward.default")
def _rms_norm_backward_scratch(
    scratch: Scratch,
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    output_mask: list[bool],
) -> None:
    _backward_scratch(scratch, grad_out, input, normalized_shape, weight, None, output_mask)


@family.scratch("native_layer_norm_backward.default")
def _backward_scratch(
    scratch: Scratch,
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> None:
    """`LaunchGammaBetaBackwardCUDAKernel` sums a tall, narrow input's rows in two steps."""
    scratch.contiguous(input, weight, bias)
    scratch.alloc_results()
    scratch.contiguous(grad_out)
    width = math.prod(normalized_shape)
    rows = input.numel() // max(width, 1)
    if rows > 1 << 16 and width // 32 < scratch.target.card.multiprocessors // 2:
        partial_sums = min(ceil_div(rows, 32), 1 << 15) * width * input.itemsize
        scratch.alloc_all(*[partial_sums] * sum(output_mask[1:]))


# Group norm


def _group_norm_layout(target: Target, x: Tensor) -> torch.memory_format:
    keeps = target.profile.kernels.group_norm_keeps_channels_last
    return native.suggest_memory_format(x) if keeps else torch.contiguous_format


@family.kernel("native_group_norm.default", traced=True)
def _group_norm(operator: Operator, target: Target, input: Tensor, **others: Any) -> Any:
    return operator(input.contiguous(memory_format=_group_norm_layout(target, input)), **others)


@family.kernel("native_group_norm_backward.default", traced=True)
def _group_norm_backward(
    operator: Operator, target: Target, grad_out: Tensor, input: Tensor, **others: Any
) -> Any:
    layout = _group_norm_layout(target, input)
    return operator(*(x.contiguous(memory_format=layout) for x in (grad_out, input)), **others)


@family.scratch("native_group_norm.default")
def _group_norm_scratch(
    scratch: Scratch,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
) -> None:
    """`GroupNormKernelImplInternal` folds the parameters into a scale and shift per plane."""
    scratch.alloc_results()
    scratch.contiguous(input, layout=_group_norm_layout(scratch.target, input))
    if HxW > 1 and (weight is not None or bias is not None):
        scratch.transient(*[N * C * accumulator_size(input.dtype)] * 2)


@family.scratch("native_group_norm_backward.default")
def _group_norm_backward_scratch(
    scratch: Scratch, grad_out: Tensor, input: Tensor, N: int, C: int, group: int
) -> None:
    scratch.contiguous(grad_out, input, layout=_group_norm_layout(scratch.target, input))
    scratch.alloc_results()
    size = N * accumulator_size(input.dtype)
    scratch.transient(*(size * count for count in (C, C, group, group, C)))


# Launch limits. Each of these kernels has a block for each row that it reduces.


@family.launch_limits("native_group_norm.default", rename={"batch": "N"})
def _group_norm_limits(batch: int, group: int) -> None:
    limits.require_grid("group norm", batch * group)


@family.launch_limits("native_group_norm_backward.default")
def _group_norm_backward_limits(input: Tensor) -> None:
    if input.shape[2:].numel() > 1:
        limits.require_grid("group norm", input.shape[0] * input.shape[1])


@family.launch_limits("_weight_norm_interface.default")
def _weight_norm_limits(v: Tensor, dim: int) -> None:
    limits.require_grid("weight norm", v.shape[0] if dim == 0 else 1)


@family.launch_limits("native_layer_norm_backward.default")
def _layer_norm_backward_limits(normalized_shape: list[int]) -> None:
    require(
        torch.Size(normalized_shape).numel() <= limits.INT_MAX,
        "Normalized shape should have less than INT_MAX elements,   file a support request to "
        "support bigger normalized shapes",
    )


# Time


def _over_rows(kind: str, rows: int, reads: list[Tensor], written: int, count: int) -> list[Kernel]:
    x, read = reads[0], sum(tensor.nbytes for tensor in reads)
    return [RowWise(read, written, kind, rows, x.numel() // rows, count)] if x.numel() else []


@family.cost("native_layer_norm.default", "_fused_rms_norm.default")
def _layer_norm_cost(input: Tensor, normalized_shape: list[int]) -> list[Kernel]:
    """It reads a row once for the statistics, and once more for the result."""
    rows = input.shape[: -len(normalized_shape)].numel()
    return passes.made_contiguous(input) + _over_rows("layer_norm", rows, [input], input.nbytes, 2)


@family.cost("native_layer_norm_backward.default", "_fused_rms_norm_backward.default")
def _layer_norm_backward_cost(
    grad_out: Tensor, input: Tensor, normalized_shape: list[int], output_mask: list[bool]
) -> list[Kernel]:
    kernels = passes.made_contiguous(input, grad_out)
    if output_mask[0]:
        rows = input.shape[: -len(normalized_shape)].numel()
        kernels += _over_rows("layer_norm", rows, [input, grad_out], input.nbytes, 2)
    if any(output_mask[1:]):
        kernels += passes.one_pass("reduce", [input, grad_out], ())
    return kernels


@family.cost("native_group_norm.default")
def _group_norm_cost(target: Target, input: Tensor, N: int, group: int) -> list[Kernel]:
    copies = passes.made_contiguous(input, layout=_group_norm_layout(target, input))
    statistics = _over_rows("group_statistics", N * group, [input], 0, 1)
    return copies + statistics + passes.one_pass("strided", input, input)


@family.cost("native_group_norm_backward.default")
def _group_norm_backward_cost(
    target: Target, grad_out: Tensor, input: Tensor, N: int, C: int
) -> list[Kernel]:
    copies = passes.made_contiguous(grad_out, input, layout=_group_norm_layout(target, input))
    sums = _over_rows("group_statistics", N * C, [input, grad_out], 0, 1)
    return copies + sums + passes.one_pass("strided", [input, grad_out], input)

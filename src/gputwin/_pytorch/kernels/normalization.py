"""Normalisation layers. CUDA keeps the statistics of half-precision inputs in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.kernels.elementwise import type_name
from gputwin._pytorch.rules import HALF_TYPES, check, kernel, require

aten = torch.ops.aten


def _wide(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value


def _in_float32(
    operator: Any, typed_like: tuple[int, ...], updated: tuple[int, ...] = ()
) -> Callable[..., Any]:
    """Result i gets the dtype of argument `typed_like[i]`; further results stay in float32."""

    def compute(*arguments: Any) -> list[Any]:
        wide = [_wide(argument) for argument in arguments]
        results = list(operator(*wide))
        for index in updated:
            if arguments[index] is not wide[index]:
                arguments[index].copy_(wide[index])
        for index, source in enumerate(typed_like):
            if results[index] is not None and arguments[source] is not None:
                results[index] = results[index].to(arguments[source].dtype)
        return results

    return compute


def _batch_norm(operator: Any, updated: tuple[int, ...] = (3, 4)) -> Callable[..., Any]:
    compute = _in_float32(operator, (0,), updated)

    def forward(x: Tensor, *rest: Any) -> list[Any]:
        """CUDA keeps the input's layout, and saves statistics in evaluation too."""
        result, mean, inverse_deviation, *others = compute(x, *rest)
        if not mean.numel() and x.numel():
            mean = _wide(rest[2]).clone()
            inverse_deviation = (_wide(rest[3]) + rest[-1]).rsqrt()
        if result.stride() != x.stride():
            result = torch.empty_like(x).copy_(result)
        return [result, mean, inverse_deviation, *others]

    return forward


def _batch_norm_backward(operator: Any) -> Callable[..., Any]:
    compute = _in_float32(operator, (1, 2, 2))

    def backward(grad: Tensor, x: Tensor, *rest: Any) -> list[Any]:
        of_x, *others = compute(grad, x, *rest)
        form = suggest_memory_format(x) if rest[5] else torch.contiguous_format  # In training.
        return [None if of_x is None else of_x.contiguous(memory_format=form), *others]

    return backward


for _operator, _typed_like in (
    (aten.native_layer_norm, (0,)),
    (aten.native_layer_norm_backward, (1, 5, 6)),
):
    kernel(f"{_operator.__name__}.default", when="HALF")(
        _in_float32(_operator.default, _typed_like)
    )
for _name in "native_batch_norm", "_native_batch_norm_legit", "_batch_norm_with_update":
    kernel(f"{_name}.default")(_batch_norm(getattr(aten, _name).default))
kernel("_native_batch_norm_legit.no_stats")(_batch_norm(aten._native_batch_norm_legit.no_stats, ()))
for _name in "native_batch_norm_backward", "batch_norm_backward":
    kernel(f"{_name}.default")(_batch_norm_backward(getattr(aten, _name).default))


@check("native_layer_norm", "native_group_norm", when="HALF")
def _require_one_dtype(x: Tensor, *rest: object) -> None:
    """The CPU lets float32 parameters meet half-precision inputs."""
    for other in rest:
        if isinstance(other, Tensor):
            require(
                other.dtype == x.dtype,
                f"expected scalar type {type_name(x)} but found {type_name(other)}",
            )


@kernel("cudnn_batch_norm.default")
def _cudnn_batch_norm(*arguments: Any) -> tuple[Tensor, ...]:
    result, mean, inverse_deviation = aten.native_batch_norm(*arguments)
    return result, mean, inverse_deviation, result.new_empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _cudnn_batch_norm_backward(x: Tensor, grad: Tensor, weight: Tensor, *rest: Any) -> Any:
    *statistics, epsilon, _ = rest
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, epsilon, [True] * 3)


@kernel("_fused_rms_norm")
def _rms_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None
) -> tuple[Tensor, Tensor]:
    wide = _wide(x).contiguous()
    epsilon = torch.finfo(wide.dtype).eps if epsilon is None else epsilon
    scale = wide.square().mean(_last(shape), keepdim=True).add_(epsilon).rsqrt_()
    result = wide * scale
    return (result if weight is None else result.mul_(weight)).to(x.dtype), scale


@kernel("_fused_rms_norm_backward")
def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    scale: Tensor,
    weight: Tensor | None,
    wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None]:
    normal, grad = x.contiguous() * scale, _wide(grad).contiguous()
    grad_x = grad_weight = None
    if wanted[0]:
        weighted = grad if weight is None else grad * weight
        along = (weighted * normal).mean(_last(shape), keepdim=True)
        grad_x = ((weighted - normal * along) * scale).to(x.dtype)
    if wanted[1] and weight is not None:
        grad_weight = (grad * normal).sum_to_size(shape).to(weight.dtype)
    return grad_x, grad_weight


def _last(shape: list[int]) -> list[int]:
    return list(range(-len(shape), 0))


# The steps of SyncBatchNorm.


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


@kernel("batch_norm_stats")
def _statistics(x: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_wide(x), _other_dims(x), correction=0)
    return mean, (variance + epsilon).rsqrt()


@kernel("batch_norm_elemt.default")
def _normalize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    inverse_deviation: Tensor,
    _: float,
) -> Tensor:
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = (x - _per_channel(mean, x)) * _per_channel(scale, x)
    return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)


@kernel("batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def _gather_statistics(
    x: Tensor,
    means: Tensor,
    inverse_deviations: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    epsilon: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    weights = torch.as_tensor(counts, dtype=means.dtype, device="cpu").expand(len(means))[:, None]
    total = weights.sum()
    mean = (means * weights).sum(0) / total
    spreads = inverse_deviations.pow(-2) - epsilon + (means - mean).square()
    squares = (spreads * weights).where(weights > 0, 0).sum(0)
    for running, value in (running_mean, mean), (running_variance, squares / (total - 1)):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return mean, (squares / total + epsilon).rsqrt()


@kernel("batch_norm_backward_reduce")
def _reduce_gradients(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    *wanted: bool,
) -> list[Tensor | None]:
    plain = _wide(grad).sum(_other_dims(x))
    centred = (grad * (x - _per_channel(mean, x))).sum(_other_dims(x))
    dtype = plain.dtype if weight is None else weight.dtype
    results = plain, centred, (centred * inverse_deviation).to(dtype), plain.to(dtype, copy=True)
    return [
        result if keep else None for result, keep in zip(results, (wanted[0], *wanted), strict=True)
    ]


@kernel("batch_norm_backward_elemt")
def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _per_channel(inverse_deviation.square() * centred / total, x)
    scale = inverse_deviation if weight is None else inverse_deviation * weight
    result = grad - _per_channel(plain / total, x) - (x - _per_channel(mean, x)) * slope
    return (result * _per_channel(scale, x)).to(x.dtype)

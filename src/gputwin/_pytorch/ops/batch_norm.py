"""Batch norm: PyTorch's own kernels, cuDNN's, and the steps of SyncBatchNorm."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.layouts import all_but_channels
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.normalization import call_widened, typed_like, widened
from gputwin._pytorch.ops.rules import Family, Operator, passes
from gputwin._timing.kernels import Kernel, RowWise

family = Family()
aten = torch.ops.aten

_RUNNING = "running_mean", "running_var"
_GATHERING = "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"

family.updates(
    _RUNNING,
    *("native_batch_norm", "cudnn_batch_norm"),
    *("_native_batch_norm_legit.default", "_native_batch_norm_legit.out"),
    when="training",
)
family.updates(_RUNNING, "batch_norm_update_stats", *_GATHERING)
family.ignores(["input"], *_GATHERING)
family.ignores(_RUNNING, "native_batch_norm_backward", when="train")
family.ignores(_RUNNING, "batch_norm_backward", when="update")
family.ignores(_RUNNING, "cudnn_batch_norm_backward")


def _call(operator: Operator, **arguments: Any) -> Any:
    """Given float32 weights, the CPU's contiguous kernels compute half precision in float32."""
    large = {name: arguments[name] for name in ("input", "grad_out") if name in arguments}
    is_alike = len({tensor.dtype for tensor in large.values()}) == 1
    is_alike &= all(tensor.is_contiguous() for tensor in large.values())
    if arguments["weight"] is None or not is_alike or arguments["input"].is_meta:
        return call_widened(operator, **arguments)
    return operator(**{n: own if n in large else widened(own) for n, own in arguments.items()})


@family.kernel("_native_batch_norm_legit.no_stats")
def _forward(operator: Operator, input: Tensor, **others: Any) -> list[Any]:
    """CUDA's result keeps the input's layout."""
    result, *saved = _call(operator, input=input, **others)
    result = result.to(input.dtype)
    if result.stride() != input.stride():
        result = torch.empty_like(input).copy_(result)
    return [result, *saved]


@family.kernel(
    "native_batch_norm.default",
    "_native_batch_norm_legit.default",
    "_batch_norm_with_update.default",
    traced=True,
)
def _forward_with_statistics(
    operator: Operator,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    **others: Any,
) -> list[Any]:
    """CUDA saves the statistics in evaluation too."""
    wide_mean, wide_var = widened(running_mean), widened(running_var)
    result, mean, invstd, *reserve = _forward(
        operator, input, running_mean=wide_mean, running_var=wide_var, eps=eps, **others
    )
    for running, updated in (running_mean, wide_mean), (running_var, wide_var):
        if running is not None and running is not updated:
            running.copy_(updated)
    if not mean.numel() and input.numel():
        mean, invstd = widened(running_mean).clone(), (widened(running_var) + eps).rsqrt()
    return [result, mean, invstd, *reserve]


@family.kernel("native_batch_norm_backward.default", traced=True)
def _backward(
    operator: Operator, input: Tensor, weight: Tensor | None, train: bool, **others: Any
) -> list[Any]:
    grads = _call(operator, input=input, weight=weight, train=train, **others)
    return _as_cuda_gradients(grads, input, weight, train)


@family.kernel("batch_norm_backward.default")
def _backward_with_update(
    operator: Operator, input: Tensor, weight: Tensor, update: bool, **others: Any
) -> list[Any]:
    grads = _call(operator, input=input, weight=weight, update=update, **others)
    return _as_cuda_gradients(grads, input, weight, update)


def _as_cuda_gradients(grads: Any, x: Tensor, weight: Tensor | None, training: bool) -> list[Any]:
    grad_input, *others = map(typed_like, grads, (x, weight, weight))
    layout = native.suggest_memory_format(x) if training else torch.contiguous_format
    return [None if grad_input is None else grad_input.contiguous(memory_format=layout), *others]


@family.kernel(
    "cudnn_batch_norm.default",
    rename={"momentum": "exponential_average_factor", "eps": "epsilon"},
    traced=True,
)
def _cudnn_forward(momentum: float, eps: float, **others: Any) -> tuple[Tensor, ...]:
    result, mean, invstd = aten.native_batch_norm.default(momentum=momentum, eps=eps, **others)
    return result, mean, invstd, result.new_empty(0, dtype=torch.uint8)


@family.kernel("cudnn_batch_norm_backward", unused=["reserveSpace"], traced=True)
def _cudnn_backward(
    input: Tensor,
    grad_output: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    save_mean: Tensor | None,
    save_var: Tensor | None,
    epsilon: float,
) -> Any:
    statistics = running_mean, running_var, save_mean, save_var
    return aten.native_batch_norm_backward(
        grad_output, input, weight, *statistics, True, epsilon, [True] * 3
    )


# The steps of SyncBatchNorm, which the CPU lacks


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.dim() - 2))


@family.kernel("batch_norm_stats")
def _stats(input: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(widened(input), all_but_channels(input), correction=0)
    return mean, (variance + eps).rsqrt()


@family.kernel("batch_norm_elemt.default", unused=["eps"])
def _normalize(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor
) -> Tensor:
    scale = invstd if weight is None else invstd * weight
    result = (input - _per_channel(mean, input)) * _per_channel(scale, input)
    return (result if bias is None else result + _per_channel(bias, input)).to(input.dtype)


@family.kernel("batch_norm_gather_stats", unused=["input"], rename={"counts": "count"})
@family.kernel("batch_norm_gather_stats_with_counts", unused=["input"])
def _gather_stats(
    mean: Tensor,
    invstd: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor | int,
) -> tuple[Tensor, Tensor]:
    """`mean` and `invstd` have a row for each rank."""
    weights = torch.as_tensor(counts, dtype=mean.dtype, device="cpu").expand(len(mean))[:, None]
    total = weights.sum()
    overall = (mean * weights).sum(0) / total
    spreads = invstd.pow(-2) - eps + (mean - overall).square()
    squares = (spreads * weights).where(weights > 0, 0).sum(0)
    for running, value in (running_mean, overall), (running_var, squares / (total - 1)):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * value)
    return overall, (squares / total + eps).rsqrt()


@family.kernel("batch_norm_backward_reduce")
def _backward_reduce(
    grad_out: Tensor,
    input: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    input_g: bool,
    weight_g: bool,
    bias_g: bool,
) -> list[Tensor | None]:
    sum_dy = widened(grad_out).sum(all_but_channels(input))
    sum_dy_xmu = (grad_out * (input - _per_channel(mean, input))).sum(all_but_channels(input))
    dtype = sum_dy.dtype if weight is None else weight.dtype
    return [
        sum_dy if input_g else None,
        sum_dy_xmu if input_g else None,
        (sum_dy_xmu * invstd).to(dtype) if weight_g else None,
        sum_dy.to(dtype, copy=True) if bias_g else None,
    ]


@family.kernel("batch_norm_backward_elemt", rename={"x": "input"})
def _backward_input(
    grad_out: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    count: Tensor,
) -> Tensor:
    total = count.sum()
    slope = _per_channel(invstd.square() * sum_dy_xmu / total, x)
    scale = invstd if weight is None else invstd * weight
    result = grad_out - _per_channel(sum_dy / total, x) - (x - _per_channel(mean, x)) * slope
    return (result * _per_channel(scale, x)).to(x.dtype)


@family.launch_limits("native_batch_norm_backward.default")
def _backward_limits(input: Tensor) -> None:
    limits.require_grid("batch norm", input.shape[1])


# Time


def _channels_are_last(x: Tensor) -> bool:
    return bool(x.shape[2:].numel() == 1 or x.stride(1) == 1)


def _over_channels(x: Tensor, reads: list[Tensor], with_statistics: bool) -> list[Kernel]:
    """With channels first, a block of threads has one channel: of all images for the statistics."""
    if not x.numel():
        return []
    if _channels_are_last(x):
        statistics = passes.one_pass("reduce", reads, ()) if with_statistics else []
        return statistics + passes.one_pass("batch_norm_nhwc", reads, x)
    rows = x.shape[1] if with_statistics else x.shape[:2].numel()
    kind, read = "batch_statistics" if with_statistics else "batch_norm", passes.size_of(reads)
    return [RowWise(read, x.nbytes, kind, rows, x.numel() // rows, 1 + with_statistics)]


@family.cost("cudnn_batch_norm", "native_batch_norm", "_native_batch_norm_legit")
def _forward_cost(input: Tensor, training: bool) -> list[Kernel]:
    return _over_channels(input, [input], training)


@family.cost("_batch_norm_with_update")
def _update_cost(input: Tensor) -> list[Kernel]:
    return _over_channels(input, [input], True)


@family.cost("cudnn_batch_norm_backward", rename={"grad_out": "grad_output"})
@family.cost("native_batch_norm_backward", "batch_norm_backward")
def _backward_cost(input: Tensor, grad_out: Tensor) -> list[Kernel]:
    return _over_channels(input, [input, grad_out], True)


family.cost_of_one_pass("reduce", "batch_norm_stats", "batch_norm_backward_reduce")
family.cost_of_one_pass("batch_norm_nhwc", "batch_norm_elemt", "batch_norm_backward_elemt")

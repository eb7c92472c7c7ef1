"""The kernels that `torch.use_deterministic_algorithms` rules out on CUDA, as of torch 2.14."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gputwin._pytorch.rules import check

_ASK = (
    "file an issue at https://github.com/pytorch/pytorch/issues to help us prioritize adding "
    "deterministic support for this operation."
)


def _alert(name: str) -> None:
    start = (
        f"{name} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(
            f"{start})'. You can turn off determinism just for this operation, or you can use the "
            "'warn_only=True' option, if that's acceptable for your application. "
            f"You can also {_ASK}"
        )
    warnings.warn(f"{start}, warn_only=True)'. You can {_ASK}", stacklevel=3)


def _forbid(name: str, *operators: str, where: Callable[..., object] = lambda *_: True) -> None:
    @check(*operators, when="DETERMINISTIC")
    def alert(*arguments: Any) -> None:
        if where(*arguments):
            _alert(name)


for _operator in (
    *("avg_pool3d", "adaptive_max_pool2d", "max_pool3d_with_indices"),
    *("fractional_max_pool2d", "fractional_max_pool3d", "grid_sampler_2d", "grid_sampler_3d"),
    *("replication_pad1d", "replication_pad2d", "replication_pad3d"),
):
    _forbid(f"{_operator}_backward_cuda", f"{_operator}_backward")
for _operator in (
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "reflection_pad1d", "reflection_pad3d"),
):
    _forbid(f"{_operator.lstrip('_')}_backward_out_cuda", f"{_operator}_backward")

_forbid("adaptive_avg_pool2d_backward_cuda", "_adaptive_avg_pool2d_backward")
_forbid("adaptive_avg_pool3d_backward_cuda", "_adaptive_avg_pool3d_backward")
_forbid("adaptive_avg_pool3d_backward_out_cuda", "adaptive_avg_pool3d_backward")
_forbid("ctc_loss_backward_gpu", "_ctc_loss_backward")
_forbid("index_reduce_cuda", "index_reduce", "index_reduce_")
_forbid("median CUDA with indices output", "median.dim_values", "nanmedian.dim_values")
_forbid(
    "put_", "put_", where=lambda x, index, source, accumulate: accumulate
)  # The CPU has the rest.
_forbid("_bincount_cuda", "bincount", where=lambda x, weights, *_: weights is not None)
_forbid("_histc_cuda with floating point input", "histc", where=lambda x, *_: x.is_floating_point())
_forbid(
    "nll_loss2d_forward_out_cuda_template",
    "nll_loss2d_forward",
    where=lambda x, target, weight, reduction, *_: reduction != 0,
)
_forbid(
    "embedding_bag_backward_cuda_max", "_embedding_bag_backward", where=lambda *given: given[8] == 2
)
_forbid(
    "scatter_reduce_cuda_prod_",
    "scatter_reduce",
    "scatter_reduce_",
    where=lambda x, dim, index, source, reduction, *_: reduction == "prod",
)
_forbid(
    "scatter_reduce_cuda_kernel",
    "scatter.reduce",
    "scatter_.reduce",
    "scatter.reduce_out",
    where=lambda x, dim, index, source, reduction, *_: reduction == "multiply",
)

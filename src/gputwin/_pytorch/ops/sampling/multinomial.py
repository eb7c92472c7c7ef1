"""Sampling from categorical distributions. See `multinomial_out` and `MultinomialKernel.cu`."""

import math

import torch
from torch import Tensor

from gputwin._pytorch.errors import caveat, users_place
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.limits import LARGEST_GRID_YZ
from gputwin._pytorch.ops.reductions import reduce_scratch, sum_scratch
from gputwin._pytorch.ops.rules import (
    HALF_TYPES,
    Family,
    Outs,
    Scratch,
    Target,
    ceil_div,
    meta_tensor,
    require,
    type_name,
)
from gputwin._pytorch.ops.sampling.distributions import exponential
from gputwin._pytorch.ops.sampling.launches import has_values, increment
from gputwin._pytorch.ops.sampling.library import kernels
from gputwin._pytorch.ops.sorting import topk_scratch
from gputwin._units import round_up

family = Family()

_BLOCK = 128

family.device_assert(r"probability tensor contains|invalid multinomial distribution")


def _searches(num_samples: int, replacement: bool) -> bool:
    """Otherwise each weight is divided by exponential noise, and the largest results win."""
    return replacement and num_samples > 1


def _noise_dtype(target: Target, weights: Tensor) -> torch.dtype:
    widens = target.profile.kernels.multinomial_noise_is_float32 and weights.dtype in HALF_TYPES
    return torch.float32 if widens else weights.dtype


@family.draws("multinomial", rename={"weights": "self"})
def _increment(target: Target, weights: Tensor, num_samples: int, replacement: bool) -> int:
    if _searches(num_samples, replacement):
        return 4 * ceil_div(math.prod(weights.shape[:-1]), LARGEST_GRID_YZ)
    noise = torch.empty_like(weights, dtype=_noise_dtype(target, weights), device="meta")
    return increment(target, noise)


def _check_arguments(weights: Tensor, num_samples: int, replacement: bool, out: Tensor) -> None:
    require(weights.dim() in (1, 2), "prob_dist must be 1 or 2 dim")
    if not weights.is_floating_point():
        raise RuntimeError(
            f"multinomial only supports floating-point dtypes for input, got: {type_name(weights)}"
        )
    if out.dtype != torch.int64:
        raise RuntimeError(f"multinomial expects Long tensor out, got: {type_name(out)}")
    require(num_samples > 0, "cannot sample n_sample <= 0 samples")
    require(
        replacement or num_samples <= weights.shape[-1],
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement",
    )


@family.launch_limits("multinomial")
def _limits(target: Target, self: Tensor, replacement: bool) -> None:
    if target.profile.limits.multinomial:
        require(self.shape[-1] <= 2**24, "number of categories cannot exceed 2^24")
    if replacement:
        require(self.shape[-1] < 2**32, "row_size must fit in a 32-bit uint32_t value")


@family.kernel("multinomial", rename={"weights": "self"})
def _multinomial(
    target: Target, weights: Tensor, num_samples: int, replacement: bool, outs: Outs
) -> Tensor:
    out = outs[0] if outs else weights.new_empty(0, dtype=torch.int64)
    _check_arguments(weights, num_samples, replacement, out)
    if not has_values(out.resize_(*weights.shape[:-1], num_samples)):
        return out
    least, most = weights.aminmax()
    require(
        least.item() >= 0 and most.item() < math.inf,
        "probability tensor contains either `inf`, `nan` or element < 0",
    )
    totals = weights.sum(-1, keepdim=True)
    require(totals.all(), "invalid multinomial distribution (sum of probabilities <= 0)")
    if _searches(num_samples, replacement):
        rows = (weights / totals).view(-1, weights.shape[-1]).contiguous()
        return out.copy_(_search(rows, num_samples).view(out.shape))
    noise = exponential(target, torch.empty_like(weights, dtype=_noise_dtype(target, weights)), 1)
    scores = torch.div(weights, noise, out=noise)
    best = scores.argmax(-1, keepdim=True) if num_samples == 1 else scores.topk(num_samples).indices
    return out.copy_(best)


def _search(rows: Tensor, num_samples: int) -> Tensor:
    """As `sampleMultinomialWithReplacement`, which has a thread for each sample."""
    if rows.dtype in HALF_TYPES:
        caveat(
            f"multinomial with replacement at {users_place()} adds up half-precision weights in "
            "float32, so some samples differ from a GPU's"
        )
    seed, offset = native.random_state()
    draws = rows.new_empty(len(rows), num_samples, dtype=torch.float32)
    for call, part in enumerate(draws.split(LARGEST_GRID_YZ)):
        grid = len(part), num_samples, round_up(num_samples, _BLOCK)
        kernels().first_uniforms(seed, offset + 4 * call, *grid, part.data_ptr())
    found = torch.searchsorted(rows.cumsum(1), draws.to(rows.dtype))
    found.clamp_(max=rows.shape[1] - 1)
    # Rounding can lead to a category with no weight. The last one before it that has some is taken.
    while (weightless := (rows.gather(1, found) == 0) & (found > 0)).any():
        found -= weightless.long()
    return found


@family.scratch("multinomial", rename={"weights": "self"})
def _scratch(scratch: Scratch, weights: Tensor, num_samples: int, replacement: bool) -> None:
    scratch.alloc_results()
    if num_samples < 1:
        return
    if _searches(num_samples, replacement):
        scratch.alloc_all(weights.nbytes, weights.nbytes, weights.nbytes)
        return
    reduce_scratch(scratch, weights, None, 2 * weights.itemsize)
    scratch.alloc_all(weights.itemsize, weights.itemsize, 1)
    sum_scratch(scratch, weights, -1)
    scratch.alloc_all(1, weights.numel() * _noise_dtype(scratch.target, weights).itemsize)
    if num_samples == 1:
        reduce_scratch(scratch, weights, -1, 16)
    else:
        values = meta_tensor((*weights.shape[:-1], num_samples), weights.dtype)
        scratch.alloc(values.nbytes)
        noisy = meta_tensor(weights.shape, weights.dtype)
        topk_scratch(scratch, noisy, num_samples, -1, True, values, values.long())

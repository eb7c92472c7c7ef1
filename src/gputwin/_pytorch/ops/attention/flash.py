"""FlashAttention, as in `mha_fwd` and `mha_bwd` of PyTorch's `flash_api.cpp`."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.attention.compute import joined, seed_number
from gputwin._pytorch.ops.attention.sequences import (
    PACKED,
    Sequences,
    laid_out_like,
    new_seed,
    transposed,
)
from gputwin._pytorch.ops.rules import HALF_TYPES, Family, Scratch, Target, ceil_div, require
from gputwin._units import round_up

family = Family()

_FORWARD = "_flash_attention_forward", "_scaled_dot_product_flash_attention"

family.scratch_not_counted(PACKED, "_flash_attention_forward", "_flash_attention_backward")


@family.draws("_flash_attention_forward")
def _increment(query: Tensor, cum_seq_q: Tensor | None, dropout_p: float) -> int:
    """`mha_fwd` takes 32 for each head of each sequence."""
    sequences = len(query) if cum_seq_q is None else len(cum_seq_q) - 1
    return 32 * sequences * query.shape[-2] if dropout_p else 0


@family.draws("_scaled_dot_product_flash_attention")
def _sdpa_increment(query: Tensor, dropout_p: float) -> int:
    return 32 * query.shape[:2].numel() if dropout_p else 0


@family.check(*_FORWARD)
def check_card_and_dtype(target: Target, query: Tensor) -> None:
    require(target.card.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALF_TYPES, "FlashAttention only support fp16 and bf16 data type")


@family.launch_limits("_scaled_dot_product_flash_attention.default")
def _sdpa_limits(query: Tensor, key: Tensor, dropout_p: float) -> None:
    """The batch and the heads each have a dimension of the grid."""
    grouped = query.shape[2] == 1 and not dropout_p  # Grouped heads become positions.
    heads = (key if grouped else query).shape[1]
    limits.require_grid("flash attention", y=query.shape[0], z=heads)


@family.launch_limits("_flash_attention_forward.default")
def _forward_limits(query: Tensor, cum_seq_q: Tensor | None) -> None:
    batch = query.shape[0] if cum_seq_q is None else cum_seq_q.numel() - 1
    limits.require_grid("flash attention", y=batch, z=query.shape[-2])


def _batched(starts: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [tensor if starts is None else tensor[None] for tensor in tensors]


@family.kernel("_flash_attention_forward.default", unused=["max_q", "max_k", "num_splits"])
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        unsupported("flash attention's debug mask")()
    seed, window = (
        new_seed(query, dropout_p),
        (window_size_left, 0 if is_causal else window_size_right),
    )
    batch = Sequences(_batched(cum_seq_q, query, key, value), cum_seq_q, cum_seq_k)
    problems = batch.problems(None, False, window, scale, dropout_p, seed_number(seed, dropout_p))
    out, log_sums = map(joined, zip(*(problem.forward() for problem in problems), strict=True))
    out = out.transpose(1, 2)
    if cum_seq_q is not None:
        out, log_sums = out[0], log_sums[0]
    rng_state = seed.repeat(2).view(torch.uint64)
    saved = log_sums.contiguous(), rng_state, rng_state.new_zeros(())
    return laid_out_like(query, out), *saved, query.new_empty(0)


@family.kernel("_flash_attention_backward", unused=["max_q", "max_k", "unused"])
def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    scale: float | None,
    window_size_left: int | None,
    window_size_right: int | None,
) -> list[Tensor]:
    starts, key_starts = (None if t is None or not t.numel() else t for t in (cum_seq_q, cum_seq_k))
    grad_out, out, logsumexp, *inputs = _batched(
        starts, grad_out, out, logsumexp, query, key, value
    )
    batch = Sequences(inputs, starts, key_starts)
    seed = seed_number(rng_state.view(torch.int64)[0], dropout_p)
    window = window_size_left, 0 if is_causal else window_size_right
    problems = batch.problems(None, False, window, scale, dropout_p, seed)
    grads = batch.gradients(problems, grad_out, out, [logsumexp[..., rows] for rows in batch.rows])
    return [
        laid_out_like(x, grad.transpose(1, 2).reshape(x.shape))
        for x, grad in zip((query, key, value), grads, strict=True)
    ]


@family.kernel("_scaled_dot_product_flash_attention.default", traced=True)
def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    q, k, v = transposed(query, key, value)
    out, log_sums, *rest = _forward(
        q, k, v, None, None, dropout_p, is_causal, return_debug_mask, scale, None, None
    )
    return out.transpose(1, 2), log_sums, None, None, query.shape[2], key.shape[2], *rest


@family.kernel(
    "_scaled_dot_product_flash_attention_backward",
    unused=["max_q", "max_k", "philox_offset"],
    rename={"rng_state": "philox_seed"},
    traced=True,
)
def _sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    scale: float | None,
) -> list[Tensor]:
    grad_out, query, key, value, out = transposed(grad_out, query, key, value, out)
    options = cum_seq_q, cum_seq_k, dropout_p, is_causal, rng_state, scale, None, None
    return transposed(*_backward(grad_out, query, key, value, out, logsumexp, *options))


def padded_features(features: int) -> int:
    return round_up(features, 32 if features <= 128 else 64)


def key_splits(target: Target, heads: int, length: int, key_length: int, features: int) -> int:
    """As `num_splits_heuristic`: the fewest splits of the keys that nearly fill the card.

    `heads` are those of the whole batch.
    """
    tiles = heads * ceil_div(length, 64)
    key_tiles = ceil_div(key_length, 256 if features <= 64 else 128 if features <= 128 else 64)
    slots = 2 * target.card.multiprocessors
    if tiles >= 0.8 * slots or not key_tiles:
        return 1
    counts = range(1, min(128, slots, key_tiles) + 1)
    usable = [n for n in counts if n == 1 or ceil_div(key_tiles, n) != ceil_div(key_tiles, n - 1)]
    fill = {n: tiles * n / slots / max(math.ceil(tiles * n / slots), 1) for n in usable}
    return next(n for n in usable if fill[n] >= 0.85 * max(fill.values()))


@family.scratch("_scaled_dot_product_flash_attention.default")
def _sdpa_scratch(scratch: Scratch, query: Tensor, key: Tensor, dropout_p: float) -> None:
    batch, heads, length, features = query.shape
    if length == 1 and heads > key.shape[1] and not dropout_p:  # Grouped heads become positions.
        heads, length = key.shape[1], heads // key.shape[1]
    scratch.alloc_results("output", "logsumexp")
    if dropout_p:
        first_state = scratch.alloc(16)
        scratch.alloc_results("unused", "rng_state")
        scratch.free(first_state)
        return
    splits = key_splits(scratch.target, batch * heads, length, key.shape[2], features)
    if splits > 1:
        rows = 4 * splits * batch * heads * length
        partial_results = scratch.alloc_all(rows, rows * padded_features(features))
        scratch.alloc_results()
        scratch.free(*partial_results)


@family.scratch("_scaled_dot_product_flash_attention_backward.default")
def _sdpa_backward_scratch(
    scratch: Scratch, grad_out: Tensor, query: Tensor, key: Tensor, out: Tensor
) -> None:
    batch, heads, length, features = query.shape
    scratch.contiguous(*transposed(grad_out, out))
    scratch.alloc_results()
    rows, copies = 4 * batch * heads * round_up(length, 128), 1
    if scratch.target.flags.deterministic and rows:
        copies = ceil_div(scratch.target.card.multiprocessors, batch * heads)
    scratch.alloc_all(rows, copies * rows * padded_features(features))
    if heads != key.shape[1]:
        scratch.alloc_all(*[key.nbytes * heads // key.shape[1]] * 2)

"""Memory-efficient attention, as in PyTorch's `attention.cu` and `attention_backward.cu`."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops import limits
from gputwin._pytorch.ops.attention.compute import Problem, joined, seed_number
from gputwin._pytorch.ops.attention.sequences import (
    PACKED,
    Sequences,
    new_offset,
    new_seed,
    one_for_each_weight,
    transposed,
)
from gputwin._pytorch.ops.rules import HALF_TYPES, Family, Scratch, Target, ceil_div, require
from gputwin._units import round_up

family = Family()

_TOP_LEFT, _BOTTOM_RIGHT = 1, 2  # CustomMaskType

family.scratch_not_counted(PACKED, "_efficient_attention_forward", "_efficient_attention_backward")


@family.draws("_efficient_attention_forward")
def _increment(query: Tensor, key: Tensor, dropout_p: float) -> int:
    return query.shape[:3].numel() * key.shape[1] if dropout_p else 0


family.draws("_scaled_dot_product_efficient_attention")(one_for_each_weight)


@family.launch_limits("_scaled_dot_product_efficient_attention.default")
def _sdpa_limits(target: Target, query: Tensor, dropout_p: float) -> None:
    """A large batch is computed in parts, which cannot share one seed."""
    if target.profile.limits.efficient_attention:
        require(
            query.shape[0] <= limits.LARGEST_GRID_YZ or not dropout_p,
            "Efficient attention cannot produce valid seed and offset outputs when the batch size "
            f"exceeds ({limits.LARGEST_GRID_YZ}).",
        )
        limits.require_grid("efficient attention", y=query.shape[1])


def _window(mask_type: int, size: int | None) -> tuple[int | None, int | None]:
    return size - 1 if size else None, 0 if mask_type == _BOTTOM_RIGHT else None


def _padded(log_sums: Tensor, rows: int) -> Tensor:
    if not rows:
        return log_sums.new_empty(*log_sums.shape[:2], 0)
    extra = round_up(rows, 32) - log_sums.shape[-1]
    return torch.constant_pad_nd(log_sums, (0, extra)).contiguous()


@family.kernel("_efficient_attention_forward", rename={"mask_type": "custom_mask_type"})
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    mask_type: int,
    compute_log_sumexp: bool,
    scale: float | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Any,
    max_seqlen_k: Any,
    window_size: int | None,
) -> tuple[Any, ...]:
    seed, window = new_seed(query, dropout_p), _window(mask_type, window_size)
    problems = Sequences((query, key, value), cu_seqlens_q, cu_seqlens_k).problems(
        bias, mask_type == _TOP_LEFT, window, scale, dropout_p, seed_number(seed, dropout_p)
    )
    outs, sums = zip(*(problem.forward() for problem in problems), strict=True)
    if cu_seqlens_q is None:
        max_seqlen_q, max_seqlen_k = query.shape[1], key.shape[1]
    log_sums = torch.cat([_padded(own, max_seqlen_q if compute_log_sumexp else 0) for own in sums])
    out = joined(outs).transpose(1, 2).to(query.dtype).contiguous()
    return out, log_sums, seed, new_offset(query), max_seqlen_q, max_seqlen_k or 0


@family.kernel(
    "_efficient_attention_backward",
    unused=[
        *("max_seqlen_q", "max_seqlen_k", "philox_offset"),
        *("num_splits_key", "shared_storage_dqdkdv"),
    ],
    rename={"grad_out": "grad_out_", "mask_type": "custom_mask_type"},
)
def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    bias: Tensor | None,
    logsumexp: Tensor,
    dropout_p: float,
    philox_seed: Tensor,
    mask_type: int,
    bias_requires_grad: bool,
    scale: float | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    window_size: int | None,
) -> list[Tensor | None]:
    batch = Sequences((query, key, value), cu_seqlens_q, cu_seqlens_k)
    seed, window = seed_number(philox_seed, dropout_p), _window(mask_type, window_size)
    problems = batch.problems(bias, mask_type == _TOP_LEFT, window, scale, dropout_p, seed)
    require(
        logsumexp.numel() or not query.numel(),
        "attention's backward pass needs the sums that compute_log_sumexp=True keeps",
    )
    padded_sums = [logsumexp] if cu_seqlens_q is None else logsumexp.split(1)
    sums = [
        padded[..., : query[:, rows].shape[1]]
        for padded, rows in zip(padded_sums, batch.rows, strict=True)
    ]
    grads = batch.gradients(problems, grad_out, out, sums, bias_requires_grad)
    input_grads = [grad.to(query.dtype).contiguous() for grad in transposed(*grads[:3])]
    if not bias_requires_grad or bias is None:
        return [*input_grads, None]
    columns = bias.shape[-1]  # CUDA pads the rows of this gradient.
    grad_bias = bias.new_empty(*bias.shape[:-1], round_up(columns, 16))[..., :columns]
    return [*input_grads, grad_bias.copy_(grads[3].sum_to_size(bias.shape))]


@family.kernel("_scaled_dot_product_efficient_attention", traced=True)
def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Tensor, ...]:
    seed = new_seed(query, dropout_p)
    number = seed_number(seed, dropout_p)
    out, sums = Problem(query, key, value, attn_bias, is_causal, scale, dropout_p, number).forward()
    batch, heads, rows, features = out.shape
    strides = rows * heads * features, features, heads * features, 1  # Positions before heads.
    if out.dtype != query.dtype or out.stride() != strides:
        out = query.new_empty(batch, rows, heads, features).transpose(1, 2).copy_(out)
    return out, _padded(sums, rows if compute_log_sumexp else 0), seed, new_offset(query)


@family.kernel(
    "_scaled_dot_product_efficient_attention_backward",
    unused=["philox_offset"],
    rename={"grad_out": "grad_out_"},
    traced=True,
)
def _sdpa_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    dropout_p: float,
    grad_input_mask: list[bool],
    is_causal: bool,
    scale: float | None,
) -> list[Tensor | None]:
    if grad_out is None:
        return [None] * 4
    grad, query, key, value, out = transposed(grad_out, query, key, value, out)
    options = (
        attn_bias,
        logsumexp,
        dropout_p,
        philox_seed,
        int(is_causal),
        grad_input_mask[3],
        scale,
    )
    *input_grads, grad_bias = _backward(grad, query, key, value, out, *options, None, None, None)
    return [*transposed(*input_grads), grad_bias]


@family.scratch("_scaled_dot_product_efficient_attention.default")
def _sdpa_scratch(scratch: Scratch, query: Tensor, value: Tensor, dropout_p: float) -> None:
    if dropout_p or not scratch.target.profile.attention.efficient_seed_on_device:
        scratch.keep_results_on_host("philox_seed", "philox_offset")
    scratch.alloc_results("philox_seed", "philox_offset", "output", "log_sumexp")
    if query.dtype in HALF_TYPES and value.shape[-1] > 128:  # It accumulates in a float32 buffer.
        scratch.alloc(4 * math.prod(query.shape[:3]) * value.shape[-1])


@family.scratch(
    "_scaled_dot_product_efficient_attention_backward.default", rename={"grad_out": "grad_out_"}
)
def _sdpa_backward_scratch(
    scratch: Scratch, grad_out: Tensor | None, query: Tensor, key: Tensor, value: Tensor
) -> None:
    if grad_out is None:
        return
    batch, heads, length, features = query.shape
    half, widest = query.dtype in HALF_TYPES, max(features, value.shape[-1])
    capability = scratch.target.card.capability
    scratch.contiguous(grad_out.transpose(1, 2))
    scratch.alloc_results(0, 1, 2)
    if heads != key.shape[1]:
        scratch.alloc_all(*(part.nbytes * heads // key.shape[1] for part in (key, value)))
    scratch.alloc_results()
    rows = 4 * batch * heads * length
    if half and capability >= (8, 0):  # The kernel itself computes `delta`.
        delta = scratch.alloc(rows)
    else:
        products = scratch.alloc_all(*[rows * value.shape[-1]] * (3 if half else 1), rows)
        delta = scratch.alloc(rows)
        scratch.free(*products[::-1])
    # `AttentionBackwardKernel::Params::workspace_size`, by the kernel's block sizes.
    large_blocks = half and widest <= 128 and capability in ((8, 0), (9, 0), (10, 0))
    tall, wide = (64, 64) if widest <= 64 else (128, 128) if large_blocks else (128, 64)
    size = ceil_div(length, tall) * ceil_div(features, wide) * (4 * tall * wide + 16)
    if half and widest > 128:
        padded = round_up(features, tall) + round_up(value.shape[-1], tall)
        size += 4 * round_up(key.shape[2], wide) * padded
    scratch.free(delta, scratch.alloc(batch * heads * size))

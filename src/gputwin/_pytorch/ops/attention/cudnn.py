"""cuDNN's attention."""

from typing import Any

from torch import Tensor

from gputwin._pytorch.ops.attention.compute import Problem, seed_number
from gputwin._pytorch.ops.attention.sequences import (
    laid_out_like,
    new_offset,
    new_seed,
    one_for_each_weight,
)
from gputwin._pytorch.ops.rules import Family, Scratch, ceil_div

family = Family()

family.draws("_scaled_dot_product_cudnn_attention")(one_for_each_weight)


@family.kernel("_scaled_dot_product_cudnn_attention", unused=["return_debug_mask"], traced=True)
def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> tuple[Any, ...]:
    seed = new_seed(query, dropout_p)
    problem = Problem(
        query, key, value, attn_bias, is_causal, scale, dropout_p, seed_number(seed, dropout_p)
    )
    out, log_sums = problem.forward()
    saved = log_sums[..., None].contiguous() if compute_log_sumexp else None
    lengths, rng_state = (query.shape[2], key.shape[2]), (seed, new_offset(query))
    return laid_out_like(query, out), saved, None, None, *lengths, *rng_state, None


@family.kernel(
    "_scaled_dot_product_cudnn_attention_backward",
    unused=["philox_offset", "cum_seq_q", "cum_seq_k", "max_q", "max_k"],
    traced=True,
)
def _sdpa_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    philox_seed: Tensor,
    attn_bias: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> list[Tensor]:
    seed = seed_number(philox_seed, dropout_p)
    problem = Problem(query, key, value, attn_bias, is_causal, scale, dropout_p, seed)
    grads = problem.backward(grad_out, out, logsumexp.reshape(query.shape[:3]))
    return list(map(laid_out_like, (query, key, value), grads))


# These sizes are what cuDNN 9.20 and 9.24 answer for the graphs of its frontend library, 1.18.
# Asking at run time would take that library, which PyTorch has only compiled in.


def _engine_size(scratch: Scratch, size: int) -> int:
    return size + (256 if scratch.target.card.capability[0] == 9 else 128 if size else 0)


@family.scratch("_scaled_dot_product_cudnn_attention")
def _sdpa_scratch(scratch: Scratch, query: Tensor) -> None:
    scratch.alloc_results()
    scratch.alloc(_engine_size(scratch, 0))
    if query.shape[2] == 1:
        scratch.not_counted("cuDNN's attention for a single query, about 1 MiB,")


@family.scratch("_scaled_dot_product_cudnn_attention_backward")
def _sdpa_backward_scratch(scratch: Scratch, query: Tensor, key: Tensor, value: Tensor) -> None:
    """One block holds the frontend's row sums and float32 gradient, and what the engine wants."""
    batch, heads, length, features = query.shape
    frontend = 4 * batch * heads * length * (features + 1)
    # Grouped keys and values get a gradient for each head of the query, and those are summed.
    engine = sum(t.nbytes * heads // t.shape[1] for t in (key, value) if t.shape[1] != heads)
    if scratch.target.card.capability[0] not in (9, 10):
        engine += 4 * batch * heads * 8 * ceil_div(length, 8) * features
    scratch.alloc_results()
    scratch.alloc(frontend + _engine_size(scratch, engine))

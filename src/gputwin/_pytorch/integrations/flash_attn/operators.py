"""The package's custom operators, through which `torch.compile` and checkpointing see its kernels.

Ring attention, DeepSpeed and diffusers call them too, so their names and schemas are upstream's.
"""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.integrations.flash_attn import extension
from gputwin._pytorch.layouts import last_dim_contiguous
from gputwin._units import round_up

_GRADIENTS = "dq", "dk", "dv"


def maybe_contiguous(x: Tensor | None) -> Any:
    return x if x is None else last_dim_contiguous(x)


def _operator(function: Any) -> Any:
    mutated = _GRADIENTS if function.__name__.endswith("backward") else ()
    name = f"flash_attn::{function.__name__}"
    return torch.library.custom_op(name, function, mutates_args=mutated, device_types="cuda")


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = map(maybe_contiguous, (q, k, v))
    mask = causal, window_size_left, window_size_right, softcap
    out, log_sums, weights, rng_state = extension.fwd(
        q, k, v, None, alibi_slopes, dropout_p, softmax_scale, *mask, return_softmax, None
    )
    return out, log_sums, weights, rng_state


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    q, k, v = map(maybe_contiguous, (q, k, v))
    layout = cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table
    numbers = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale
    mask = causal, window_size_left, window_size_right, softcap
    out, log_sums, weights, rng_state = extension.varlen_fwd(
        q, k, v, None, *layout, alibi_slopes, *numbers, zero_tensors, *mask, return_softmax, None
    )
    return out, log_sums, weights, rng_state


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    dout, q, k, v, out = map(maybe_contiguous, (dout, q, k, v, out))
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, alibi_slopes
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    return extension.bwd(*tensors, *options, deterministic, None, rng_state)[-1]


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    dout, q, k, v, out = map(maybe_contiguous, (dout, q, k, v, out))
    tensors = dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, alibi_slopes
    numbers = max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale
    mask = causal, window_size_left, window_size_right, softcap
    return extension.varlen_bwd(
        *tensors, *numbers, zero_tensors, *mask, deterministic, None, rng_state
    )[-1]


forward, varlen_forward = _operator(_flash_attn_forward), _operator(_flash_attn_varlen_forward)
backward, varlen_backward = _operator(_flash_attn_backward), _operator(_flash_attn_varlen_backward)


def _fake_forward(q: Tensor, *rest: object, **named: object) -> tuple[Tensor, ...]:
    *batch, length, heads, _ = q.shape
    log_sums = q.new_empty((*batch, heads, length), dtype=torch.float32)
    rng_state = q.new_empty(2, dtype=torch.int64)
    return torch.empty_like(maybe_contiguous(q)), log_sums, q.new_empty(0), rng_state


def _fake_backward(dout: Tensor, *rest: object, **named: object) -> Tensor:
    batch, length, heads, _ = dout.shape
    return dout.new_empty((batch, heads, round_up(length, 128)), dtype=torch.float32)


def _fake_varlen_backward(dout: Tensor, *rest: Any, **named: object) -> Tensor:
    (total, heads, _), cu_seqlens_q = dout.shape, rest[8]
    return dout.new_empty((heads, total + 128 * (cu_seqlens_q.numel() - 1)), dtype=torch.float32)


forward.register_fake(_fake_forward)
varlen_forward.register_fake(_fake_forward)
backward.register_fake(_fake_backward)
varlen_backward.register_fake(_fake_varlen_backward)

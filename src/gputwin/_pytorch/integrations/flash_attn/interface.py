"""`flash_attn.flash_attn_interface`. Transformers inspects these signatures."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.integrations.flash_attn import caveats, extension, operators
from gputwin._pytorch.integrations.flash_attn.operators import maybe_contiguous

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_gpu",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "maybe_contiguous",
]

_IN_ROWS = None, None, (), None  # The layout of a batch that has one sequence in each row.

flash_attn_gpu = extension
_flash_attn_forward, _flash_attn_varlen_forward = operators.forward, operators.varlen_forward
_flash_attn_backward, _flash_attn_varlen_backward = operators.backward, operators.varlen_backward
_wrapped_flash_attn_forward = torch.ops.flash_attn._flash_attn_forward
_wrapped_flash_attn_varlen_forward = torch.ops.flash_attn._flash_attn_varlen_forward
_wrapped_flash_attn_backward = torch.ops.flash_attn._flash_attn_backward
_wrapped_flash_attn_varlen_backward = torch.ops.flash_attn._flash_attn_varlen_backward


def _unpacked(first: Tensor, second: Tensor | None, third: Tensor | None) -> list[Tensor]:
    """The query, the key and the value, from `qkv`, from `q` and `kv`, or from all three."""
    if second is None:
        return [first.select(-3, index) for index in range(3)]
    if third is None:
        return [first, second.select(-3, 0), second.select(-3, 1)]
    return [first, second, third]


def _empty_stack(like: Tensor, count: int) -> Tensor:
    return like.new_empty((*like.shape[:-2], count, *like.shape[-2:]))


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """All six forms. The gradient of a packed input is one tensor, which the kernel fills."""

    @staticmethod
    def forward(
        ctx: Any,
        first: Tensor,
        second: Tensor | None,
        third: Tensor | None,
        starts_q: Tensor | None,
        starts_k: Tensor | None,
        longest: tuple[int, ...],
        block_table: Tensor | None,
        dropout: float,
        scale: float | None,
        causal: bool,
        window: tuple[int, int],
        softcap: float,
        slopes: Tensor | None,
        deterministic: bool,
        with_sums: bool,
    ) -> Any:
        caveats.note_use()  # A call on the CPU fails before it reaches the extension.
        features = first.shape[-1]
        q, k, v = [extension.pad_features(tensor) for tensor in _unpacked(first, second, third)]
        scale = features**-0.5 if scale is None else scale
        options = *longest, dropout, scale, causal, window[0], window[1], softcap, slopes
        with_weights = with_sums and dropout > 0
        if starts_q is None:
            results = _wrapped_flash_attn_forward(q, k, v, *options, with_weights)
        else:
            # Dynamo cannot trace an autograd function that is given one tensor twice.
            starts_k = starts_q if starts_k is None else starts_k
            results = _wrapped_flash_attn_varlen_forward(
                q, k, v, starts_q, starts_k, *options, with_weights, block_table
            )
        out, log_sums, weights, rng_state = results
        ctx.save_for_backward(q, k, v, out, log_sums, starts_q, starts_k, rng_state)
        ctx.options, ctx.inputs = (
            (*options, deterministic),
            1 + (second is not None) + (third is not None),
        )
        return (out[..., :features], log_sums, weights) if with_sums else out[..., :features]

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, log_sums, starts_q, starts_k, rng_state = ctx.saved_tensors
        grads: tuple[Tensor, Tensor | None, Tensor | None]
        if ctx.inputs == 1:
            grads = _empty_stack(q, 3), None, None
        elif ctx.inputs == 2:
            grads = torch.empty_like(q), _empty_stack(k, 2), None
        else:
            grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tensors = extension.pad_features(dout), q, k, v, out, log_sums, *_unpacked(*grads)
        if starts_q is None:
            _wrapped_flash_attn_backward(*tensors, *ctx.options, rng_state)
        else:
            _wrapped_flash_attn_varlen_backward(
                *tensors, starts_q, starts_k, *ctx.options, rng_state
            )
        trimmed = [None if grad is None else grad[..., : dout.shape[-1]] for grad in grads]
        return *trimmed, *[None] * 12


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(q, k, v, *_IN_ROWS, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(q, kv, None, *_IN_ROWS, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(qkv, None, None, *_IN_ROWS, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    layout = cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), block_table
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(q, k, v, *layout, *options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    layout = cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), None
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(q, kv, None, *layout, *options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    layout = cu_seqlens, None, (max_seqlen, max_seqlen), None
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return _Attention.apply(qkv, None, None, *layout, *options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    for name, cache in ("k_cache", k_cache), ("v_cache", v_cache):
        if cache.stride(-1) != 1:
            raise AssertionError(f"{name} must have contiguous last dimension")
    q, k, v = map(maybe_contiguous, (q, k, v))
    if isinstance(cache_seqlens, int):  # As in 2.8.3, this is the wrong length for a paged cache.
        cache_seqlens = k_cache.new_full((len(k_cache),), cache_seqlens, dtype=torch.int32)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    tensors = q, k_cache, v_cache, k, v, cache_seqlens, rotary_cos, rotary_sin
    layout = maybe_contiguous(cache_batch_idx), cache_leftpad, maybe_contiguous(block_table)
    options: Any = scale, causal, *window_size, softcap, rotary_interleaved, num_splits
    out, log_sums = extension.fwd_kvcache(*tensors, *layout, alibi_slopes, None, *options)
    return (out, log_sums) if return_softmax_lse else out

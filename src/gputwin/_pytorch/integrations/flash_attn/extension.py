"""`flash_attn_2_cuda`. Each function allocates what its `mha_` namesake in `flash_api.cpp` does."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.integrations.flash_attn import caveats, checks, compute
from gputwin._pytorch.integrations.flash_attn.compute import Layout, Settings
from gputwin._pytorch.integrations.host_kernel import launch
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.attention.costs import describe, window_of
from gputwin._pytorch.ops.attention.flash import key_splits, padded_features
from gputwin._pytorch.ops.rules import ceil_div, require
from gputwin._pytorch.ops.sampling.caveats import note_other_numbers, note_shifted_numbers
from gputwin._timing.kernels import Kernel
from gputwin._units import round_up

__all__ = ["bwd", "fwd", "fwd_kvcache", "varlen_bwd", "varlen_fwd"]


def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
) -> list[Tensor]:
    _begin(q, k=k, v=v, out=out)
    batch, length, heads, _ = q.shape
    checks.problem(batch, q, k)
    checks.options(q, batch, dropout, softcap, slopes)
    checks.shape({"batch_size": batch, "seqlen_k": k.size(1), **_heads(k, q)}, k=k, v=v)
    settings = _settings(scale, causal, left, right, softcap, dropout, length, k.size(1), slopes)
    out = torch.empty_like(q) if out is None else out
    log_sums, weights = _floats(q, batch, heads, length), _no_weights(q, return_softmax)
    grouped = _groups_become_positions(settings, length, q, k, slopes)
    partial_results = [] if dropout else _split_keys(q, k, batch, length, k.size(1), grouped, 0)
    rng_state = _rng_state(q, batch, dropout, generator)
    _forward(settings, Layout(), (q, k, v), slopes, rng_state, out, log_sums)
    del partial_results
    return [out, log_sums, weights, rng_state]


def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    starts_q: Tensor,
    starts_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    slopes: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    return_softmax: bool,
    generator: torch.Generator | None,
    splits: int = 0,  # New after 2.8.3.
) -> list[Tensor]:
    _begin(q, k=k, v=v, out=out)
    batch, (total, heads, _) = starts_q.numel() - 1, q.shape
    checks.integers(q, {"batch_size + 1": batch + 1}, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k)
    checks.integers(q, {"batch_size": batch}, seqused_k=seqused_k, leftpad_k=leftpad_k)
    checks.problem(batch, q, k)
    checks.options(q, batch, dropout, softcap, slopes)
    places = {"total_k": len(k)}
    if block_table is not None:
        checks.pages(q, batch, k, block_table, leftpad_k)
        places = {"num_blocks": len(k), "page_block_size": k.size(1)}
    checks.shape(places | _heads(k, q), k=k, v=v)
    settings = _settings(scale, causal, left, right, softcap, dropout, max_q, max_k, slopes)
    grouped = _groups_become_positions(settings, max_q, q, k, slopes)
    # With groups as positions, the query and the result are copied into that order, and back.
    copies = [torch.empty_like(q) for _ in range(2 if grouped and k.size(-2) > 1 else 0)]
    out = torch.empty_like(q) if out is None else out
    log_sums, weights = _floats(q, heads, total), _no_weights(q, return_softmax)
    if zero_tensors:
        out.zero_()
        log_sums.fill_(-torch.inf)
    partial_results = _split_keys(q, k, batch, max_q, max_k, True, splits) if grouped else []
    rng_state = _rng_state(q, batch, dropout, generator)
    layout = Layout(starts_q, starts_k, seqused_k, leftpad_k, block_table=block_table)
    _forward(settings, layout, (q, k, v), slopes, rng_state, out, log_sums, max_q)
    del copies, partial_results
    return [out, log_sums, weights, rng_state]


def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    slopes: Tensor | None,
    dropout: float,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> list[Tensor]:
    batch, length, heads, _ = q.shape
    places = {"batch_size": batch, "seqlen_q": length}, {"batch_size": batch, "seqlen_k": k.size(1)}
    settings = _settings(scale, causal, left, right, softcap, dropout, length, k.size(1), slopes)
    given = dout, q, k, v, out, log_sums, slopes, rng_state
    grads = _gradients(settings, batch, places, given, (dq, dk, dv))
    row_sums = _floats(q, batch, heads, round_up(length, 128))
    return _backward(settings, Layout(), batch, given, grads, row_sums, deterministic)


def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sums: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    starts_q: Tensor,
    starts_k: Tensor,
    slopes: Tensor | None,
    max_q: int,
    max_k: int,
    dropout: float,
    scale: float,
    zero_tensors: bool,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    deterministic: bool,
    generator: torch.Generator | None,
    rng_state: Tensor | None,
) -> list[Tensor]:
    batch, (total, heads, _) = starts_q.numel() - 1, q.shape
    checks.integers(q, {"batch_size + 1": batch + 1}, cu_seqlens_q=starts_q, cu_seqlens_k=starts_k)
    settings = _settings(scale, causal, left, right, softcap, dropout, max_q, max_k, slopes)
    given = dout, q, k, v, out, log_sums, slopes, rng_state
    places = {"total_q": total}, {"total_k": len(k)}
    grads = _gradients(settings, batch, places, given, (dq, dk, dv))
    row_sums = _floats(q, heads, total + 128 * batch)
    for grad in grads if zero_tensors else ():
        grad.zero_()
    layout = Layout(starts_q, starts_k)
    return _backward(settings, layout, batch, given, grads, row_sums, deterministic, max_k)


@torch._disable_dynamo  # type: ignore[untyped-decorator]  # No custom operator hides this one.
def fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    seqlens_k: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    slopes: Tensor | None,
    out: Tensor | None,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    interleaved: bool,
    splits: int,
) -> list[Tensor]:
    _begin(q, kcache=kcache, vcache=vcache, k=k, v=v, out=out)
    (batch, length, heads, features), capacity = q.shape, kcache.size(1)
    places = {"batch_size_c": len(kcache), "seqlen_k": capacity}
    if block_table is not None:
        require(cache_batch_idx is None, "Paged KVcache does not support cache_batch_idx")
        checks.pages(q, batch, kcache, block_table, leftpad_k)
        places = {"num_blocks": len(kcache), "page_block_size": capacity}
        capacity *= block_table.size(1)
    checks.shape(places | _heads(kcache, q), kcache=kcache, vcache=vcache)
    checks.integers(q, {"batch_size": batch}, seqlens_k=seqlens_k, leftpad_k=leftpad_k)
    checks.integers(q, None, cache_batch_idx=cache_batch_idx)
    checks.options(q, batch, 0, softcap, slopes)
    if k is not None:
        require(v is not None, "If key is supplied, value must also be passed in")
        require(seqlens_k is not None, "If key is supplied, seqlens_k must also be passed in")
        require(
            length <= capacity,
            "If key is supplied, it must have seqlen <= the seqlen of the KV cache",
        )
        checks.shape({"batch_size": batch, "seqlen_knew": k.size(1), **_heads(kcache, q)}, k=k, v=v)
    padded = [pad_features(tensor) for tensor in (q, kcache, vcache)]
    checks.problem(batch, padded[0], kcache)
    if cos is not None:
        require(
            k is not None,
            "If rotary cos/sin are provided, new key / value to be appended to KV cache must also "
            "be provided",
        )
        checks.rotary(padded[0], cos, sin, capacity)
    settings = _settings(scale, causal, left, right, softcap, 0, length, capacity, slopes)
    result = torch.empty_like(padded[0]) if out is None or features % 8 else out
    log_sums = _floats(q, batch, heads, length)
    new = [None if tensor is None else pad_features(tensor) for tensor in (k, v)]
    grouped = features % 8 == 0 and _groups_become_positions(settings, length, q, kcache, slopes)
    partial_results = _split_keys(padded[0], kcache, batch, length, capacity, grouped, splits)
    layout = Layout(None, None, seqlens_k, leftpad_k, cache_batch_idx, block_table)

    def kernel(q: Tensor, k: Any, v: Any, cos: Any, sin: Any, slopes: Any, *rest: Any) -> None:
        *places, kcache, vcache, out, log_sums = rest
        layout = Layout(*places)
        if cos is not None:
            first = places[2][:, None].long()
            keys_at = first + torch.arange(k.size(1))
            # With no mask, all queries count as being at the first new position.
            masked = settings.left >= 0 or settings.right >= 0
            queries_at = first + torch.arange(length) * masked
            q = compute.rotated(q, cos[queries_at], sin[queries_at], interleaved)
            k = compute.rotated(k, cos[keys_at], sin[keys_at], interleaved)
        if k is not None:
            layout.append(kcache, k)
            layout.append(vcache, v)
        added = 0 if k is None else k.size(1)
        compute.forward(settings, layout, (q, kcache, vcache), slopes, None, out, log_sums, added)

    reads, results = [padded[0], *new, cos, sin, slopes, *layout], [result, log_sums]
    cost = _cost(settings, layout, padded[0], padded[1], backward=False)
    if k is None:
        launch("flash_fwd_splitkv_kernel", kernel, reads + padded[1:], results, cost=cost)
    else:
        launch("flash_fwd_splitkv_kernel", kernel, reads, results, updates=padded[1:], cost=cost)
    if features % 8:
        result = result[..., :features]
        if out is not None:
            out.copy_(result)
        if k is not None:
            kcache.copy_(padded[1][..., :features])
            vcache.copy_(padded[2][..., :features])
    del partial_results
    return [result, log_sums]


def pad_features(tensor: Tensor) -> Tensor:
    """The kernels need a multiple of 8."""
    missing = -tensor.shape[-1] % 8
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def _begin(q: Tensor, **others: Tensor | None) -> None:
    version = getattr(sys.modules.get("flash_attn"), "__version__", "")
    if version.startswith(("1.", *(f"2.{minor}." for minor in range(7)))):
        raise NotImplementedError(f"gputwin needs flash_attn 2.7 or later, and this is {version}")
    caveats.note_use()
    checks.inputs(q, **others)


def _heads(k: Tensor, q: Tensor) -> dict[str, int]:
    return {"num_heads_k": k.size(-2), "head_size": q.size(-1)}


def _settings(
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    dropout: float,
    length: int,
    key_length: int,
    slopes: Tensor | None,
) -> Settings:
    left, right = (-1 if side >= key_length else side for side in (left, right))
    if causal and (length != 1 or slopes is not None):
        right = 0
    if left >= 0 > right:  # As `set_params_fprop`.
        right = key_length
    return Settings(scale, left, right, softcap, dropout)


def _floats(q: Tensor, *shape: int) -> Tensor:
    return q.new_empty(shape, dtype=torch.float32)


def _no_weights(q: Tensor, return_softmax: bool) -> Tensor:
    if return_softmax:
        unsupported("FlashAttention's return_attn_probs with dropout")()
    return q.new_empty(0)


def _rng_state(q: Tensor, batch: int, dropout: float, generator: torch.Generator | None) -> Tensor:
    state = q.new_empty(2, dtype=torch.int64)
    if not dropout:
        return state
    note_other_numbers("FlashAttention's dropout")
    state.random_(1 << 62, generator=generator)
    if torch.cuda.is_current_stream_capturing():
        note_shifted_numbers("FlashAttention's dropout in a graph")
    else:  # `mha_fwd` moves the offset by 32 for each head. The draw above has moved it by 4.
        generator = generator or torch.cuda.default_generators[q.device.index]
        generator.set_offset(generator.get_offset() + 32 * batch * q.size(-2) - 4)
    return state


def _groups_become_positions(
    settings: Settings, length: int, q: Tensor, k: Tensor, slopes: Tensor | None
) -> bool:
    """`seqlenq_ngroups_swapped`, for decoding with grouped heads."""
    plain = max(settings.left, settings.right) < 0 and not settings.dropout and slopes is None
    return bool(length == 1 and q.size(-2) > k.size(-2) and plain)


def _split_keys(
    q: Tensor, k: Tensor, batch: int, length: int, key_length: int, grouped: bool, splits: int
) -> list[Tensor]:
    """As `set_params_splitkv`: room for the partial results, where blocks share a row's keys."""
    heads, features = q.shape[-2:]
    if grouped:
        heads, length = k.size(-2), heads // k.size(-2)
    if splits < 1:
        splits = key_splits(native.current_target(), batch * heads, length, key_length, features)
    require(splits <= 128, "num_splits > 128 not supported")
    rows = splits, batch, heads, length
    return [_floats(q, *rows), _floats(q, *rows, padded_features(features))] if splits > 1 else []


def _cost(
    settings: Settings, layout: Layout, q: Tensor, k: Tensor, backward: bool
) -> Callable[[], list[Kernel]]:
    def kernels() -> list[Kernel]:
        sequences = 0 if layout.starts_q is None else len(layout.starts_q) - 1
        window = window_of(settings.left, settings.right)
        options = {"causal": settings.right == 0, "window": window, "dropout": settings.dropout > 0}
        work = describe("flash", backward, q, k, sequences, **options)
        if layout.block_table is not None:
            work = dataclasses.replace(work, key_length=k.size(1) * layout.block_table.size(1))
        if layout.lengths_k is not None:
            work = dataclasses.replace(work, lengths_known=False)
        return [work] if q.numel() and k.numel() else []

    return kernels


def _forward(
    settings: Settings,
    layout: Layout,
    tensors: tuple[Tensor, Tensor, Tensor],
    slopes: Tensor | None,
    rng_state: Tensor,
    out: Tensor,
    log_sums: Tensor,
    max_q: int = 0,
) -> None:
    def kernel(q: Tensor, k: Tensor, v: Tensor, slopes: Any, rng_state: Any, *rest: Any) -> None:
        *places, out, log_sums = rest
        compute.check_longest("max_seqlen_q", max_q, places[0])
        compute.forward(settings, Layout(*places), (q, k, v), slopes, rng_state, out, log_sums)

    reads = [*tensors, slopes, rng_state if settings.dropout else None, *layout]
    cost = _cost(settings, layout, *tensors[:2], backward=False)
    launch("flash_fwd_kernel", kernel, reads, [out, log_sums], cost=cost)


def _gradients(
    settings: Settings,
    batch: int,
    places: tuple[dict[str, int], dict[str, int]],
    given: tuple[Any, ...],
    grads: tuple[Tensor | None, Tensor | None, Tensor | None],
) -> list[Tensor]:
    """Check a backward call, and allocate the gradients for which it brings no tensor."""
    (dout, q, k, v, out, log_sums, slopes, rng_state), (dq, dk, dv) = given, grads
    _begin(q, k=k, v=v, out=out, dout=dout, dq=dq, dk=dk, dv=dv)
    checks.device("softmax_lse", log_sums, q)
    checks.problem(batch, q, k, "backward")
    checks.options(q, batch, settings.dropout, settings.softcap, slopes)
    heads = {"num_heads": q.size(-2), "head_size": q.size(-1)}
    checks.shape(places[0] | heads, out=out, dout=dout, dq=dq)
    checks.shape(places[1] | _heads(k, q), k=k, v=v, dk=dk, dv=dv)
    if settings.dropout and rng_state is None:
        unsupported("FlashAttention's backward pass with dropout and no rng_state")()
    pairs = zip((q, k, v), grads, strict=True)
    return [torch.empty_like(tensor) if grad is None else grad for tensor, grad in pairs]


def _backward(
    settings: Settings,
    layout: Layout,
    batch: int,
    given: tuple[Any, ...],
    grads: list[Tensor],
    row_sums: Tensor,
    deterministic: bool,
    max_k: int = 0,
) -> list[Tensor]:
    dout, q, k, v, out, log_sums, slopes, rng_state = given
    heads, features = q.shape[-2:]
    copies = ceil_div(BRIDGE.card.multiprocessors, batch * heads) if deterministic else 1
    temporaries = [_floats(q, copies, row_sums.numel(), padded_features(features))]  # dq_accum
    if heads != k.size(-2):  # Each query head gets its own gradients of the key and the value.
        temporaries += [k.new_empty(*k.shape[:-2], heads, features) for _ in range(2)]

    def kernel(q: Tensor, k: Tensor, v: Tensor, slopes: Any, rng_state: Any, *rest: Any) -> None:
        dout, out, log_sums, *places, dq, dk, dv = rest
        saved = dout, out, log_sums
        compute.check_longest("max_seqlen_k", max_k, places[1])
        compute.backward(
            settings, Layout(*places), (q, k, v), slopes, rng_state, saved, (dq, dk, dv)
        )

    reads = [q, k, v, slopes, rng_state if settings.dropout else None, dout, out, log_sums, *layout]
    launch(
        "flash_bwd_kernel", kernel, reads, grads, cost=_cost(settings, layout, q, k, backward=True)
    )
    del temporaries
    return [*grads, row_sums]

"""The flash, memory-efficient and cuDNN attention operators, with the results' CUDA layouts.

The operators whose names begin `_scaled_dot_product` take (batch, head, position, feature). The
others take positions before heads, and with cumulative lengths, all sequences end to end.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE, caveat, unsupported
from gputwin._pytorch.kernels.attention_math import Problem, band, seed_number
from gputwin._pytorch.rules import HALF_TYPES, check, kernel, require
from gputwin._units import round_up

_BOTTOM_RIGHT = 2  # The memory-efficient kernel's mask types: none, top left, bottom right.


def _new_seed(like: Tensor, dropout: float) -> Tensor:
    seed = like.new_zeros((), dtype=torch.int64)
    return seed.random_(generator=BRIDGE.native.host_generator()) if dropout else seed


def _like(model: Tensor, values: Tensor) -> Tensor:
    """Values with the dtype of a tensor, and its order of dimensions in memory."""
    if values.dtype == model.dtype and values.stride() == model.stride():
        return values
    order = sorted(range(model.dim()), key=lambda dim: -model.stride(dim))
    result = torch.empty_permuted(values.shape, order, dtype=model.dtype, device=model.device)
    return result.copy_(values)


def _spans(starts: Tensor | None) -> list[Any]:
    if starts is None:
        return [slice(None)]
    return list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))


class _Sequences:
    """Tensors of (batch, position, head, feature), as one problem or as one for each sequence."""

    def __init__(
        self, tensors: Sequence[Tensor], starts: Tensor | None, key_starts: Tensor | None
    ) -> None:
        self.tensors = tensors
        self.spans = list(zip(_spans(starts), _spans(key_starts), strict=True))

    def problems(
        self,
        bias: Tensor | None,
        top_left: bool,
        window: tuple[int | None, int | None],
        scale: float | None,
        dropout: float,
        seed: int,
    ) -> Iterator[Problem]:
        for index, (rows, columns) in enumerate(self.spans):
            parts = zip(self.tensors, (rows, columns, columns), strict=True)
            query, key, value = (tensor[:, span].transpose(1, 2) for tensor, span in parts)
            square = query.shape[2] == key.shape[2] and window in ((None, 0), (-1, 0))
            limits = None if square else band(query, key, *window)
            total = bias if limits is None else limits if bias is None else bias + limits
            yield Problem(
                query, key, value, total, top_left or square, scale, dropout, seed + index
            )


def _join(parts: Any, dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _gradients(
    problems: Iterator[Problem],
    spans: list[Any],
    grad: Tensor,
    out: Tensor,
    sums: list[Tensor],
    of_bias: bool = False,
) -> list[Tensor]:
    parts = [
        problem.backward(
            grad[:, rows].transpose(1, 2), out[:, rows].transpose(1, 2), log_sums, of_bias
        )
        for problem, (rows, _), log_sums in zip(problems, spans, sums, strict=True)
    ]
    return [_join(group, 2) for group in zip(*parts, strict=True)]


# Flash attention


@check("_flash_attention_forward", "_scaled_dot_product_flash_attention")
def _require_flash(query: Tensor, *rest: object) -> None:
    require(BRIDGE.card.capability >= (8, 0), "FlashAttention only supports Ampere GPUs or newer.")
    require(query.dtype in HALF_TYPES, "FlashAttention only support fp16 and bf16 data type")


def _batched(starts: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    return [tensor if starts is None else tensor[None] for tensor in tensors]


@kernel("_flash_attention_forward.default")
def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    key_starts: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, ...]:
    _, _, dropout, causal, debug, scale, left, right, *extras = rest
    if debug or any(isinstance(extra, Tensor) for extra in extras):
        unsupported("flash attention's debug mask, ALiBi slopes and paged keys")()
    seed = _new_seed(query, dropout)
    batch = _Sequences(_batched(starts, query, key, value), starts, key_starts)
    problems = batch.problems(
        None, False, (left, 0 if causal else right), scale, dropout, seed_number(seed)
    )
    out, log_sums = (
        _join(group, 2) for group in zip(*(p.forward() for p in problems), strict=True)
    )
    out = out.transpose(1, 2)
    if starts is not None:
        out, log_sums = out[0], log_sums[0]
    state = seed.repeat(2).view(torch.uint64)
    return _like(query, out), log_sums.contiguous(), state, state.new_zeros(()), query.new_empty(0)


@kernel("_flash_attention_backward")
def _flash_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    *rest: Any,
) -> list[Tensor]:
    starts, key_starts, _, _, dropout, causal, state, _, scale, left, right = rest
    starts, key_starts = (None if t is None or not t.numel() else t for t in (starts, key_starts))
    grad, out, log_sums, *inputs = _batched(starts, grad, out, log_sums, query, key, value)
    batch, seed = _Sequences(inputs, starts, key_starts), seed_number(state.view(torch.int64)[0])
    problems = batch.problems(None, False, (left, 0 if causal else right), scale, dropout, seed)
    grads = _gradients(
        problems, batch.spans, grad, out, [log_sums[..., rows] for rows, _ in batch.spans]
    )
    return [
        _like(x, g.transpose(1, 2).reshape(x.shape))
        for x, g in zip((query, key, value), grads, strict=True)
    ]


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


@kernel("_scaled_dot_product_flash_attention.default")
def _flash_by_head(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> tuple[Any, ...]:
    out, log_sums, *rest = _flash(
        *_swapped(query, key, value), None, None, 0, 0, *options, None, None
    )
    return out.transpose(1, 2), log_sums, None, None, query.shape[2], key.shape[2], *rest


@kernel("_scaled_dot_product_flash_attention_backward")
def _flash_by_head_backward(*arguments: Any) -> list[Tensor]:
    return _swapped(*_flash_backward(*_swapped(*arguments[:5]), *arguments[5:], None, None))


# Memory-efficient attention


def _window(mask_type: int, size: int | None) -> tuple[int | None, int | None]:
    return size - 1 if size else None, 0 if mask_type == _BOTTOM_RIGHT else None


@kernel("_efficient_attention_forward")
def _efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    starts, key_starts, longest, longest_key, dropout, mask_type, keep_sums, scale, used, window = (
        rest
    )
    if used is not None:
        unsupported("memory-efficient attention with `seqlen_k`")()
    seed, batch = _new_seed(query, dropout), _Sequences((query, key, value), starts, key_starts)
    problems = batch.problems(
        bias, mask_type == 1, _window(mask_type, window), scale, dropout, seed_number(seed)
    )
    outs, sums = zip(*(problem.forward() for problem in problems), strict=True)
    if starts is None:
        longest, longest_key = query.shape[1], key.shape[1]
    width = round_up(longest, 32) if keep_sums else 0
    log_sums = torch.cat([torch.nn.functional.pad(s, (0, width - s.shape[-1])) for s in sums])
    out = _join(outs, 2).transpose(1, 2).to(query.dtype).contiguous()
    return out, log_sums, seed, torch.zeros_like(seed), longest, longest_key or 0


@kernel("_efficient_attention_backward")
def _efficient_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    out: Tensor,
    *rest: Any,
) -> list[Tensor | None]:
    (
        starts,
        key_starts,
        _,
        _,
        log_sums,
        dropout,
        seed,
        _,
        mask_type,
        of_bias,
        scale,
        _,
        window,
        _,
    ) = rest
    batch = _Sequences((query, key, value), starts, key_starts)
    problems = batch.problems(
        bias, mask_type == 1, _window(mask_type, window), scale, dropout, seed_number(seed)
    )
    require(
        log_sums.numel() or not query.numel(),
        "attention's backward pass needs the sums that compute_log_sumexp=True keeps",
    )
    rows = [log_sums] if starts is None else log_sums.split(1)
    sums = [
        row[..., : query[:, span].shape[1]]
        for row, (span, _) in zip(rows, batch.spans, strict=True)
    ]
    grads = _gradients(problems, batch.spans, grad, out, sums, of_bias)
    of_inputs = [g.transpose(1, 2).to(query.dtype).contiguous() for g in grads[:3]]
    if not of_bias or bias is None:
        return [*of_inputs, None]
    columns = bias.shape[-1]  # CUDA pads the rows of this gradient.
    padded = bias.new_empty(*bias.shape[:-1], round_up(columns, 16))[..., :columns]
    return [*of_inputs, padded.copy_(grads[3].sum_to_size(bias.shape))]


@kernel("_scaled_dot_product_efficient_attention")
def _efficient_by_head(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    keep_sums, dropout, causal, scale = rest
    options = dropout, int(causal), keep_sums, scale, None, None
    out, *saved, _, _ = _efficient(*_swapped(query, key, value), bias, *[None] * 4, *options)
    return out.transpose(1, 2), *saved


@kernel("_scaled_dot_product_efficient_attention_backward")
def _efficient_by_head_backward(*arguments: Any) -> list[Tensor | None]:
    bias, out, log_sums, seed, offset, dropout, wanted, causal, scale = arguments[4:]
    if arguments[0] is None:
        return [None] * 4
    options = log_sums, dropout, seed, offset, int(causal), wanted[3], scale, None, None, False
    tensors = *_swapped(*arguments[:4]), bias, *_swapped(out)
    *of_inputs, of_bias = _efficient_backward(*tensors, *[None] * 4, *options)
    return [*_swapped(*of_inputs), of_bias]


# cuDNN's attention


@check("_scaled_dot_product_cudnn_attention")
def _start_cudnn(*arguments: object) -> None:
    caveat("cuDNN workspaces are not counted", "attention call")


@kernel("_scaled_dot_product_cudnn_attention")
def _cudnn(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Any, ...]:
    keep_sums, dropout, causal, _, scale = rest
    seed = _new_seed(query, dropout)
    out, log_sums = Problem(
        query, key, value, bias, causal, scale, dropout, seed_number(seed)
    ).forward()
    saved = log_sums[..., None].contiguous() if keep_sums else None
    lengths = query.shape[2], key.shape[2]
    return _like(query, out), saved, None, None, *lengths, seed, torch.zeros_like(seed), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def _cudnn_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    *rest: Any,
) -> list[Tensor]:
    seed, _, bias, _, _, _, _, dropout, causal, scale = rest
    problem = Problem(query, key, value, bias, causal, scale, dropout, seed_number(seed))
    grads = problem.backward(grad, out, log_sums.reshape(query.shape[:3]))
    return list(map(_like, (query, key, value), grads))

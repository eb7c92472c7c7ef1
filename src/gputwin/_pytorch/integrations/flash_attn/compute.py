"""FlashAttention's kernels on CPU tensors, one sequence of (position, head, feature) at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.errors import caveat
from gputwin._pytorch.ops.attention.compute import Problem, window_bias
from gputwin._pytorch.options import OPTIONS


class Settings(NamedTuple):
    scale: float
    left: int  # How many keys a query sees before its own. Negative for all.
    right: int
    softcap: float
    dropout: float

    def problem(self, q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, seed: int) -> Problem:
        """The last query is aligned with the last key."""
        rows, columns = len(q), len(k)
        q, k, v = map(_heads_first, (q, k, v))
        causal = self.left < 0 and self.right == 0
        square = causal and rows == columns and slopes is None
        bias = None if square else window_bias(q, k, self.left, self.right)
        if slopes is not None:
            # As `Alibi::apply_alibi`, whose shortcut for a causal mask shows in the sums.
            keys, queries = torch.arange(columns), torch.arange(columns - rows, columns)
            nearness = keys.expand(rows, -1) if causal else -(queries[:, None] - keys).abs()
            bias = slopes[:, None, None] * nearness + (0 if bias is None else bias)
        return Problem(q, k, v, bias, square, self.scale, self.dropout, seed, self.softcap)


class Layout(NamedTuple):
    """Where each sequence of the batch lies. With none of these, each is a row of its tensor."""

    starts_q: Tensor | None = None
    starts_k: Tensor | None = None
    lengths_k: Tensor | None = None
    leftpad_k: Tensor | None = None
    rows_k: Tensor | None = None
    block_table: Tensor | None = None

    def queries(self, tensor: Tensor) -> list[Tensor]:
        """Views of a tensor that has an entry for each query."""
        if self.starts_q is None:
            return list(tensor)
        return [_part(tensor, *span) for span in itertools.pairwise(self.starts_q.tolist())]

    def keys(self, tensor: Tensor, added: int = 0) -> Iterator[Tensor]:
        """As `BlockInfo` finds them. They are views, unless the cache is paged."""
        for index, (start, length) in enumerate(self._key_spans(tensor)):
            skipped = 0 if self.leftpad_k is None else int(self.leftpad_k[index])
            if self.block_table is not None:
                pages = self.block_table[index, : math.ceil((length + added) / tensor.shape[1])]
                yield _part(tensor[pages].flatten(0, 1), 0, length + added)
            elif self.starts_k is not None:
                yield _part(tensor, start + skipped, start + length)
            else:
                yield _part(tensor[start], skipped, length + added)

    def append(self, cache: Tensor, new: Tensor) -> None:
        for index, (row, length) in enumerate(self._key_spans(cache)):
            if self.block_table is None:
                target = _part(cache[row], length, length + new.shape[1])
                target.copy_(new[index, : len(target)])
            else:
                places, size = torch.arange(length, length + new.shape[1]), cache.shape[1]
                cache[self.block_table[index, places // size], places % size] = new[index]

    def _key_spans(self, tensor: Tensor) -> Iterator[tuple[int, int]]:
        """Each sequence's row, or first position if they are packed, and its length."""
        if self.starts_k is not None:
            starts, lengths = self.starts_k[:-1].tolist(), self.starts_k.diff().tolist()
        elif self.block_table is not None:
            starts = range(len(self.block_table))
            lengths = itertools.repeat(self.block_table.shape[1] * tensor.shape[1])
        else:
            starts = range(len(tensor)) if self.rows_k is None else self.rows_k.tolist()
            lengths = itertools.repeat(tensor.shape[1])
        given = lengths if self.lengths_k is None else self.lengths_k.tolist()
        return zip(starts, given, strict=False)


def _part(tensor: Tensor, start: int, end: int) -> Tensor:
    # In a dry run the bounds may be stand-ins for skipped values.
    if not (0 <= start <= end <= len(tensor) or OPTIONS.dry):
        raise RuntimeError(
            f"FlashAttention was given a sequence from position {start} to {end} of {len(tensor)}. "
            "On a GPU it would use memory outside the tensor: check cu_seqlens or cache_seqlens"
        )
    return tensor[start:end]


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1)[None]


def _problems(
    settings: Settings,
    layout: Layout,
    tensors: tuple[Tensor, Tensor, Tensor],
    slopes: Tensor | None,
    rng_state: Tensor | None,
    added: int = 0,
) -> Iterator[Problem]:
    q, k, v = tensors
    seed = int(rng_state[0]) if rng_state is not None and settings.dropout else 0
    parts = zip(layout.queries(q), layout.keys(k, added), layout.keys(v, added), strict=False)
    for index, sequence in enumerate(parts):
        own = slopes[index] if slopes is not None and slopes.dim() == 2 else slopes
        yield settings.problem(*sequence, own, seed + index)


def forward(
    settings: Settings,
    layout: Layout,
    tensors: tuple[Tensor, Tensor, Tensor],
    slopes: Tensor | None,
    rng_state: Tensor | None,
    out: Tensor,
    log_sums: Tensor,
    added: int = 0,
) -> None:
    problems = _problems(settings, layout, tensors, slopes, rng_state, added)
    for problem, rows, sums in zip(
        problems, layout.queries(out), layout.queries(log_sums.mT), strict=True
    ):
        # The first queries see no key if there are too few. Their sums are marked as infinite.
        blind, keys = len(rows), problem.key.shape[2]
        if blind and keys:
            result, result_sums = problem.forward()
            _heads_first(rows).copy_(result)
            _heads_first(sums).copy_(result_sums)
            blind = max(blind - keys - settings.right, 0) if settings.right >= 0 else 0
        rows[:blind], sums[:blind] = 0, math.inf


def backward(
    settings: Settings,
    layout: Layout,
    tensors: tuple[Tensor, Tensor, Tensor],
    slopes: Tensor | None,
    rng_state: Tensor | None,
    saved: tuple[Tensor, Tensor, Tensor],
    grads: tuple[Tensor, Tensor, Tensor],
) -> None:
    (dout, out, log_sums), (dq, dk, dv) = saved, grads
    log_sums = log_sums.mT.nan_to_num(math.nan, posinf=0)
    for problem, given, targets in zip(
        _problems(settings, layout, tensors, slopes, rng_state),
        zip(*map(layout.queries, (dout, out, log_sums)), strict=True),
        zip(layout.queries(dq), layout.keys(dk), layout.keys(dv), strict=True),
        strict=True,
    ):
        if problem.query.numel() and problem.key.numel():
            grad, result, sums = map(_heads_first, given)
            for target, values in zip(targets, problem.backward(grad, result, sums), strict=True):
                _heads_first(target).copy_(values)
        else:
            for target in targets:
                target.zero_()


def check_longest(name: str, given: int, starts: Tensor | None) -> None:
    """The kernel's grid covers only so many positions."""
    if starts is not None and not OPTIONS.dry and (longest := int(starts.diff().max())) > given:
        caveat(
            f"FlashAttention was given {name}={given} with a sequence of {longest}. gputwin "
            "computed all of it, where a GPU may leave the rest of the result unwritten"
        )


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotary embedding of (..., position, head, feature) by tables of (..., position, pair)."""
    half, result = cos.shape[-1], x.to(torch.float32, copy=True)
    turned = result[..., : 2 * half]
    real, imaginary = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    cos, sin = cos.float().unsqueeze(-2), sin.float().unsqueeze(-2)
    real[...], imaginary[...] = real * cos - imaginary * sin, real * sin + imaginary * cos
    return result.to(x.dtype)

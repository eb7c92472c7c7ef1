"""What the fused attention operators share.

Those whose names begin with `_scaled_dot_product` take (batch, head, position, feature). The others
take positions before heads and, given cumulative lengths, all sequences end to end.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.attention.compute import Problem, joined, window_bias

PACKED = "attention over packed sequences"
_ALL = slice(None)


def new_offset(query: Tensor) -> Tensor:
    return torch.scalar_tensor(0, dtype=torch.int64, device=query.device)


def new_seed(query: Tensor, dropout: float) -> Tensor:
    seed = new_offset(query)
    return seed.random_(generator=native.host_generator()) if dropout else seed


def one_for_each_weight(query: Tensor, key: Tensor, dropout_p: float) -> int:
    """How far dropout moves the generator's offset, in the memory-efficient kernel and cuDNN's."""
    return query.shape[:3].numel() * key.shape[2] if dropout_p else 0


def laid_out_like(other: Tensor, values: Tensor) -> Tensor:
    """The values, with another tensor's dtype and order of dimensions in memory."""
    if values.dtype == other.dtype and values.stride() == other.stride():
        return values
    order = sorted(range(other.dim()), key=lambda dim: -other.stride(dim))
    result = torch.empty_permuted(values.shape, order, dtype=other.dtype, device=other.device)
    return result.copy_(values)


def transposed(*tensors: Tensor) -> list[Tensor]:
    """With heads and positions swapped."""
    return [tensor.transpose(1, 2) for tensor in tensors]


def _spans(starts: Tensor | None) -> list[Any]:
    if starts is None:
        return [_ALL]
    # Unlike `tolist`, `int` is an operator, which tells a traced kernel that values are read.
    return list(itertools.starmap(slice, itertools.pairwise(map(int, starts))))


class Sequences:
    """Tensors of (batch, position, head, feature), as one problem or as one for each sequence."""

    def __init__(
        self, tensors: Sequence[Tensor], starts: Tensor | None, key_starts: Tensor | None
    ) -> None:
        self._tensors = tensors
        self.rows, self._columns = _spans(starts), _spans(key_starts)

    def problems(
        self,
        bias: Tensor | None,
        top_left: bool,
        window: tuple[int | None, int | None],
        scale: float | None,
        dropout: float,
        seed: int,
    ) -> Iterator[Problem]:
        for index, (rows, columns) in enumerate(zip(self.rows, self._columns, strict=True)):
            parts = zip(self._tensors, (rows, columns, columns), strict=True)
            query, key, value = (
                (tensor if span is _ALL else tensor[:, span]).transpose(1, 2)
                for tensor, span in parts
            )
            square = query.shape[2] == key.shape[2] and window in ((None, 0), (-1, 0))
            limits = None if square else window_bias(query, key, *window)
            total = bias if limits is None else limits if bias is None else bias + limits
            yield Problem(
                query, key, value, total, top_left or square, scale, dropout, seed + index
            )

    def gradients(
        self,
        problems: Iterator[Problem],
        grad: Tensor,
        out: Tensor,
        log_sums: list[Tensor],
        with_bias_grad: bool = False,
    ) -> list[Tensor]:
        grad, out = transposed(grad, out)
        parts = [
            problem.backward(grad[:, :, rows], out[:, :, rows], sums, with_bias_grad)
            for problem, rows, sums in zip(problems, self.rows, log_sums, strict=True)
        ]
        return list(map(joined, zip(*parts, strict=True)))

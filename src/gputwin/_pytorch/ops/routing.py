"""What a dry run chooses in place of a router whose scores it did not compute.

With the usual stand-in of 0, a mixture of experts would send every token to its first expert, and
the others would get no gradients and no optimizer state. These rules spread the tokens evenly.
They keep no state, since activation checkpointing must get the same shapes again.
"""

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.rules import Family, Outs

family = Family()

_MOST_EXPERTS = 2048  # A longer row is a vocabulary, where index 0 seldom ends the text.
_MASKED = 1e4  # A score at least this far on the losing side rules its expert out.
_LARGEST_FLOAT_TABLE = 1 << 22

# Choosing experts


@family.stand_in("topk.values")
def _topk(self: Tensor, dim: int, largest: bool, indices: Tensor) -> int:
    return _spread(self, dim, largest, indices)


@family.stand_in("sort.values_stable")
def _sort(self: Tensor, dim: int, descending: bool, indices: Tensor) -> int:
    return _spread(self, dim, descending, indices)


@family.stand_in("argmax.out", "max.dim_max")
def _argmax(self: Tensor, dim: int | None, outs: Outs) -> int:
    return 0 if dim is None else _spread(self, dim, True, outs[-1])


@family.stand_in("argmin.out", "min.dim_min")
def _argmin(self: Tensor, dim: int | None, outs: Outs) -> int:
    return 0 if dim is None else _spread(self, dim, False, outs[-1])


@family.stand_in("multinomial.default", "multinomial.out")
def _multinomial(self: Tensor, outs: Outs) -> int:
    """A draw that was computed from stand-ins is spread already."""
    return _spread(self, -1, True, outs[0]) if native.is_skipped(outs[0]) else 0


def _spread(scores: Tensor, dim: int, largest: bool, indices: Tensor) -> int:
    """Integers are left alone: sorting those groups the tokens by their experts."""
    if not (scores.is_floating_point() and scores.dim() in (2, 3)):
        return 0
    experts: int = scores.shape[-1]
    if dim % scores.dim() != scores.dim() - 1 or not 1 < experts <= _MOST_EXPERTS:
        return 0
    tokens = scores.numel() // experts
    each = indices.numel() // tokens
    # One choice each for a few rows is more likely the next token of a text.
    if native.is_large(indices) or (each == 1 and tokens < experts):
        return 0
    ranks = None if native.is_skipped(indices) else _ranks(native.alias_as_cpu(scores), largest)
    if ranks is None:
        # Of a whole ordering, the program takes a number of leading columns that is not known.
        first = torch.arange(tokens, device="cpu") * (each if each < experts else 1)
        chosen = (first[:, None] + torch.arange(each, device="cpu")) % experts
    else:
        chosen = _best_with_random_ties(ranks.reshape(tokens, experts), each)
    _choose(indices, chosen.view(indices.shape))
    return experts


def _ranks(scores: Tensor, largest: bool) -> Tensor | None:
    """The preference that is left in scores computed from skipped values, or None.

    That is a mask, or all of them if they are whole numbers, as in a one-hot table.
    """
    ranks = (scores.double() if largest else -scores.double()).nan_to_num()
    if not torch.equal(ranks, ranks.round()):
        ranks = ranks.where(ranks <= -_MASKED, 0)
    return None if (ranks == ranks[..., :1]).all() else ranks


def _best_with_random_ties(ranks: Tensor, count: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    shuffled = torch.rand(ranks.shape, generator=generator, device="cpu").argsort()
    order = ranks.gather(1, shuffled).argsort(descending=True, stable=True)
    return shuffled.gather(1, order[:, :count])


def _choose(result: Tensor, values: Tensor) -> None:
    native.alias_as_cpu(result).copy_(values)
    native.mark_chosen(result)


# Counting each expert's tokens, where that takes tensors too large to be computed


@family.stand_in("scatter.value_out", "scatter_.value")
def _scatter_value(dim: int, index: Tensor, value: float, outs: Outs) -> int:
    """`one_hot` is such a scatter."""
    return _table(dim, index, value, outs[0])


@family.stand_in("scatter.src_out", "scatter_.src")
def _scatter_source(dim: int, index: Tensor, outs: Outs) -> int:
    return _table(dim, index, 1, outs[0])


def _table(dim: int, index: Tensor, value: float, out: Tensor) -> int:
    """Fills a table of tokens by experts, which the next operator may then compute with."""
    limit = _LARGEST_FLOAT_TABLE if out.is_floating_point() else native.largest_chosen()
    is_table = out.dim() > 1 and out.shape[dim] <= _MOST_EXPERTS + 1 and out.numel() <= limit
    has_choices = not (native.is_real(index) or native.is_skipped(index) or native.is_large(index))
    if is_table and has_choices and native.is_skipped(out):
        table = native.alias_as_cpu(out).fill_(value == 0)
        # An index that was computed from stand-ins may be out of range.
        table.scatter_(dim, native.alias_as_cpu(index).clamp(0, out.shape[dim] - 1), value)
        native.mark_chosen(out)
    return 0


@family.stand_in("histc.default", "histc.out")
def _histc(self: Tensor, bins: int, outs: Outs) -> int:
    """The counts must add up, since the tokens are split by them."""
    if native.is_skipped(outs[0]) and bins <= _MOST_EXPERTS:
        each, rest = divmod(self.numel(), bins)
        _choose(outs[0], each + (torch.arange(bins, device="cpu") < rest))
    return 0

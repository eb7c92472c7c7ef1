"""Embeddings and embedding bags."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops import cub, limits
from gputwin._pytorch.ops.rules import (
    Family,
    Indexing,
    Operator,
    Outs,
    Scratch,
    When,
    accumulator_size,
    ceil_div,
    not_implemented,
    passes,
)
from gputwin._pytorch.ops.sorting import radix_sort_cost
from gputwin._timing.kernels import Kernel, MemoryBound
from gputwin._units import round_up

family = Family()

_FEW_INDICES = 3072  # Up to so many are added without sorting.
_ROWS_PER_THREAD = 10
_MAX = 2  # EmbeddingBagMode


@family.scratch("embedding_dense_backward.default")
def _embedding_backward(
    scratch: Scratch,
    grad_output: Tensor,
    indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
) -> None:
    """As `embedding_dense_backward_cuda`."""
    scratch.contiguous(indices, grad_output)
    if (indices.numel() > _FEW_INDICES or scale_grad_by_freq) and grad_output.numel():
        _add_sorted_rows(scratch, grad_output, indices, num_weights, scale_grad_by_freq)


@family.scratch("_embedding_bag_backward.default")
def _bag_backward(
    scratch: Scratch,
    grad: Tensor,
    indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    mode: int,
    sparse: bool,
) -> None:
    """As `_embedding_bag_dense_backward_cuda`."""
    if sparse:
        scratch.not_counted("sparse embedding bags")
        return
    scratch.contiguous(grad)
    if mode != _MAX and indices.numel():
        _add_sorted_rows(scratch, grad, indices, num_weights, scale_grad_by_freq, bags=True)


@family.check("_embedding_bag_backward", when=When.HALF)
def _check_bag_dtype(grad: Tensor, mode: int) -> None:
    if mode == _MAX and grad.dtype == torch.bfloat16:
        raise NotImplementedError(not_implemented("embedding_bag_backward_cuda_max", "BFloat16"))


def _add_sorted_rows(
    scratch: Scratch,
    grad_output: Tensor,
    indices: Tensor,
    num_weights: int,
    scale_grad_by_freq: bool,
    bags: bool = False,
) -> None:
    """Sorting the indices, and then `embedding_backward_cuda_kernel`."""
    count, size, target = indices.numel(), indices.itemsize, scratch.target
    scratch.alloc_all(count * size, count * size)
    all_bits = bags and target.profile.kernels.embedding_bag_sorts_all_bits
    bits = 8 * size if all_bits else (num_weights - 1).bit_length()
    scratch.transient(count * size, cub.radix_sort(target, count, size, size, bits))
    if scale_grad_by_freq:
        scratch.alloc(count * size)
    scratch.alloc_results()
    segments = min(count, num_weights)
    parts = segments + count // _ROWS_PER_THREAD
    scratch.alloc_all(count * size, 8)
    scratch.transient(count * size, cub.scan(count, 4))
    scratch.alloc_all(segments * size, segments * size)
    scratch.transient(cub.scan(segments, size))
    scratch.alloc_all(8, parts * size)
    features, wide = grad_output.shape[-1], accumulator_size(grad_output.dtype)
    width = round_up(features, 32)
    blocks = ceil_div(segments * width, min(width, 1024))
    few_blocks = 4 * blocks < parts and blocks < 4 * target.card.multiprocessors
    if few_blocks and not (bags or target.flags.deterministic):  # It then adds atomically.
        converts = wide != grad_output.itemsize
        scratch.alloc_all(parts * size, num_weights * features * wide * converts)
    else:
        scratch.alloc(parts * features * wide)


family.indexes(Indexing.SLICES, "embedding_renorm_", index="indices")
family.indexes(
    Indexing.SLICES,
    *("_embedding_bag", "_embedding_bag_forward_only"),
    "_embedding_bag_per_sample_weights_backward",
    argument="weight",
    index="indices",
)
family.device_assert(r"embedding_bag: Expected idx")
family.device_assert(r"of input takes value -?\d+ which is not in the valid range")
family.nondeterministic(
    "embedding_bag_backward_cuda_max", "_embedding_bag_backward", where=lambda mode: mode == _MAX
)


@family.kernel("_embedding_bag.default", "_embedding_bag_forward_only.default")
def _embedding_bag(
    operator: Operator, indices: Tensor, offsets: Tensor, mode: int, padding_idx: int, **others: Any
) -> tuple[Tensor, ...]:
    """CUDA always returns each index's bag and each bag's size, but maxima only in that mode."""
    out, _, _, maxima = operator(
        indices=indices, offsets=offsets, mode=mode, padding_idx=padding_idx, **others
    )
    positions = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
    bags = torch.searchsorted(offsets.contiguous(), positions, right=True).sub_(1)
    counted = (indices != padding_idx).to(offsets.dtype)
    sizes = torch.zeros_like(offsets).index_add_(0, bags.clamp_min(0), counted)
    return out, bags.to(indices.dtype), sizes, maxima if mode == _MAX else indices.new_empty(0)


@family.launch_limits("embedding_dense_backward.default", "_embedding_bag_backward.default")
def _backward_limits(indices: Tensor) -> None:
    limits.require_sortable(indices.numel())


# Time


@family.cost("_embedding_bag.default", "_embedding_bag_forward_only.default")
def _bag_cost(weight: Tensor, indices: Tensor, outs: Outs) -> list[Kernel]:
    count = indices.numel() * weight.shape[1]
    return [MemoryBound(count * weight.itemsize, passes.size_of(outs), "index", count)]


@family.cost("embedding_dense_backward.default", "_embedding_bag_backward.default")
def _backward_cost(indices: Tensor, outs: Outs) -> list[Kernel]:
    """The whole gradient is zeroed, and then the rows that were looked up are added to it."""
    count = indices.numel() * outs[0].shape[-1]
    size = count * outs[0].itemsize
    sorting = radix_sort_cost(indices.numel(), 4) if indices.numel() > _FEW_INDICES else []
    zeroing = passes.one_pass("vectorized", (), outs)
    return [*zeroing, *sorting, MemoryBound(size, size, "index", count)]

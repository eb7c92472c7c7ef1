"""Reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.limits import INT_MAX, last_power_of_two
from gputwin._pytorch.ops.rules import (
    HALF_TYPES,
    Family,
    Outs,
    Scratch,
    accumulator_size,
    ceil_div,
    meta_tensor,
    passes,
)
from gputwin._timing.kernels import Kernel, RowWise

family = Family()

Dims = Sequence[int] | int | None
Axes = list[tuple[int, int]]  # Sizes and strides, in elements.
_WARP, _LEAST_VALUES, _MOST_VALUES = 32, 16, 256
_MANY_ROWS = 256  # Fewer are each split among several blocks.
_VALUE_AND_INDEX = 16  # The bytes of a partial result of argmax.


def _coalesced(axes: Axes) -> Axes:
    merged: Axes = []
    for size, stride in axes:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


def _within_32_bits(axes: Axes, itemsize: int) -> Axes:
    """As `TensorIterator::with_32bit_indexing`, which halves the longest extent until it fits."""
    axes = list(axes)
    while (
        max(sum((n - 1) * s for n, s in axes) * itemsize, math.prod(n for n, _ in axes)) >= INT_MAX
    ):
        longest = max(range(len(axes)), key=lambda i: ((axes[i][0] - 1) * axes[i][1], axes[i][0]))
        axes[longest] = ceil_div(axes[longest][0], 2), axes[longest][1]
    return axes


def _power_of_two_below(count: int, limit: int) -> int:
    return min(last_power_of_two(count), limit)


def reduce_scratch(scratch: Scratch, x: Tensor, dims: Dims, partial: int, vector: int = 4) -> None:
    """The temporaries of `gpu_reduce_kernel`, with the launch that `setReduceConfig` chooses.

    When several blocks share an output, their partial results go to a buffer. `partial` is the size
    of one in bytes, and `vector` is how many inputs a thread loads at once.
    """
    chosen = [dims] if isinstance(dims, int) else dims or range(x.dim())
    reduced = {dim % max(x.dim(), 1) for dim in chosen}
    axes = _within_32_bits(list(zip(x.shape, x.stride(), strict=True)), x.itemsize)
    if x.dtype in HALF_TYPES and partial > x.itemsize and math.prod(n for n, _ in axes) < x.numel():
        scratch.alloc(partial * x.numel() // math.prod(x.shape[dim] for dim in reduced))
    inner = _coalesced(sorted((axes[dim] for dim in reduced if x.dim()), key=lambda axis: axis[1]))
    outer = _coalesced([axes[dim] for dim in reversed(range(x.dim())) if dim not in reduced])
    if not inner or not x.numel():
        return
    inputs, outputs = (math.prod(size for size, _ in part) for part in (inner, outer))
    along, lanes = not outer or inner[0][1] < outer[0][1], 1
    wide, tall = (inputs, outputs) if along else (outputs, inputs)
    if along and inner[0][1] == 1 and len(inner) == 1 and wide >= 128:
        wide //= vector
    elif not along and outer[0][1] == 1:
        lanes = math.gcd(4, x.storage_offset(), outer[0][0], *(s for _, s in inner + outer[1:]))
        wide //= lanes
    most = (256 if x.dtype == torch.complex128 else 512) // lanes
    height = _power_of_two_below(tall, most // _power_of_two_below(wide, _WARP))
    width = _power_of_two_below(wide, most // height)
    sharing, per_block = (width, 1) if along else (1, width)
    if ceil_div(inputs, sharing) < min(height * _LEAST_VALUES, _MOST_VALUES):
        return
    values, grid = ceil_div(inputs, sharing * height), ceil_div(outputs // lanes, per_block)
    card = scratch.target.card
    wanted = card.multiprocessors * (card.resident_threads // (width * height))
    if values >= _MOST_VALUES and grid <= wanted:
        blocks = min(ceil_div(wanted, grid), ceil_div(values, _LEAST_VALUES))
        blocks = max(blocks, ceil_div(values, _MOST_VALUES))
        if blocks > 1:
            scratch.transient(
                partial * outputs * blocks * (1 if along else width * lanes), 4 * grid
            )


def sum_scratch(scratch: Scratch, x: Tensor, dims: Dims, dtype: torch.dtype | None = None) -> None:
    """`make_reduction` converts the input first, unless that is from half precision to float32."""
    integral = not (x.is_floating_point() or x.is_complex())
    dtype = dtype or (torch.int64 if integral else x.dtype)
    with scratch.scope():
        if dtype != x.dtype and not (x.dtype in HALF_TYPES and dtype == torch.float32):
            x = torch.empty_like(x, dtype=dtype, device="meta")
            scratch.alloc(x.nbytes)
        reduce_scratch(scratch, x, dims, accumulator_size(dtype))


@family.scratch("sum.IntList_out", "mean.out", "prod.int_out", "nansum")
def _sum(scratch: Scratch, self: Tensor, dim: Dims, dtype: Any, outs: Outs) -> None:
    scratch.alloc_results()
    sum_scratch(scratch, self, dim, outs[0].dtype if outs else dtype)


@family.scratch("prod.default")
def _product_of_all(scratch: Scratch, self: Tensor, dtype: Any) -> None:
    _norm_as(scratch, self, None, dtype)


@family.scratch("linalg_vector_norm.out", "norm.dtype_out", "linalg__powsum.default")
def _norm_as(scratch: Scratch, self: Tensor, dim: Dims, dtype: Any) -> None:
    scratch.alloc_results()
    sum_scratch(scratch, self, dim, dtype)


@family.scratch("norm.out")
def _norm(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    _norm_as(scratch, self, dim, None)


@family.scratch("var.correction", "var.correction_out", "var_mean.correction")
@family.scratch("std.correction", "std.correction_out", "std_mean.correction")
def _variance(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    scratch.alloc_results()
    reduce_scratch(scratch, self, dim, 4 * accumulator_size(self.dtype), vector=1)


def _flattened_scratch(scratch: Scratch, x: Tensor, dim: Dims, partial: int) -> None:
    """With no dimension, these kernels reduce a contiguous copy."""
    scratch.alloc_results()
    if dim is None:
        scratch.contiguous(x)
        x = meta_tensor(x.shape, x.dtype)
    reduce_scratch(scratch, x, dim, partial)


@family.scratch("amax.out", "amin.out")
def _amax(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    scratch.alloc_results()
    reduce_scratch(scratch, self, dim, self.itemsize)


@family.scratch("aminmax.out")
def _aminmax(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    _flattened_scratch(scratch, self, dim, 2 * self.itemsize)


@family.scratch("argmax.out", "argmin.out", "max.dim_max", "min.dim_min")
def _argmax(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    _flattened_scratch(scratch, self, dim, _VALUE_AND_INDEX)


@family.scratch("max.default", "min.default", "max.unary_out", "min.unary_out")
def _max_of_all(scratch: Scratch, self: Tensor) -> None:
    _flattened_scratch(scratch, self, None, self.itemsize)


# For skipped values, all() is true and any() false, so NaN checks pass.
family.true_when_skipped("all.out", "all.dims_out", "all.all_out")


@family.scratch("all.out", "all.dims_out", "any.out", "any.dims_out")
def _logical(scratch: Scratch, self: Tensor, dim: Dims) -> None:
    scratch.alloc_results()
    reduce_scratch(scratch, self, dim, 1)


@family.scratch("all.all_out", "any.all_out")
def _logical_of_all(scratch: Scratch, self: Tensor) -> None:
    _logical(scratch, self, None)


@family.kernel("count_nonzero.dim_IntList", on_device=True)
def _count_nonzero(self: Tensor, dim: list[int]) -> Tensor:
    """As `count_nonzero_cuda`."""
    return (self != 0).sum(dim)


family.scratch_copies(["data"], "segment_reduce", before_results=True)
family.synchronizes(
    "segment_reduce", where=lambda lengths, unsafe: lengths is not None and not unsafe
)


@family.cost("sum.IntList_out", "mean.out", "prod.int_out", "prod.default", "nansum")
@family.cost("linalg_vector_norm.out", "norm.out", "norm.dtype_out", "linalg__powsum.default")
@family.cost("var.correction", "var.correction_out", "var_mean.correction")
@family.cost("std.correction", "std.correction_out", "std_mean.correction")
@family.cost("amax.out", "amin.out", "aminmax.out", "argmax.out", "argmin.out")
@family.cost("max.dim_max", "min.dim_min", "max.default", "min.default")
@family.cost("all.out", "all.dims_out", "all.all_out", "any.out", "any.dims_out", "any.all_out")
def _cost(self: Tensor, outs: Outs, **options: Any) -> list[Kernel]:
    rows, dims = outs[0].numel(), options.get("dim")
    chosen = [dims] if isinstance(dims, int) else dims or ()
    if rows >= _MANY_ROWS and self.numel() and any(self.stride(dim) == 1 for dim in chosen):
        sizes = passes.size_of(self), passes.size_of(outs)
        return [RowWise(*sizes, "reduce_rows", rows, self.numel() // rows)]
    return passes.one_pass("reduce", self, outs)

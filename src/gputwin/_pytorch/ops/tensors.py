"""Creating, viewing, filling and copying tensors, and moving their elements about."""

import math

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import (
    Family,
    HostAccess,
    Indexing,
    Outs,
    Primitive,
    Route,
    Scratch,
    ceil_div,
    passes,
)
from gputwin._timing.kernels import HostCopy, Kernel

family = Family()

_CHUNK_CAT_BYTES_PER_BLOCK = 2048

family.concatenates("cat.default")
family.primitive(Primitive.EMPTY, "empty.memory_format")
family.primitive(Primitive.EMPTY_STRIDED, "empty_strided.default")
family.primitive(Primitive.ZERO_TENSOR, "_efficientzerotensor.default")
family.primitive(Primitive.SET_EMPTY, "set_.default")
family.primitive(Primitive.COPY, "copy_.default")
family.primitive(Primitive.RECORD_STREAM, "record_stream.default")
family.primitive(Primitive.AS_STRIDED, "as_strided.default")
family.primitive(Primitive.VIEW, "view.default")
family.primitive(Primitive.RESHAPE_ALIAS, "_reshape_alias.default")

# The CPU's kernels for these only change metadata, use the storage's own allocator, or call other
# operators.
family.route(Route.DIRECT, "unfold", "view_as_real", "view_as_complex", "_nested_view_from_buffer")
family.route(Route.DIRECT, "resize_", "is_set_to", "zero_", "set_.source_Tensor")
family.route(Route.DIRECT, "set_.source_Storage", "set_.source_Storage_storage_offset")

# CUDA's kernel is a faster form of the generic one, and allocates the same results.
family.route(Route.COMPOSITE, "split_with_sizes_copy.out")

family.mixed_devices("fill_", exempt=["value"])
family.mixed_devices("copy_", "_to_copy", "_nested_from_padded", exempt=None)

family.indexes(Indexing.DIAGONAL, "trace", index=None)
family.indexes(Indexing.UPPER, "triu", index="diagonal")
family.indexes(Indexing.LOWER, "tril", index="diagonal")
family.indexes(Indexing.BELOW, "triu_", index="diagonal")
family.indexes(Indexing.ABOVE, "tril_", index="diagonal")

family.overwrites_self("fill_")
family.skippable_on_cpu(1 << 18, "copy_.default")
family.skippable_on_cpu(1 << 24, "fill_", "zero_")

# `tolist()` has no operator of its own, but begins with `resolve_neg`.
family.host_access(HostAccess.ALWAYS, "resolve_neg.default")
family.host_access(HostAccess.IF_ALL_ON_CPU, "copy_.default")
family.host_access(HostAccess.NEVER, "set_", "is_set_to", "resize_")

family.contiguous_results("channel_shuffle.default")


@family.kernel("linspace.out")
def _linspace(start: float, end: float, steps: int, out: Tensor) -> Tensor:
    """`linspace_cuda_out` computes integers in float32, and the CPU in float64."""
    torch.linspace(start, end, steps, out=out)
    if out.is_meta or out.is_floating_point() or out.is_complex() or steps < 2:
        return out
    first, last = torch.tensor([int(start), int(end)]).to(torch.float32)
    step, places = ((last - first) / (steps - 1)).double(), torch.arange(steps)
    # Each value is rounded once, as by a fused multiply-add.
    values = torch.where(
        places < steps // 2, first + step * places, last - step * (steps - 1 - places)
    )
    return out.copy_(values.float().view(out.shape))


@family.scratch("roll.default")
def _roll(scratch: Scratch, self: Tensor, dims: list[int]) -> None:
    """`roll_common` does one dimension at a time, and keeps each result until the last is done."""
    copies = [] if self.is_contiguous() else [scratch.alloc(self.nbytes)]
    for _ in dims[1:]:
        scratch.alloc(self.nbytes)
        scratch.free(*copies)
        copies = []


@family.scratch("_chunk_cat")
def _chunk_cat(
    scratch: Scratch, tensors: list[Tensor], dim: int, num_chunks: int, outs: Outs
) -> None:
    """`_chunk_cat_out_cuda` uploads a table with a row for each tensor and for each block."""
    itemsize = (outs or tensors)[0].itemsize
    sizes = [ceil_div(t.shape[dim], num_chunks) * math.prod(t.shape[dim:][1:]) for t in tensors]
    if all(tensor.is_contiguous() for tensor in tensors):
        blocks = sum(ceil_div(size * itemsize, _CHUNK_CAT_BYTES_PER_BLOCK) for size in sizes)
        scratch.alloc_results()
        scratch.alloc(8 * (6 * len(tensors) + 2 + blocks))
    else:  # The generic kernel pads each tensor by itself.
        rows = math.prod(tensors[0].shape[:dim]) * num_chunks
        scratch.alloc_all(*(rows * size * tensors[0].itemsize for size in sizes))


# Time

family.cost_of_one_pass("strided", "flip", "tril", "triu", "tril_", "triu_", "channel_shuffle")
family.cost_of_one_pass("vectorized", "_chunk_cat")


@family.cost("split_with_sizes_copy.out")
def _split_cost(self: Tensor) -> list[Kernel]:
    return passes.one_pass("vectorized", self, self)


@family.cost("cat.out")
def _cat_cost(tensors: list[Tensor], out: Tensor) -> list[Kernel]:
    return passes.one_pass("cat", tensors, out)


@family.cost("roll.default")
def _roll_cost(self: Tensor, dims: list[int]) -> list[Kernel]:
    return passes.made_contiguous(self) + passes.one_pass("strided", self, self) * max(len(dims), 1)


@family.cost("_local_scalar_dense.default")
def _item_cost(self: Tensor) -> list[Kernel]:
    return [HostCopy(self.itemsize, upload=False, pinned=True)]

"""Sorting, selecting and searching."""

from torch import Tensor

from gputwin._pytorch.ops import cub, limits
from gputwin._pytorch.ops.rules import (
    Family,
    Outs,
    Scratch,
    Target,
    ceil_div,
    meta_tensor,
    passes,
    require,
)
from gputwin._timing.kernels import Kernel, MemoryBound

family = Family()

_SORTED_IN_PLACE = 4096  # Slices up to this length are sorted in shared memory.
# `should_use_multiblock`: with at most so many slices, the least length that takes several blocks.
_MULTIBLOCK = (20, 20000), (40, 10000), (80, 8000), (199, 5000), (799, 3000), (4000, 800)

# Sorting and selecting

family.scratch_copies(["self"], "kthvalue.values")
family.scratch_copies(["self"], "median.dim_values", "nanmedian.dim_values", before_results=True)
family.nondeterministic(
    "median CUDA with indices output", "median.dim_values", "nanmedian.dim_values"
)


@family.scratch("sort.values_stable")
def _sort(scratch: Scratch, self: Tensor, dim: int) -> None:
    """As `sort_cuda_kernel` and `launch_stable_sort_kernel`."""
    if not self.dim():
        return
    length, count, key, target = self.shape[dim], self.numel(), self.itemsize, scratch.target
    if length <= _SORTED_IN_PLACE:
        scratch.transient(8 * length)
        return
    with scratch.scope():
        if self.stride(dim) != 1 or not self.transpose(dim, -1).is_contiguous():
            scratch.alloc_all(self.nbytes, self.nbytes, 8 * count)
        if length == count or length >= 10**6:
            scratch.transient(8 * length, cub.radix_sort(target, length, key, 8))
        elif count // length < 128:
            scratch.alloc_all(8 * count, 8 * count)
            scratch.transient(self.nbytes, cub.radix_sort(target, count, key, 8))
            scratch.transient(cub.radix_sort(target, count, 8, 0, (count // length).bit_length()))
        else:
            scratch.transient(8 * count, cub.storage(self.nbytes, 8 * count))


def sort_with_results(scratch: Scratch, flat: Tensor) -> None:
    """A kernel sorts a vector on its way. The values and the indices stay allocated."""
    scratch.alloc_all(flat.nbytes, 8 * flat.numel())
    _sort(scratch, flat, 0)


@family.scratch("median.default", "nanmedian.default")
def _median_of_all(scratch: Scratch, self: Tensor) -> None:
    """`median_impl` sorts all the values."""
    with scratch.scope():
        scratch.contiguous(self)
        sort_with_results(scratch, meta_tensor([self.numel()], self.dtype))


@family.scratch("mode.default")
def _mode(scratch: Scratch, self: Tensor, dim: int) -> None:
    """As `mode_kernel_impl`."""
    scratch.alloc_results()
    scratch.contiguous(self.transpose(dim, -1))


@family.scratch("topk.values")
def topk_scratch(
    scratch: Scratch, self: Tensor, k: int, dim: int, sorted: bool, values: Tensor, indices: Tensor
) -> None:
    """As `topk_out_cuda` and `mbtopk::launch`."""
    if not self.dim() or not self.numel():
        return
    length = self.shape[dim]
    slices = self.numel() // length
    scratch.contiguous(self)
    if k and length >= next((least for most, least in _MULTIBLOCK if slices <= most), 400):
        at_once = scratch.target.card.multiprocessors * 6 * 256
        per_block = 256 * min(max(ceil_div(self.numel(), at_once), 4), 64)
        blocks = slices * ceil_div(length, per_block)
        with scratch.scope():
            size = self.itemsize
            scratch.alloc_all(slices * size, 8 * slices, 2 * slices * max(size, 4))
            scratch.alloc_all(512 * blocks, 1024 * slices, 4 * blocks, 4 * blocks)
            scratch.transient(cub.scan(blocks, 4))
    if sorted and k > _SORTED_IN_PLACE:
        scratch.alloc_all(indices.nbytes, values.nbytes)
        _sort(scratch, values, dim)


# Searching

family.scratch_copies(
    ["self", "sorted_sequence", "sorter"], "searchsorted.Tensor", "searchsorted.Tensor_out"
)
family.scratch_copies(["self", "boundaries"], "bucketize.Tensor", "bucketize.Tensor_out")

# Launch limits


@family.launch_limits("sort.values_stable")
def _sort_limits(target: Target, self: Tensor, dim: int) -> None:
    require(
        self.shape[dim] <= limits.INT_MAX or not target.profile.limits.sort,
        "The dimension being sorted can not have more than INT_MAX elements.",
    )


@family.launch_limits("kthvalue.values")
def _kthvalue_limits(self: Tensor, dim: int) -> None:
    require(
        self.shape[dim] <= limits.INT_MAX,
        f"kthvalue(): dimension {dim % self.dim()} is too large ({self.shape[dim]}). The current "
        f"CUDA implementation supports dimension sizes up to {limits.INT_MAX}",
    )


# Time


def radix_sort_cost(count: int, key_size: int) -> list[Kernel]:
    """One pass over the keys and their indices for each byte of a key."""
    size = count * (key_size + 8)
    return [MemoryBound(size, size, "sort", count)] * key_size if count else []


@family.cost("sort.values_stable")
def _sort_cost(self: Tensor, dim: int, outs: Outs) -> list[Kernel]:
    if not self.dim() or self.shape[dim] <= _SORTED_IN_PLACE:
        return passes.one_pass("sort", self, outs, 2 * self.itemsize * self.numel())
    return radix_sort_cost(self.numel(), self.itemsize)


@family.cost("median.default", "nanmedian.default", "mode.default")
def sort_and_scan_cost(self: Tensor, outs: Outs) -> list[Kernel]:
    return radix_sort_cost(self.numel(), self.itemsize) + passes.one_pass("scan", self, outs)


@family.cost("topk.values", "kthvalue.values", "median.dim_values", "nanmedian.dim_values")
def _selection_cost(self: Tensor, outs: Outs) -> list[Kernel]:
    """A radix selection reads the keys once for each of their bytes, and then collects them."""
    digits: int = self.itemsize
    return passes.one_pass("sort", self, ()) * digits + passes.one_pass("scan", self, outs)

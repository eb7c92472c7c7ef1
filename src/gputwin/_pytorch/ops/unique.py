"""Finding, counting and testing for distinct values."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops import cub, limits
from gputwin._pytorch.ops.rules import Family, Operator, Scratch, meta_tensor, require
from gputwin._pytorch.ops.sorting import sort_and_scan_cost, sort_with_results

family = Family()

family.cost("_unique", "_unique2", "unique_dim")(sort_and_scan_cost)


def _in_storage_for(count: int, result: Tensor) -> Tensor:
    """CUDA allocates for the case that all values differ, and then shrinks only the shape."""
    if not result.numel():
        return result
    return result.new_empty(count).as_strided(result.shape, (1,)).copy_(result)


@family.kernel("_unique.default", "_unique2.default", "unique_consecutive.default")
def _unique(operator: Operator, self: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """CUDA always sorts, and counts booleans in place of that."""
    sorts = "sorted" in options
    values, inverse, *counts = operator(self, **options | ({"sorted": True} if sorts else {}))
    if options.get("dim") is not None or (sorts and self.dtype == torch.bool):
        return values, inverse, *counts
    values, *counts = (_in_storage_for(self.numel(), each) for each in (values, *counts))
    return values, inverse, *counts


def _sort_scratch(scratch: Scratch, x: Tensor, with_indices: bool) -> None:
    """The first part of `UniqueCub`. The sorted values and their indices stay allocated."""
    count = x.numel()
    scratch.alloc(x.nbytes)
    order = scratch.alloc_all(8 * count, 8 * count)[:1] if with_indices else []
    scratch.transient(cub.radix_sort(scratch.target, count, x.itemsize, 8 * with_indices))
    scratch.free(*order)


@family.scratch("_unique.default", "_unique2.default")
def _unique_scratch(scratch: Scratch, self: Tensor, return_inverse: bool) -> None:
    scratch.contiguous(self)
    if self.numel() and self.dtype != torch.bool:
        _sort_scratch(scratch, self, return_inverse)
        if return_inverse:
            scratch.alloc_results(1)
            scratch.transient(8 * self.numel())


@family.scratch("unique_consecutive.default")
def _consecutive_scratch(
    scratch: Scratch, self: Tensor, return_inverse: bool, dim: int | None
) -> None:
    if dim is not None and self.dim() > 1:
        _slices_scratch(scratch, self, dim)
        return
    scratch.contiguous(self)
    if return_inverse:
        scratch.alloc_results(1)
        scratch.transient(4 * self.numel())


@family.scratch("unique_dim.default", "unique_dim_consecutive.default")
def _slices_scratch(scratch: Scratch, self: Tensor, dim: int) -> None:
    """`unique_dim_cuda_template` sorts the slices' numbers, with Thrust."""
    scratch.contiguous(self.movedim(dim, 0))
    scratch.alloc(8 * self.shape[dim])
    scratch.transient(8 * self.shape[dim])


def _compares_all_pairs(elements: Tensor, test_elements: Tensor) -> bool:
    """As `isin_Tensor_Tensor_out`, which sorts if there are many values to test for."""
    return bool(test_elements.numel() < int(10 * elements.numel() ** 0.145))


@family.scratch("isin.Tensor_Tensor_out")
def _isin(scratch: Scratch, elements: Tensor, test_elements: Tensor, assume_unique: bool) -> None:
    """As `isin_sorting`, unless it compares all pairs."""
    if _compares_all_pairs(elements, test_elements) or not elements.numel():
        scratch.alloc(elements.numel() * test_elements.numel())
        return
    if not assume_unique:
        scratch.alloc_all(8 * elements.numel(), elements.nbytes, test_elements.nbytes)
        scratch.caveats.append(
            "The temporaries of isin are counted as if no value were repeated, so may be too large"
        )
    count = elements.numel() + test_elements.numel()
    joined = meta_tensor([count], torch.result_type(elements, test_elements))
    scratch.alloc(joined.nbytes)
    sort_with_results(scratch, joined)


def _isin_calls_unique(elements: Tensor, test_elements: Tensor, assume_unique: bool) -> bool:
    sorts = elements.numel() and not _compares_all_pairs(elements, test_elements)
    return bool(sorts) and not assume_unique


family.synchronizes("isin.Tensor_Tensor", "isin.Tensor_Tensor_out", where=_isin_calls_unique)


@family.launch_limits("_unique.default", "_unique2.default")
def _unique_limits(self: Tensor) -> None:
    require(self.numel() <= limits.INT_MAX, f"num_inp {self.numel()} is too big to for CUB")

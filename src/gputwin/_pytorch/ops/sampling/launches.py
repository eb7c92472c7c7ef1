"""How `distribution_nullary_kernel` spreads a tensor over the card's threads.

Thread `i` draws from Philox's subsequence `i`. One call gives it `width` values, so each pass over
the grid fills `threads * width` elements, and moves the generator's offset by 4.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.openmp import parallel_region
from gputwin._pytorch.ops.limits import INT_MAX
from gputwin._pytorch.ops.rules import Target, ceil_div, not_implemented, require, type_name
from gputwin._pytorch.ops.sampling.library import DTYPES, Distribution, kernels
from gputwin._units import round_up

FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
ALL_TYPES = frozenset(DTYPES) - {torch.uint16, torch.uint32, torch.uint64}

_BLOCK = 256


def grid_threads(target: Target, elements: int) -> int:
    """As `calc_execution_policy`: no more threads than the card holds at once."""
    card = target.card
    return min(round_up(elements, _BLOCK), card.multiprocessors * card.resident_threads)


def grid_increment(target: Target, elements: int, width: int) -> int:
    return 4 * ceil_div(elements, grid_threads(target, elements) * width) if elements else 0


def real_width(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float64 else 4


def dispatch(kernel: str, tensor: Tensor, dtypes: frozenset[torch.dtype]) -> None:
    """Raise the error of `AT_DISPATCH_*`, unless the tensor is empty and never gets there."""
    if tensor.dtype not in dtypes and tensor.numel():
        raise NotImplementedError(not_implemented(kernel, type_name(tensor)))


@functools.lru_cache(maxsize=256)
def check_parameters(method: str, dtype: torch.dtype, *parameters: float | None) -> None:
    """The CPU's kernels make the same checks as CUDA's, and with no elements they do no more."""
    getattr(torch.empty(0, dtype=dtype, device="cpu"), method)(*parameters)


def refuse_overlap(tensor: Tensor) -> None:
    """As `assert_no_internal_overlap`."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    require(
        all(stride or size < 2 for size, stride in dimensions),
        "unsupported operation: more than one element of the written-to tensor refers to a single "
        "memory location. Please clone() the tensor before performing the operation.",
    )


class _Part(NamedTuple):
    """Elements of a tensor, with the dimensions that a `TensorIterator` has, outermost first."""

    start: int
    sizes: list[int]
    strides: list[int]


def _whole(tensor: Tensor) -> _Part:
    """As `reorder_dimensions` and `coalesce_dimensions`."""
    sizes, strides = list[int](), list[int]()
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if size > 1 and strides and strides[-1] == stride * size:
            sizes[-1], strides[-1] = sizes[-1] * size, stride
        elif size > 1:
            sizes.append(size)
            strides.append(stride)
    return _Part(tensor.storage_offset(), sizes, strides)


def _split(part: _Part, itemsize: int) -> Iterator[_Part]:
    """As `with_32bit_indexing`: halve the longest extent until 32 bits can address each part."""
    start, sizes, strides = part
    extents = [(size - 1) * stride * itemsize for size, stride in zip(sizes, strides, strict=True)]
    if sum(extents) < INT_MAX and math.prod(sizes) <= INT_MAX:
        yield part
        return
    dim = extents.index(max(extents))
    half = sizes[dim] // 2
    for skipped, size in (0, half), (half, sizes[dim] - half):
        narrowed = [*sizes[:dim], size, *sizes[dim + 1 :]]
        yield from _split(_Part(start + skipped * strides[dim], narrowed, strides), itemsize)


def increment(target: Target, tensor: Tensor, width: int | None = None) -> int:
    """How far filling the tensor moves the offset. One that is split counts twice."""
    if not tensor.numel():
        return 0
    width = width or real_width(tensor.dtype)
    parts = list(_split(_whole(tensor), tensor.itemsize))
    counts = [math.prod(part.sizes) for part in parts] + [tensor.numel()] * (len(parts) > 1)
    return sum(grid_increment(target, count, width) for count in counts)


def _fill(
    target: Target, tensor: Tensor, width: int, kernel: Callable[..., None], *parameters: float
) -> None:
    if tensor.is_contiguous() and tensor.nbytes <= INT_MAX and not tensor.is_neg():
        _launch(target, tensor, width, kernel, parameters, *native.random_state())
        return
    refuse_overlap(tensor)
    seed, offset = native.random_state()
    parts = list(_split(_whole(tensor), tensor.itemsize))
    if len(parts) > 1:
        offset += grid_increment(target, tensor.numel(), width)
    for start, sizes, strides in parts:
        part = tensor.as_strided(sizes, strides, start)
        values = part if part.is_contiguous() and not part.is_neg() else part.new_empty(sizes)
        _launch(target, values, width, kernel, parameters, seed, offset)
        part.copy_(values)
        offset += grid_increment(target, part.numel(), width)


def _launch(
    target: Target,
    out: Tensor,
    width: int,
    kernel: Callable[..., None],
    parameters: tuple[float, ...],
    seed: int,
    offset: int,
) -> None:
    elements = out.numel()
    grid = elements, grid_threads(target, elements), width
    kernel(parallel_region(), seed, offset, *grid, DTYPES[out.dtype], out.data_ptr(), *parameters)


def has_values(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.numel() > 0


def fill_reals(
    target: Target, tensor: Tensor, distribution: Distribution, a: float = 0, b: float = 0
) -> Tensor:
    """`a` and `b` are the distribution's parameters."""
    if has_values(tensor):
        _fill(target, tensor, real_width(tensor.dtype), kernels().fill_reals, distribution, a, b)
    return tensor


def fill_integers(target: Target, tensor: Tensor, width: int, span: int, start: int) -> Tensor:
    """With the `span` integers from `start` on. A `span` of 2**64 takes the words as they are."""
    if has_values(tensor):
        _fill(target, tensor, width, kernels().fill_integers, span, start)
    return tensor

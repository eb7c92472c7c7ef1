"""Reductions. One that spreads an output over several blocks keeps their partial results."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, accumulator, ceil_div, footprint
from gputwin._pytorch.rules import HALF_TYPES

Dims = Sequence[int] | int | None
Axes = list[tuple[int, int]]  # Sizes and strides, in elements.
_LARGEST_OFFSET = 2**31 - 1
_WARP, _LEAST_VALUES, _MOST_VALUES = 32, 16, 256


def _merged(axes: Axes) -> Axes:
    merged: Axes = []
    for size, stride in axes:
        if merged and merged[-1][0] * merged[-1][1] == stride:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, stride))
    return merged


def _within_32_bits(axes: Axes, itemsize: int) -> Axes:
    """A larger reduction is halved along its longest extent, and each piece runs alone."""
    axes = list(axes)
    while (
        max(sum((n - 1) * s for n, s in axes) * itemsize, math.prod(n for n, _ in axes))
        >= _LARGEST_OFFSET
    ):
        longest = max(range(len(axes)), key=lambda i: ((axes[i][0] - 1) * axes[i][1], axes[i][0]))
        axes[longest] = ceil_div(axes[longest][0], 2), axes[longest][1]
    return axes


def _floor_power(count: int, limit: int) -> int:
    return min(1 << max(count, 1).bit_length() - 1, limit)


def reduce(script: Script, x: Tensor, dims: Dims, partial: int, vector: int = 4) -> None:
    """`partial` is the size of a partial result, and `vector` how many inputs a load takes."""
    chosen = [dims] if isinstance(dims, int) else dims or range(x.dim())
    reduced = {dim % max(x.dim(), 1) for dim in chosen}
    axes = _within_32_bits(list(zip(x.shape, x.stride(), strict=True)), x.itemsize)
    if x.dtype in HALF_TYPES and partial > x.itemsize and math.prod(n for n, _ in axes) < x.numel():
        script.take(partial * x.numel() // math.prod(x.shape[dim] for dim in reduced))
    inner = _merged(sorted((axes[dim] for dim in reduced if x.dim()), key=lambda axis: axis[1]))
    outer = _merged([axes[dim] for dim in reversed(range(x.dim())) if dim not in reduced])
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
    height = _floor_power(tall, most // _floor_power(wide, _WARP))
    width = _floor_power(wide, most // height)
    sharing, per_block = (width, 1) if along else (1, width)
    if ceil_div(inputs, sharing) < min(height * _LEAST_VALUES, _MOST_VALUES):
        return
    values, grid = ceil_div(inputs, sharing * height), ceil_div(outputs // lanes, per_block)
    card = BRIDGE.card
    wanted = card.multiprocessors * (card.resident_threads // (width * height))
    if values >= _MOST_VALUES and grid <= wanted:
        blocks = min(ceil_div(wanted, grid), ceil_div(values, _LEAST_VALUES))
        blocks = max(blocks, ceil_div(values, _MOST_VALUES))
        if blocks > 1:
            script.briefly(partial * outputs * blocks * (1 if along else width * lanes), 4 * grid)


def model(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def add_up(script: Script, x: Tensor, dims: Dims, dtype: torch.dtype | None = None) -> None:
    """The input is converted first, unless that is from half precision to float32."""
    whole = not (x.is_floating_point() or x.is_complex())
    dtype = dtype or (torch.int64 if whole else x.dtype)
    with script.scope():
        if dtype != x.dtype and not (x.dtype in HALF_TYPES and dtype == torch.float32):
            x = torch.empty_like(x, dtype=dtype, device="meta")
            script.take(x.nbytes)
        reduce(script, x, dims, accumulator(dtype))


@footprint("sum.IntList_out", "mean.out", "prod.int_out", "nansum")
def _sum(script: Script, x: Tensor, dims: Dims, keep: bool, dtype: Any, *out: Tensor) -> None:
    script.results()
    add_up(script, x, dims, out[0].dtype if out else dtype)


@footprint("prod.default")
def _product(script: Script, x: Tensor, dtype: Any) -> None:
    _sum(script, x, None, False, dtype)


@footprint("linalg_vector_norm.out", "norm.out", "norm.dtype_out", "linalg__powsum.default")
def _norm(script: Script, x: Tensor, order: object, dims: Dims, *rest: Any) -> None:
    script.results()
    dtype = rest[1] if isinstance(rest[1], torch.dtype) else None
    add_up(script, x, dims, dtype)


def _simple(
    names: str, partial: Callable[[Tensor], int], vector: int = 4, flattens: bool = False
) -> None:
    @footprint(*names.split())
    def rule(script: Script, x: Tensor, dims: Any = None, *rest: object) -> None:
        script.results()
        if flattens and dims is None:
            script.contiguous(x)
            x = model(x.shape, x.dtype)
        reduce(script, x, None if isinstance(dims, Tensor) else dims, partial(x), vector)


_simple("amax.out amin.out", lambda x: x.itemsize)
_simple("aminmax.out", lambda x: 2 * x.itemsize, flattens=True)
_simple("argmax.out argmin.out max.dim_max min.dim_min", lambda x: 16, flattens=True)
_simple("all.out all.dims_out all.all_out any.out any.dims_out any.all_out", lambda x: 1)
_simple(
    "var.correction var.correction_out std.correction std.correction_out "
    "var_mean.correction std_mean.correction",
    lambda x: 4 * accumulator(x.dtype),
    vector=1,
)


@footprint("max.default", "min.default", "max.unary_out", "min.unary_out")
def _extreme(script: Script, x: Tensor, *out: Tensor) -> None:
    script.results()
    script.contiguous(x)
    reduce(script, model(x.shape, x.dtype), None, x.itemsize)


@footprint("mse_loss.out", "smooth_l1_loss.out", "huber_loss.default")
def _loss(script: Script, x: Tensor, target: Tensor, reduction: int, *rest: Any) -> None:
    if reduction:
        losses = model(torch.broadcast_shapes(x.shape, target.shape), torch.result_type(x, target))
        script.take(losses.nbytes)
        script.results()
        add_up(script, losses, None)


@footprint("_foreach_norm.Scalar")
def _norms(script: Script, tensors: list[Tensor], *rest: object) -> None:
    chunks = max(ceil_div(tensor.numel(), 1 << 16) for tensor in tensors)
    script.take(len(tensors) * chunks * accumulator(tensors[0].dtype))

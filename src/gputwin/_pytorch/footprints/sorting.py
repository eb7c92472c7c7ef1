"""Sorts and scans, and the temporary storage that CUB asks for."""

import math
from typing import Any

from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.reductions import add_up, model, reduce
from gputwin._pytorch.footprints.script import Script, ceil_div, copying, footprint
from gputwin._pytorch.footprints.unknown import note_unknown
from gputwin._units import round_up

_SORTED_IN_PLACE = 4096
_ALIGNMENT = 256
# A slice of at least this length is selected from by several blocks, if there are so few slices.
_MULTIBLOCK = (20, 20000), (40, 10000), (80, 8000), (199, 5000), (799, 3000), (4000, 800)


copying([0, 1, 2], "_cummax_helper", "_cummin_helper")
copying([0], "_logcumsumexp", "kthvalue.values")


def _storage(*parts: int) -> int:
    return sum(round_up(part, _ALIGNMENT) for part in parts) + _ALIGNMENT - 1


def radix_sort(count: int, key: int, value: int, bits: int = 0) -> int:
    """One sweep for each 8 bits: histograms, a look-back row for each tile, and spare buffers."""
    tiles = {8: (3840, 4608), 4: (3072, 5376)}.get(key, (3072, 5632))
    tile = tiles[BRIDGE.card.capability >= (9, 0)]
    if count <= (256 * 19 * 4 // max(key, value, 4)):
        return 1
    passes = ceil_div(bits or 8 * key, 8)
    spare = (count * key, count * value) if passes > 1 else ()
    return _storage(passes * 2048, ceil_div(count, tile) * 1024, *spare, 8 * passes)


def scan(count: int, itemsize: int) -> int:
    tile = 128 * min(15, 60 // itemsize)
    return _storage((ceil_div(count, tile) + 32) * 2 * itemsize, 1)


def _sort(script: Script, x: Tensor, dim: int) -> None:
    length, count, key = x.shape[dim], x.numel(), x.itemsize
    if length <= _SORTED_IN_PLACE:
        script.briefly(8 * length)
        return
    with script.scope():
        if x.stride(dim) != 1 or not x.transpose(dim, -1).is_contiguous():
            script.take_all(x.nbytes, x.nbytes, 8 * count)
        if length == count or length >= 10**6:
            script.briefly(8 * length, radix_sort(length, key, 8))
        elif count // length < 128:
            script.take_all(8 * count, 8 * count)
            script.briefly(x.nbytes, radix_sort(count, key, 8))
            script.briefly(radix_sort(count, 8, 0, (count // length).bit_length()))
        else:
            script.briefly(8 * count, _storage(x.nbytes, 8 * count))


@footprint("sort.values_stable")
def _sorted(script: Script, x: Tensor, stable: object, dim: int, *rest: object) -> None:
    _sort(script, x, dim)


@footprint("topk.values")
def _top(
    script: Script, x: Tensor, k: int, dim: int, largest: bool, ordered: bool, *out: Tensor
) -> None:
    length = x.shape[dim]
    slices = x.numel() // length
    script.contiguous(x)
    if k and length >= next((least for most, least in _MULTIBLOCK if slices <= most), 400):
        at_once = BRIDGE.card.multiprocessors * 6 * 256
        per_block = 256 * min(max(ceil_div(x.numel(), at_once), 4), 64)
        blocks = slices * ceil_div(length, per_block)
        with script.scope():
            script.take_all(slices * x.itemsize, 8 * slices, 2 * slices * max(x.itemsize, 4))
            script.take_all(512 * blocks, 1024 * slices, 4 * blocks, 4 * blocks)
            script.briefly(scan(blocks, 4))
    if ordered and k > _SORTED_IN_PLACE:
        script.take_all(out[1].nbytes, out[0].nbytes)
        _sort(script, out[0], dim)


@footprint("isin.Tensor_Tensor_out")
def _membership(script: Script, x: Tensor, candidates: Tensor, *rest: object) -> None:
    if candidates.numel() < 10 * x.numel() ** 0.145:  # With so few, all pairs are compared.
        script.take(x.numel() * candidates.numel())
    else:
        note_unknown("isin")


@footprint("cumsum.out", "cumprod.out")
def _running(script: Script, x: Tensor, dim: int, dtype: object, out: Tensor) -> None:
    if x.dtype != out.dtype:
        script.take(out.nbytes)
    script.contiguous(out, x)
    if x.dim() and x.numel() == x.shape[dim]:
        script.briefly(scan(x.numel(), out.itemsize))


@footprint("randperm.generator_out")
def _permutation(script: Script, count: int, generator: object, out: Tensor) -> None:
    """Random keys are sorted, with enough bits that nine runs in ten have no two alike."""
    bits = min(64, math.ceil(math.log2(count - (6 * count * count + 1) / (12 * math.log(0.9)))))
    key = 4 if bits <= 32 else 8
    script.briefly(
        count * out.itemsize, count * key, count * key, radix_sort(count, key, out.itemsize, bits)
    )


@footprint("multinomial.default", "multinomial.out")
def _draw(script: Script, weights: Tensor, count: int, replacement: bool, *rest: Any) -> None:
    script.results()
    if count < 1:
        return
    if replacement and count > 1:
        script.take_all(weights.nbytes, weights.nbytes, weights.nbytes)
        return
    reduce(script, weights, None, 2 * weights.itemsize)
    script.take_all(weights.itemsize, weights.itemsize, 1)
    add_up(script, weights, -1)
    script.take_all(1, weights.nbytes)  # Each weight is divided by exponential noise.
    if count == 1:
        reduce(script, weights, -1, 16)
    else:
        values = model((*weights.shape[:-1], count), weights.dtype)
        script.take(values.nbytes)
        _top(
            script,
            model(weights.shape, weights.dtype),
            count,
            -1,
            True,
            True,
            values,
            values.long(),
        )

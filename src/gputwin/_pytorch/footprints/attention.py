"""The flash and memory-efficient attention kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, ceil_div, footprint
from gputwin._pytorch.rules import HALF_TYPES
from gputwin._units import round_up


def _swapped(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _padded(features: int) -> int:
    return round_up(features, 32 if features <= 128 else 64)


def _splits(tiles: int, key_tiles: int) -> int:
    """Too few tiles to fill the card are split along the keys, as little as nearly fills it."""
    slots = 2 * BRIDGE.card.multiprocessors
    if tiles >= 0.8 * slots:
        return 1
    counts = range(1, min(128, slots, key_tiles) + 1)
    usable = [n for n in counts if n == 1 or ceil_div(key_tiles, n) != ceil_div(key_tiles, n - 1)]
    fill = {n: tiles * n / slots / math.ceil(tiles * n / slots) for n in usable}
    return next(n for n in usable if fill[n] >= 0.85 * max(fill.values()))


@footprint("_scaled_dot_product_flash_attention.default")
def _flash(
    script: Script, query: Tensor, key: Tensor, value: Tensor, dropout: float, *rest: object
) -> None:
    batch, heads, length, features = query.shape
    if length == 1 and heads > key.shape[1] and not dropout:  # Heads stand in for positions.
        heads, length = key.shape[1], heads // key.shape[1]
    script.results(0, 1)
    if dropout:
        first = script.take(16)
        script.results(7, 6)
        script.drop(first)
        return
    key_tiles = ceil_div(key.shape[2], 256 if features <= 64 else 128 if features <= 128 else 64)
    splits = _splits(batch * heads * ceil_div(length, 64), key_tiles)
    if splits > 1:
        rows = 4 * splits * batch * heads * length
        partial = script.take_all(rows, rows * _padded(features))
        script.results()
        script.drop(*partial)


@footprint("_scaled_dot_product_flash_attention_backward.default")
def _flash_backward(script: Script, *arguments: Any) -> None:
    grad, query, key, _, out = _swapped(*arguments[:5])
    batch, length, heads, features = query.shape
    script.contiguous(grad, out)
    script.results()
    rows, copies = 4 * batch * heads * round_up(length, 128), 1
    if torch.are_deterministic_algorithms_enabled():
        copies = ceil_div(BRIDGE.card.multiprocessors, batch * heads)
    script.take_all(rows, copies * rows * _padded(features))
    if heads != key.shape[2]:
        script.take_all(*[key.nbytes * heads // key.shape[2]] * 2)


@footprint("_scaled_dot_product_efficient_attention.default")
def _efficient(script: Script, query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> None:
    if rest[2]:  # With dropout, the seed and the offset are known on the host.
        script.on_host(2, 3)
    script.results(2, 3, 0, 1)
    if query.dtype in HALF_TYPES and value.shape[-1] > 128:
        script.take(4 * math.prod(query.shape[:3]) * value.shape[-1])


@footprint("_scaled_dot_product_efficient_attention_backward.default")
def _efficient_backward(script: Script, *arguments: Any) -> None:
    if arguments[0] is None:
        return
    grad, query, key, value = _swapped(*arguments[:4])
    batch, length, heads, features = query.shape
    half, widest = query.dtype in HALF_TYPES, max(features, value.shape[-1])
    script.contiguous(grad)
    script.results(0, 1, 2)
    if heads != key.shape[2]:
        script.take_all(*(part.nbytes * heads // key.shape[2] for part in (key, value)))
    script.results()
    rows = 4 * batch * heads * length
    if half and BRIDGE.card.capability >= (8, 0):
        sums = script.take(rows)
    else:
        products = script.take_all(*[rows * value.shape[-1]] * (3 if half else 1), rows)
        sums = script.take(rows)
        script.drop(*products[::-1])
    roomy = half and widest <= 128 and BRIDGE.card.capability in ((8, 0), (9, 0), (10, 0))
    tall, wide = (64, 64) if widest <= 64 else (128, 128) if roomy else (128, 64)
    size = ceil_div(length, tall) * ceil_div(features, wide) * (4 * tall * wide + 16)
    if half and widest > 128:
        padded = round_up(features, tall) + round_up(value.shape[-1], tall)
        size += 4 * round_up(key.shape[1], wide) * padded
    script.drop(sums, script.take(batch * heads * size))

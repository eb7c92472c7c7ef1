"""Matrix products, by tiles and waves, and the kernels that are built on them."""

import math

from gputwin._timing.costs.memory import one_block, slower, streamed, traffic
from gputwin._timing.kernels import Compiled, Factorization, Product, Recurrence, item_size
from gputwin._timing.speeds import Speeds
from gputwin._units import ceil_div

Sizes = tuple[int, int, int, int]  # The batch, m, n and k.

_TILES = (128, 256), (128, 128), (64, 128), (64, 64)
_LEAST_SPLIT = 256  # Of the inner dimension, for each block that shares a tile.
_BURST_SECONDS = 1.3e-3  # After about so long, a card that is short of power lowers its clock.
_RESULT_SIZES = {"int8": 4, "float8": 2, "float4": 2}


def sustained_rate(dtype: str, speeds: Speeds) -> float:
    """Operations a second in a long product."""
    flops, fitted = speeds.peaks.flops, speeds.fitted
    if dtype == "float64":  # Where it is slow, it needs too little power to be throttled.
        return flops[dtype] * (0.9 if flops[dtype] < flops["float32"] / 4 else fitted.float32)
    return flops[dtype] * (fitted.tensor if on_tensor_cores(dtype, speeds) else fitted.float32)


def on_tensor_cores(dtype: str, speeds: Speeds) -> bool:
    first = (7, 0) if dtype == "float16" else (7, 5) if dtype == "int8" else (8, 0)
    return dtype not in ("float32", "float64") and speeds.card.capability >= first


def rate_for(flops: float, dtype: str, speeds: Speeds) -> float:
    rate = sustained_rate(dtype, speeds)
    gain = max(speeds.peaks.flops[dtype] - rate, 0) * speeds.fitted.burst
    return rate + gain / (1 + (flops / rate / _BURST_SECONDS) ** 3)


def with_older_instructions(rate: float, dtype: str, speeds: Speeds) -> float:
    """Hopper and the B200 need instructions of their own for their full rate."""
    per_cycle = speeds.constants["mma_sync.flops_per_cycle"] * 2 / item_size(dtype)
    return min(rate, per_cycle * speeds.card.multiprocessors * speeds.clock)


def tiled(
    sizes: Sizes, dtype: str, speeds: Speeds, alignment: int = 16, may_split: bool = True
) -> float:
    """Seconds on the multiprocessors, with the best of a few sizes of tile.

    A block computes one tile of the result, and pays for all of it though part may lie outside.
    Small tiles fetch more for each operation, and large ones leave more of the last wave idle.
    """
    batch, m, n, k = sizes
    constants, fitted, count = speeds.constants, speeds.fitted, speeds.card.multiprocessors
    rate, is_tensor = rate_for(2 * batch * m * n * k, dtype, speeds), on_tensor_cores(dtype, speeds)
    fetch_time = item_size(dtype) / (fitted.feed * speeds.clock)
    store_time = fetch_time / fitted.store
    if is_tensor and alignment < 16:
        fetch_time *= (16 / alignment) ** constants["product.misalignment"]
        rate = with_older_instructions(rate, dtype, speeds)
    m, n, math_time = min(m, n), max(m, n), 2 * count / rate
    tallest = max(1 << (m - 1).bit_length(), 16 if is_tensor else 32)
    widest = max(1 << (n - 1).bit_length(), 32)
    start = fitted.start if is_tensor else constants["product.start_float32"]
    best, shortest = math.inf, constants["product.step_cycles"] / speeds.clock
    for height, width in _TILES:
        # Two small tiles share a multiprocessor, which softens the end of a wave.
        is_large = width == 256
        loss = fitted.waves if is_large else fitted.waves / 2
        height, width = min(height, tallest), min(width, widest)
        area, tiles = height * width, batch * ceil_div(m, height) * ceil_div(n, width)
        if is_tensor:
            # The zeros that pad a tile draw less power, so the clock stays higher.
            filled = (batch * m * n / (tiles * area)) ** constants["product.padding"]
            step = slower(area * math_time * filled, (height + width) * fetch_time, fitted.overlap)
            step = max(step, shortest) * (1 if is_large else fitted.small_tiles)
        else:
            smallness = min(max(128 * 128 / area, 1), 4)
            step = area * math_time * smallness ** constants["product.small_float32"]
        splits = min(count // tiles, k // _LEAST_SPLIT) if may_split else 1
        # Splitting a long inner dimension in two or three can also fill the last of a few waves.
        few = (2, 3) if may_split and k >= 16 * _LEAST_SPLIT and tiles < 4 * count else ()
        for parts in {1, max(splits, 1), *few}:
            waves, steps = tiles * parts / count, k / parts
            waves = max(waves + loss * (math.ceil(waves) - waves), 1)
            seconds = waves * ((steps + min(steps / 6, start)) * step + area * store_time)
            best = min(best, seconds + fitted.split_us * 1e-6 * (parts > 1))
    return best


def product(kernel: Product, speeds: Speeds) -> float:
    batch, m, n, k, dtype = kernel.batch, kernel.m, kernel.n, kernel.k, kernel.dtype
    size = item_size(dtype)
    read = batch * k * (m * size + n * (kernel.weight_bits / 8 or size))
    moving = traffic(read, speeds, read / speeds.constants["cache.share_of_weights"])
    moving /= speeds.fitted.operands * (speeds.fitted.few_rows if min(m, n) <= 16 else 1)
    moving += streamed(batch * m * n * _RESULT_SIZES.get(dtype, size), speeds)
    ramp = speeds.fitted.ramp_us * 1e-6
    moving += ramp * moving / (moving + 1.5 * ramp)
    unpacking = speeds.constants["product.unpacking"] if kernel.weight_bits else 1
    if min(m, n) == 1:
        return speeds.latency + moving * unpacking
    if _is_left_whole(kernel, speeds):
        return speeds.latency + k * speeds.constants["product.unsplit_cycles"] / speeds.clock
    computing = tiled((batch, m, n, k), dtype, speeds, kernel.alignment) * unpacking
    return speeds.latency + slower(moving, computing, speeds.fitted.overlap)


def _is_left_whole(kernel: Product, speeds: Speeds) -> bool:
    """On Ada and on Blackwell's RTX cards, cuBLAS gives a tiny product to one unpipelined kernel.

    The times of both cards that were measured drop sharply at these limits.
    """
    is_tiny = kernel.flops < 1 << 22 and kernel.k <= 8192 and item_size(kernel.dtype) == 2
    return is_tiny and speeds.card.capability in ((8, 9), (12, 0))


def recurrence(kernel: Recurrence, speeds: Speeds) -> float:
    """The weights are read at every step, so they stay in the cache if they fit."""
    size = item_size(kernel.dtype)
    computing = tiled((1, kernel.batch, kernel.outputs, kernel.inputs), kernel.dtype, speeds)
    if kernel.persistent:
        return kernel.steps * max(speeds.latency, computing / 2)
    weights = kernel.inputs * kernel.outputs * size
    gates = streamed(4 * kernel.batch * kernel.outputs * size, speeds)
    step = slower(traffic(weights, speeds, weights), computing)
    return kernel.steps * (2 * speeds.latency + step + gates)


def factorization(kernel: Factorization, speeds: Speeds) -> float:
    rate = sustained_rate(kernel.dtype, speeds) * speeds.constants["solver.share"]
    working = slower(kernel.flops / rate, streamed(kernel.size, speeds))
    return speeds.latency * (1 + kernel.steps) + working


def compiled(kernel: Compiled, speeds: Speeds) -> float:
    size, count = kernel.read + kernel.written, speeds.card.multiprocessors
    working = one_block(size / kernel.programs, speeds)
    if kernel.flops:
        rate = rate_for(kernel.flops, kernel.dtype, speeds) * speeds.constants["compiled.share"]
        idle = math.ceil(kernel.programs / count) * count / kernel.programs
        working = max(working, idle * kernel.flops / rate)
    return speeds.latency + slower(streamed(size, speeds), working)

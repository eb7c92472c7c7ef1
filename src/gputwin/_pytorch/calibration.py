"""Timing a GPU for `gputwin calibrate`, through PyTorch's public interface alone."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gputwin._drivers.virtual.card_file import Facts
from gputwin._drivers.virtual.card_table import CAPABILITIES
from gputwin._pytorch.activation import import_torch
from gputwin._pytorch.options import OPTIONS
from gputwin._system import SetupError
from gputwin._timing.calibration import Timings
from gputwin._timing.kernels import HostCopy, Kernel, MemoryBound, Product, RowWise
from gputwin._units import GIB, MIB, format_size

Action = Callable[[], object]

_NEEDED = 2 * GIB
_LARGEST_CONTEXT = 1536 * MIB  # If more is in use at the start, another process holds it.
_SHORT, _LONG = 0.01, 4.0  # Seconds for one case. A long one lets the card's clock settle.
_LONG_PRODUCT = 2e11  # Operations.
_MOST_REPLAYS = 2000
# From one row to square, on and just past the edge of a tile, and shallow or deep.
_HALF_SHAPES = (
    *itertools.product((1, 16, 64, 136, 264, 520, 1032, 2304, 4096), (1024, 4096, 12288), (4096,)),
    *itertools.product((256, 2048, 8192), (512, 6144), (64, 512, 16384)),
    *((1, 16384, 16384), (64, 16384, 16384), (8192, 8192, 8192), (6144, 12288, 8192)),
)
_FLOAT32_SHAPES = (512, 4096, 1024), (2048, 2048, 2048), (4096, 3072, 768), (6144, 6144, 4096)


def is_virtual() -> bool:
    return bool(os.environ.get("GPUTWIN_ACTIVE"))


def describe_gpu() -> tuple[Facts, list[str]]:
    """The first visible GPU in a card file's keys, and remarks. Raises if it cannot be timed."""
    torch = import_torch()
    if not torch.cuda.is_available() or torch.version.hip:
        raise SetupError(
            "calibrate measures a real NVIDIA GPU, and PyTorch finds none here. Run it on a "
            "machine with the card, or write the card file by hand from its data sheet"
        )
    if is_virtual() and not _has_predicted_clock():
        raise SetupError(
            "calibrate measures a real GPU, and this is a virtual one: run it by itself, not under "
            "`gputwin run`. With `gputwin run --dry --time`, it can be tried out"
        )
    own, (free, total), remarks = torch.cuda.get_device_properties(0), torch.cuda.mem_get_info(), []
    if free < _NEEDED:
        raise SetupError(
            f"calibrate needs {format_size(_NEEDED)} of the GPU, and {format_size(free)} is free"
        )
    known = [pair for pair in CAPABILITIES if pair[0] == own.major and pair[1] <= own.minor]
    if not known:
        raise SetupError(f"gputwin knows no card of compute capability {own.major}.{own.minor}")
    if known[-1] != (own.major, own.minor):
        remarks.append(f"Its capability is {own.major}.{own.minor}. This is the nearest known one.")
    facts = {
        "name": own.name,
        "memory": total,
        "overhead": total - free,
        "capability": "{}.{}".format(*known[-1]),
        "multiprocessors": own.multi_processor_count,
        "l2_cache": own.L2_cache_size,
        "clock_mhz": own.clock_rate // 1000,
        "bandwidth_gbs": round(own.memory_clock_rate * own.memory_bus_width / 4e6, 1),
    }
    if total - free > _LARGEST_CONTEXT:
        del facts["overhead"]
        remarks.append("Another process was using the GPU, which may have slowed the measurements.")
    return facts, remarks


def _has_predicted_clock() -> bool:
    from gputwin._runtime.runtime import RUNTIME

    schedule = RUNTIME.session().monitor.schedule
    return bool(OPTIONS.dry and schedule and schedule.clock)


def measure(announce: Callable[[str], object]) -> Timings:
    torch = import_torch()
    torch.set_float32_matmul_precision("highest")
    try:
        kernels: list[tuple[Kernel, float]] = []
        for kernel, actions, seconds in _cases():
            if len(kernels) % 10 == 0:
                announce(f"timing kernels, with {len(kernels)} done")
            kernels.append((kernel, _on_gpu(actions, seconds)))
        kernels.append(_upload())
        return Timings(kernels, *_on_host())
    except RuntimeError as error:
        raise SetupError(f"the GPU failed while it was timed: {error}") from error


def _cases() -> Iterator[tuple[Kernel, Sequence[Action], float]]:
    torch = import_torch()
    for count in 256, 1 << 25, 1 << 26:
        x, y, out = (torch.randn(count, device="cuda") for _ in range(3))
        adding = functools.partial(torch.add, x, y, out=out)
        yield MemoryBound(8 * count, 4 * count, elements=count), [adding], 20 * _SHORT
    del x, y, out, adding
    for dtype, shapes in ("float16", _HALF_SHAPES), ("float32", _FLOAT32_SHAPES):
        for m, n, k in shapes:
            # A model's weights are seldom in the cache, so small matrices take turns.
            copies = min(math.ceil(256 * MIB / (2 * (m + n) * k)), 6)
            new = functools.partial(torch.randn, device="cuda", dtype=getattr(torch, dtype))
            out, kernel = new(m, n), Product(1, m, n, k, dtype)
            products = [
                functools.partial(torch.mm, new(m, k), new(n, k).T, out=out) for _ in range(copies)
            ]
            yield kernel, products, _LONG if kernel.flops > _LONG_PRODUCT else _SHORT
            products.clear()


def _between_events(action: Action, count: int) -> float:
    cuda = import_torch().cuda
    start, end = (cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(count):
        action()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def _on_gpu(actions: Sequence[Action], seconds: float) -> float:
    """A graph runs them, so that the host has no part in the time. The median of three counts."""
    cuda = import_torch().cuda
    stream, graph = _side_stream(), cuda.CUDAGraph()
    cuda.synchronize()
    with cuda.stream(stream):
        actions[0]()  # cuBLAS cannot start up inside a capture.
        rounds = min(math.ceil(1e-3 / len(actions) / _between_events(actions[0], 1)), 30)
    with cuda.graph(graph, stream=stream):
        for action in [*actions] * rounds:
            action()
    replays = min(math.ceil(seconds / 3 / _between_events(graph.replay, 1)), _MOST_REPLAYS)
    times = sorted(_between_events(graph.replay, replays) for _ in range(3))
    return times[1] / rounds / len(actions)


@functools.cache
def _side_stream() -> Any:
    return import_torch().cuda.Stream()


def _upload() -> tuple[Kernel, float]:
    torch, size = import_torch(), 128 * MIB
    source = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    copy = functools.partial(torch.empty_like(source, device="cuda").copy_, source, True)
    copy()
    return HostCopy(size, upload=True, pinned=True), _between_events(copy, 10)


def _on_host() -> tuple[list[Kernel], float]:
    """Layers so small that the GPU waits for the host, with autograd recording them."""
    torch, width = import_torch(), 8
    layers = torch.nn.Linear(width, width), torch.nn.LayerNorm(width), torch.nn.GELU()
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(width, width, device="cuda")
    size = x.nbytes
    calls: list[Kernel] = [
        Product(1, width, width, width, "float32"),
        RowWise(size, size, "layer_norm", width, width),
        MemoryBound(size, size),
    ]
    return calls, sorted(_between_events(lambda: model(x), 200) for _ in range(5))[2]

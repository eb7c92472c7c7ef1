"""The cache of pinned host memory. Callers hold the gate."""

import time
from typing import Any

from gputwin._drivers.protocol import Driver
from gputwin._runtime.allocator.fences import Fences, StreamIds
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.settings import Settings
from gputwin._runtime.allocator.stats import Stat


class HostBlock:
    def __init__(self, device: int, address: int, size: int) -> None:
        self.device = device  # Whose context made it. Every device can use it.
        self.address = address
        self.size = size
        self.streams: set[tuple[int, int]] = set()
        self.events = 0


class Durations:
    """Microseconds spent in one kind of driver call."""

    def __init__(self) -> None:
        self.total = self.count = self.longest = self.shortest = 0

    def add(self, started: int) -> None:
        duration = (time.perf_counter_ns() - started) // 1000
        self.total += duration
        self.count += 1
        self.longest = max(self.longest, duration)
        self.shortest = min(self.shortest or duration, duration)

    def as_dict(self) -> dict[str, int]:
        mean = self.total // self.count if self.count else 0
        extremes = {"max": self.longest, "min": self.shortest}
        return {"total": self.total, "count": self.count, "avg": mean, **extremes}


class PinnedAllocator:
    def __init__(self, driver: Driver, settings: Settings, ids: StreamIds) -> None:
        self.driver = driver
        self.settings = settings
        self.live: dict[int, HostBlock] = {}
        self._cached: dict[int, list[HostBlock]] = {}
        self._fences: Fences[HostBlock] = Fences(driver, ids)
        self._held = Stat(), Stat()  # Blocks and bytes taken from the driver,
        # and those that cannot be reused yet. PyTorch counts these for each power of two.
        self._active: dict[int, tuple[Stat, Stat]] = {}
        self._allocating = Durations()
        self._freeing = Durations()

    def allocate(self, device: int, request: int, may_poll: bool) -> int:
        GATE.hold_signals()
        if may_poll:
            self._fences.poll(self._pass_fence)
        settings = self.settings
        exact = request > min(settings.pinned_max_round, settings.pinned_max_cached)
        size = request if exact else 1 << (request - 1).bit_length()
        cached = self._cached.get(size)
        if cached:
            block = cached.pop()
        else:
            started = time.perf_counter_ns()
            block = HostBlock(device, self.driver.host_alloc(device, size), size)
            self._allocating.add(started)
            _count(self._held, block, 1)
        _count(self._active_like(block), block, 1)
        self.live[block.address] = block
        return block.address

    def free(self, block: HostBlock) -> None:
        GATE.hold_signals()
        while block.streams:
            device, stream = block.streams.pop()
            self._fences.add(block, device, stream)
            block.events += 1
        del self.live[block.address]
        if not block.events:
            if self.settings.behaviour.counts_pinned_frees:
                _count(self._active_like(block), block, -1)
            self._cache(block)

    def block_at(self, address: int) -> HostBlock | None:
        """The address may be anywhere in a block."""
        for block in [self.live[address]] if address in self.live else list(self.live.values()):
            if block.address <= address < block.address + block.size:
                return block
        return None

    def empty_cache(self) -> None:
        GATE.hold_signals()
        self._fences.poll(self._pass_fence)
        for blocks in self._cached.values():
            while blocks:
                self._release(blocks[-1])
                blocks.pop()

    def stats(self) -> dict[str, Any]:
        return {
            "num_host_alloc": self._allocating.count,
            "num_host_free": self._freeing.count,
            "allocations": self._held[0].as_dict(),
            "allocated_bytes": self._held[1].as_dict(),
            "active_requests": _sum([blocks for blocks, _ in self._active.values()]),
            "active_bytes": _sum([size for _, size in self._active.values()]),
            "host_alloc_time": self._allocating.as_dict(),
            "host_free_time": self._freeing.as_dict(),
        }

    def reset_peaks(self) -> None:
        for stat in self._every_stat():
            stat.reset_peak()
        for durations in self._allocating, self._freeing:
            durations.longest = durations.shortest = 0

    def reset_accumulated(self) -> None:
        for stat in self._every_stat():
            stat.reset_accumulated()
        for durations in self._allocating, self._freeing:
            durations.total = durations.count = 0

    def _pass_fence(self, block: HostBlock) -> None:
        block.events -= 1
        if not block.events:
            blocks, size = self._active_like(block)
            blocks.add(-1)
            # CachingHostAllocatorImpl::process_events subtracted its "any size" argument, -1.
            size.subtract(block.size if self.settings.behaviour.counts_pinned_frees else -1)
            self._cache(block)

    def _active_like(self, block: HostBlock) -> tuple[Stat, Stat]:
        return self._active.setdefault((block.size - 1).bit_length(), (Stat(), Stat()))

    def _every_stat(self) -> list[Stat]:
        return [stat for pair in (self._held, *self._active.values()) for stat in pair]

    def _cache(self, block: HostBlock) -> None:
        if block.size > self.settings.pinned_max_cached:
            self._release(block)
        else:
            self._cached.setdefault(block.size, []).append(block)

    def _release(self, block: HostBlock) -> None:
        started = time.perf_counter_ns()
        self.driver.host_free(block.device, block.address)
        self._freeing.add(started)
        _count(self._held, block, -1)


def _sum(stats: list[Stat]) -> dict[str, int]:
    """The peaks are added too, as in PyTorch."""
    parts = [stat.as_dict() for stat in stats]
    return {key: sum([part[key] for part in parts]) for key in Stat().as_dict()}


def _count(stats: tuple[Stat, Stat], block: HostBlock, sign: int) -> None:
    stats[0].add(sign)
    stats[1].add(block.size if sign > 0 else -block.size)

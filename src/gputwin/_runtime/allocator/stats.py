"""The counters behind `memory_stats()`."""

from typing import Any


class Stat:
    def __init__(self) -> None:
        self.current = 0
        self.peak = 0
        self.allocated = 0
        self.freed = 0

    def add(self, amount: int) -> None:
        self.current += amount
        if amount < 0:
            self.freed -= amount
        else:
            self.allocated += amount
            if self.current > self.peak:
                self.peak = self.current

    def subtract(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_accumulated(self) -> None:
        self.allocated = self.freed = 0

    def as_dict(self) -> dict[str, int]:
        return {
            "current": self.current,
            "peak": self.peak,
            "allocated": self.allocated,
            "freed": self.freed,
        }


class PoolStat:
    """One quantity, counted in all and for each size class."""

    def __init__(self) -> None:
        self.all = Stat()
        self.small = Stat()
        self.large = Stat()

    def add(self, small: bool, amount: int) -> None:
        self.all.add(amount)
        (self.small if small else self.large).add(amount)

    def as_dict(self) -> dict[str, dict[str, int]]:
        return {
            "all": self.all.as_dict(),
            "small_pool": self.small.as_dict(),
            "large_pool": self.large.as_dict(),
        }


class DeviceStats:
    def __init__(self) -> None:
        self.allocation = PoolStat()
        self.segment = PoolStat()
        self.active = PoolStat()
        self.inactive_split = PoolStat()
        self.allocated_bytes = PoolStat()
        self.reserved_bytes = PoolStat()
        self.active_bytes = PoolStat()
        self.inactive_split_bytes = PoolStat()
        self.requested_bytes = PoolStat()
        self.reserved_by_pool: dict[tuple[int, int], PoolStat] = {}
        self.oversize_allocations = Stat()
        self.oversize_segments = Stat()
        self.counts = dict.fromkeys(
            (
                "num_alloc_retries",
                "num_ooms",
                "num_sync_all_streams",
                "num_device_alloc",
                "num_device_free",
                "num_oom_rejections",
            ),
            0,
        )

    def reset_peaks(self) -> None:
        for stat in self._every_stat():
            stat.reset_peak()

    def reset_accumulated(self) -> None:
        for stat in self._every_stat():
            stat.reset_accumulated()
        self.counts = dict.fromkeys(self.counts, 0)

    def as_dict(self, max_split_size: int) -> dict[str, Any]:
        return {
            **self.counts,
            "max_split_size": max_split_size,
            **{name: stat.as_dict() for name, stat in self._pool_stats().items()},
            "reserved_bytes_by_private_pools": {
                pool: stat.as_dict() for pool, stat in self.reserved_by_pool.items()
            },
            "oversize_allocations": self.oversize_allocations.as_dict(),
            "oversize_segments": self.oversize_segments.as_dict(),
        }

    def _pool_stats(self) -> dict[str, PoolStat]:
        return {
            "allocation": self.allocation,
            "segment": self.segment,
            "active": self.active,
            "inactive_split": self.inactive_split,
            "allocated_bytes": self.allocated_bytes,
            "reserved_bytes": self.reserved_bytes,
            "active_bytes": self.active_bytes,
            "inactive_split_bytes": self.inactive_split_bytes,
            "requested_bytes": self.requested_bytes,
        }

    def _every_stat(self) -> list[Stat]:
        stats = [self.oversize_allocations, self.oversize_segments]
        for group in [*self._pool_stats().values(), *self.reserved_by_pool.values()]:
            stats += [group.all, group.small, group.large]
        return stats

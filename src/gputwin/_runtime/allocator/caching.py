"""The allocators of all devices and of the host, behind the gate.

Frees are only queued, since they come from destructors: on any thread, at any moment, even inside
the allocator. The queue is emptied before anything else is done, so no reading sees it.
"""

from collections.abc import Callable
from typing import Any, Final, TypeVar

from gputwin._drivers.protocol import Driver
from gputwin._runtime.allocator import snapshot
from gputwin._runtime.allocator.behaviour import without_missing_keys
from gputwin._runtime.allocator.blocks import Block, PoolId
from gputwin._runtime.allocator.device import DeviceAllocator, Route
from gputwin._runtime.allocator.fences import StreamIds
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.history import History
from gputwin._runtime.allocator.ledger import DeviceLedger
from gputwin._runtime.allocator.pinned import HostBlock, PinnedAllocator
from gputwin._runtime.allocator.settings import Settings, shown
from gputwin._runtime.errors import OutOfMemoryError

T = TypeVar("T")
_EXABYTE: Final = 1 << 60
_FEW_SHARED: Final = 64  # With more, asking after them all at each free would be slow.


class CachingAllocator:
    def __init__(
        self, driver: Driver, settings: Settings, open_ledger: Callable[[int], DeviceLedger]
    ) -> None:
        self.settings = settings
        self.freed: list[int] = []  # Append an address to free it.
        self.fetch_freed: Callable[[], object] | None = None  # Adds those of a native queue.
        self.on_growth: Callable[[], object] | None = None
        self.on_free: Callable[[int], object] | None = None  # For an `Allocation`'s, as it happens.
        self.stream_ids: StreamIds = {}
        self.history = History()
        self._driver = driver
        self._open_ledger = open_ledger
        self._devices: list[DeviceAllocator | None] = [None] * driver.device_count()
        self._pinned = PinnedAllocator(driver, settings, self.stream_ids)
        self._live: dict[int, Block] = {}
        self._emptyings = 0  # They count for devices that have not been used yet, too.
        self.collect_ipc: Callable[[], object] | None = None  # It calls `release_from_ipc`.
        self._ipc_users: dict[int, int] = {}  # By block, how many times it has been sent.
        self._limbo: set[int] = set()  # Those of them that have been freed.
        self._captures = 0
        self._held: list[int] = []  # Pinned blocks that were freed in a capture.

    def allocate(self, device: int, size: int, stream: int, site: int = 0, context: int = 0) -> int:
        """Memory for use on a stream of a valid device. Nothing (0) for a size of 0."""
        if size == 0:
            return 0
        if size >= _EXABYTE:
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate more than 1EB memory.")
        address = 0
        try:
            GATE.enter()
            try:
                if self.freed:
                    self._settle()
                block = self._device(device).allocate(size, stream, site, context)
                address = block.address
                self._live[address] = block
            finally:
                GATE.leave()
            growth = self.history.growth
            if growth is not None and growth.due and self.on_growth is not None:
                self.on_growth()
        except BaseException:
            if address:  # A postponed signal has raised, so the caller will never own the block.
                self.freed.append(address)
            raise
        return address

    def allocate_pinned(self, device: int, size: int) -> int:
        made: list[int] = []
        try:
            if size:
                self._guarded(
                    lambda: made.append(self._pinned.allocate(device, size, not self._captures))
                )
        except BaseException:
            self.freed += made
            raise
        return made[0] if made else 0

    def free_checked(self, address: int) -> None:
        """Free an address that comes from a user."""
        if not address:
            return
        self._fetch()
        GATE.enter()
        try:
            self._settle()
            if address not in self._live:
                raise RuntimeError(f"invalid device pointer: {address:#x}")
            self.freed.append(address)
            self._settle()
        finally:
            GATE.leave()

    def settle(self) -> None:
        """Carry out queued frees, whose events must be recorded before a stream gets busier."""
        self._fetch()
        if self.freed:
            self._guarded(lambda: None)

    def record_stream(self, address: int, device: int, stream: int) -> None:
        """Once freed, the block waits for this stream. Others' memory is passed over."""
        self._guarded(lambda: self._record_stream(address, device, stream))

    def mark_phase(self, phase: int, step: int) -> None:
        """Tell the devices' journals that a phase of a training step begins."""
        self._guarded(lambda: self._mark_phase(phase, step))

    def empty_cache(self) -> None:
        self._guarded(self._empty_cache)

    def stats(self, device: int) -> dict[str, Any]:
        limit = shown(self.settings.max_split_size)
        stats = self._guarded(lambda: self._device(device).stats.as_dict(limit))
        return without_missing_keys(stats, self.settings.behaviour)

    def reset_peaks(self, device: int) -> None:
        self._guarded(lambda: self._device(device).stats.reset_peaks())

    def reset_accumulated(self, device: int) -> None:
        self._guarded(lambda: self._device(device).stats.reset_accumulated())

    def set_fraction(self, device: int, fraction: float) -> None:
        if not 0 <= fraction <= 1:
            raise RuntimeError(f"invalid fraction:{fraction}. Please set within [0, 1].")
        self._guarded(lambda: self._device(device).set_fraction(fraction))

    def fraction(self, device: int) -> float:
        allocator = self._guarded(lambda: self._device(device))
        return allocator.limit / allocator.segments.capacity if allocator.limit >= 0 else 1.0

    def segments(self) -> list[dict[str, Any]]:
        return self._guarded(self._segments)

    def snapshot(self) -> dict[str, Any]:
        return self._guarded(self._snapshot)

    def record_history(
        self, length: int | None, stacks: int, clear: bool, skipped: list[str]
    ) -> None:
        """Keep so many events, or none. `stacks` is 1 for live blocks, and 2 for events too."""
        self._guarded(lambda: self._record_history(length, stacks, clear, skipped))

    def empty_pinned_cache(self) -> None:
        if not self._captures:
            self._guarded(self._pinned.empty_cache)

    def pinned_stats(self) -> dict[str, Any]:
        return self._guarded(self._pinned.stats)

    def reset_pinned_peaks(self) -> None:
        self._guarded(self._pinned.reset_peaks)

    def reset_pinned_accumulated(self) -> None:
        self._guarded(self._pinned.reset_accumulated)

    def create_pool(self, device: int, id: PoolId, use_on_oom: bool, no_split: bool) -> None:
        pool = self._guarded(lambda: self._device(device).retain_pool(id))
        pool.use_on_oom, pool.no_split = use_on_oom, no_split

    def pool_users(self, device: int, id: PoolId) -> int:
        return self._guarded(lambda: self._device(device).pools[id].users)

    def begin_pool(self, device: int, id: PoolId, accepts: Callable[[int], bool]) -> None:
        """Send allocations to a pool, which gains a user, until `end_pool`."""
        self._guarded(lambda: self._begin_pool(self._device(device), id, accepts))

    def end_pool(self, device: int, id: PoolId) -> None:
        self._guarded(lambda: self._end_pool(self._device(device), id))

    def begin_capture(self, device: int, id: PoolId, accepts: Callable[[int], bool]) -> None:
        """As `begin_pool`, and nothing that waits or polls is done until `end_capture`."""
        self._guarded(lambda: self._begin_capture(self._device(device), id, accepts))

    def end_capture(self, device: int, id: PoolId) -> None:
        self._guarded(lambda: self._end_capture(self._device(device), id))

    def retain_for_ipc(self, address: int) -> None:
        """Put off a block's free until `release_from_ipc`."""
        with GATE:
            self._ipc_users[address] = self._ipc_users.get(address, 0) + 1

    def release_from_ipc(self, address: int) -> None:
        with GATE:
            self._ipc_users[address] -= 1
            if not self._ipc_users[address]:
                del self._ipc_users[address]
                if address in self._limbo:
                    self._limbo.remove(address)
                    self.freed.append(address)

    def block_at(self, address: int) -> Block | None:
        """The live block that begins there. Frees that are still queued do not count."""
        return self._live.get(address)

    def blocks(self) -> list[Block]:
        return self._guarded(lambda: list(self._live.values()))

    def live_ranges(self) -> list[tuple[int, int]]:
        """The start and end of each live allocation, on a device or pinned."""
        pinned = [
            (block.address, block.address + block.size) for block in self._pinned.live.values()
        ]
        return [
            (block.address, block.address + block.requested) for block in self.blocks()
        ] + pinned

    def pool_blocks(self, device: int, id: PoolId) -> list[tuple[int, int, int]]:
        """The address, size and requested size of each live block of a pool."""
        return [(b.address, b.size, b.requested) for b in self.blocks() if _is_in(b, device, id)]

    def restore_pool(self, device: int, id: PoolId, blocks: list[tuple[int, int, int]]) -> None:
        """Make these a pool's only live blocks, as PyTorch's `setCheckpointPoolState` does."""
        self._guarded(lambda: self._restore_pool(device, id, blocks))

    def owns_pinned(self, address: int) -> bool:
        return self._pinned.block_at(address) is not None

    def take_watermarks(self) -> dict[int, tuple[int, int]]:
        """For each device in use: the most allocated since the last call, and what is now."""
        return self._guarded(self._take_watermarks)

    def release_pool(self, device: int, id: PoolId, empty: bool = False) -> None:
        self._guarded(lambda: self._release_pool(self._device(device), id, empty))

    def _guarded(self, action: Callable[[], T]) -> T:
        self._fetch()
        GATE.enter()
        try:
            self._settle()
            return action()
        finally:
            GATE.leave()

    def _fetch(self) -> None:
        if self.fetch_freed is not None:
            self.fetch_freed()

    def _settle(self) -> None:
        freed: list[Any] = self.freed  # As an `int`, each would be unboxed and boxed again.
        done = 0
        try:
            while done < len(freed):
                address = freed[done]
                block = self._live.get(address)
                if self._ipc_users and address in self._ipc_users:
                    self._limbo.add(address)
                    if len(self._ipc_users) <= _FEW_SHARED:
                        self._collect()
                elif block is not None:
                    self._device(block.segment.device).free(block)
                    del self._live[address]
                elif self._captures:
                    self._held.append(address)
                elif address in self._pinned.live:
                    self._free_pinned(self._pinned.live[address])
                done += 1
        finally:
            del freed[:done]

    def _collect(self) -> None:
        if self._limbo and self.collect_ipc is not None:
            GATE.hold_signals()
            self.collect_ipc()

    def _reclaim(self) -> bool:
        """As in PyTorch, a cache miss is the moment to look for blocks that others have let go."""
        self._collect()
        returned = bool(self.freed)
        self._settle()
        return returned

    def _free_pinned(self, block: HostBlock) -> None:
        GATE.hold_signals()
        if self.history.observer is not None:
            self.history.observer.unpinned(block.address, block.size)
        self._pinned.free(block)

    def _take_watermarks(self) -> dict[int, tuple[int, int]]:
        marks = {}
        for index, allocator in enumerate(self._devices):
            if allocator is not None:
                now = allocator.stats.allocated_bytes.all.current
                marks[index], allocator.watermark = (allocator.watermark, now), now
        return marks

    def _device(self, device: int) -> DeviceAllocator:
        allocator = self._devices[device]
        if allocator is None:
            GATE.hold_signals()
            ledger = self._open_ledger(device)
            allocator = DeviceAllocator(
                self._driver, device, self.settings, self.stream_ids, ledger, self.history
            )
            allocator.stats.counts["num_sync_all_streams"] = self._emptyings
            allocator.on_miss = self._reclaim
            self._devices[device] = allocator
        return allocator

    def _record_stream(self, address: int, device: int, stream: int) -> None:
        block, user = self._live.get(address), (device, stream)
        if block is not None:
            if user != (block.segment.device, block.segment.home.stream):
                block.streams = _including(block.streams, user)
                if self._device(block.segment.device).may_not_wait():
                    block.captured_streams = _including(block.captured_streams, user)
        elif host_block := self._pinned.block_at(address):
            host_block.streams.add(user)

    def _mark_phase(self, phase: int, step: int) -> None:
        for allocator in self._devices:
            if allocator is not None:
                allocator.mark_phase(phase, step)

    def _empty_cache(self) -> None:
        self._emptyings += 1
        for allocator in self._devices:
            if allocator is not None:
                allocator.begin_call()
                allocator.empty_cache()

    def _segments(self) -> list[dict[str, Any]]:
        return [
            entry
            for allocator in self._devices
            if allocator is not None
            for _, segment in sorted(allocator.segments.by_address.items())
            for entry in snapshot.describe(
                segment, self.history.block_stacks, self.settings.behaviour
            )
        ]

    def _snapshot(self) -> dict[str, Any]:
        traces = [allocator.log.trace() if allocator else [] for allocator in self._devices]
        return snapshot.describe_all(self._segments(), traces, self.settings)

    def _record_history(
        self, length: int | None, stacks: int, clear: bool, skipped: list[str]
    ) -> None:
        history, enabled = self.history, length is not None
        history.enabled, history.length, history.skipped = enabled, length or 0, skipped
        history.block_stacks, history.trace_stacks = enabled and stacks > 0, stacks > 1
        for allocator in self._devices:
            if allocator is not None and (clear or not enabled):
                allocator.log.entries.clear()

    def _begin_pool(
        self, allocator: DeviceAllocator, id: PoolId, accepts: Callable[[int], bool]
    ) -> None:
        if any([route.pool.id == id for route in allocator.routes]):  # noqa: C419
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        allocator.routes.append(Route(allocator.retain_pool(id), accepts))

    def _end_pool(self, allocator: DeviceAllocator, id: PoolId) -> None:
        others = [route for route in allocator.routes if route.pool.id != id]
        if len(others) == len(allocator.routes):
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        allocator.routes = others

    def _begin_capture(
        self, allocator: DeviceAllocator, id: PoolId, accepts: Callable[[int], bool]
    ) -> None:
        self._begin_pool(allocator, id, accepts)
        allocator.pools[id].for_graphs = True
        allocator.captures += 1
        self._captures += 1

    def _end_capture(self, allocator: DeviceAllocator, id: PoolId) -> None:
        self._end_pool(allocator, id)
        allocator.captures -= 1
        self._captures -= 1
        self.freed += self._held
        self._held = []

    def _restore_pool(self, device: int, id: PoolId, blocks: list[tuple[int, int, int]]) -> None:
        GATE.hold_signals()
        self.freed += [a for a, block in self._live.items() if _is_in(block, device, id)]
        self._settle()
        allocator = self._device(device)
        allocator.begin_call()
        allocator.wait_for(allocator.pools[id])
        for address, size, request in blocks:
            free = allocator.pools[id].free_block_around(address, size)
            if free is None:
                raise RuntimeError(f"the pool no longer has the checkpoint's block {address:#x}")
            self._live[address] = allocator.place(free, address, size, request)

    def _release_pool(self, allocator: DeviceAllocator, id: PoolId, empty: bool) -> None:
        pool = allocator.pools.get(id)
        if pool is None or not pool.users:
            raise RuntimeError(f"there is no memory pool {id} to release")
        pool.users -= 1
        if empty:
            pool.use_on_oom = False
            allocator.empty_pool(pool)


def _is_in(block: Block, device: int, id: PoolId) -> bool:
    return block.segment.device == device and block.segment.home.owner.pool.id == id


def _including(users: list[tuple[int, int]] | None, user: tuple[int, int]) -> list[tuple[int, int]]:
    if users is None:
        return [user]
    return users if user in users else [*users, user]

"""Giving a trace's requests to the allocator again, on a device that only hands out addresses."""

import bisect
from collections.abc import Callable, Iterator
from typing import cast

from gputwin._analysis.playback import Playback
from gputwin._analysis.trace import parse_settings
from gputwin._drivers.protocol import DeviceProperties, Driver, DriverError, Status
from gputwin._drivers.virtual.machine import Machine
from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.behaviour import Behaviour, TieBreak
from gputwin._runtime.allocator.blocks import Block, FreeList, Pool
from gputwin._runtime.allocator.device import DeviceAllocator, Route
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.history import History
from gputwin._runtime.allocator.ledger import DeviceLedger
from gputwin._runtime.allocator.settings import SMALL_LIMIT, SMALL_SEGMENT
from gputwin._runtime.errors import OutOfMemoryError

BOUNDLESS = 1 << 42
_BATCH = 20_000
Advance = Callable[[int], None]  # It gets the number of further rows that are done.


class TooCostly(Exception):
    """A replay took more steps than its trace allows, as a few events of huge sizes can make it.

    A step is a page that is mapped, or a pool or an expandable segment that is searched.
    """


class AddressDriver:
    """As much of a driver as an allocator needs when no stream is ever busy."""

    def __init__(self, capacity: int, steps: int) -> None:
        self.capacity = capacity
        self.expandable: set[int] = set()  # The addresses of such segments.
        self._steps = steps
        self.used = 0
        self.offer = 0  # The address that the next call should give, if it is not taken.
        self._sizes: dict[int, int] = {}
        self._fresh = 1 << 52

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise TooCostly

    def properties(self, device: int) -> DeviceProperties:
        return Machine.build().properties(0)._replace(total_memory=self.capacity)

    def process_memory(self, device: int) -> dict[int, int]:
        return {}

    def mem_info(self, device: int) -> tuple[int, int]:
        return max(self.capacity - self.used, 0), self.capacity

    def mem_alloc(self, device: int, size: int) -> int:
        self.mem_map(device, 0, size)
        return self._take(size)

    def mem_free(self, device: int, address: int) -> None:
        self.used -= self._sizes.pop(address)

    def address_reserve(self, device: int, size: int) -> int:
        self.expandable.add(address := self._take(size))
        return address

    def _take(self, size: int) -> int:
        address, self.offer = self.offer, 0
        if not address or address in self._sizes:
            address, self._fresh = self._fresh, self._fresh + size
        self._sizes[address] = size
        return address

    def address_free(self, device: int, address: int, size: int) -> None:
        del self._sizes[address]
        self.expandable.remove(address)

    def mem_map(self, device: int, address: int, size: int) -> None:
        self.spend(1)
        if self.used + size > self.capacity:
            raise DriverError(Status.OUT_OF_MEMORY)
        self.used += size

    def mem_unmap(self, device: int, address: int, size: int) -> None:
        self.used -= size

    def stream_synchronize(self, device: int, stream: int) -> None:
        """A block comes back when the trace says that it did, so there is nothing to wait for."""


class Replayer:
    def __init__(
        self,
        playback: Playback,
        settings: str,
        capacity: int,
        tie_break: TieBreak = TieBreak.OLDER_SEGMENT,
    ) -> None:
        self.rows, self.start = playback.trace.rows, playback.trace.start
        self.driver = AddressDriver(capacity, playback.trace.most_steps)
        driver = cast(Driver, self.driver)
        parsed = parse_settings(settings)
        parsed.behaviour = Behaviour(tie_break=tie_break)
        self.allocator = DeviceAllocator(driver, 0, parsed, {}, DeviceLedger(), History())
        self.blocks: dict[int, Block] = {}  # By their recorded address.
        self.lives = iter(playback.lives)

    def indices(self, first: int, advance: Advance) -> Iterator[range]:
        for start in range(first, len(self.rows), _BATCH):
            batch = range(start, min(start + _BATCH, len(self.rows)))
            yield batch
            advance(len(batch))

    def pool(self, number: int) -> Pool:
        id = events.unpack_pool(number)
        if not number:
            return self.allocator.default_pool
        return self.allocator.pools.get(id) or self.allocator.retain_pool(id)

    def allocate(self) -> bool:
        """Serve the next request. Is it where it was?"""
        life = next(self.lives)
        self.free(life.address)
        self.allocator.routes = [Route(self.pool(life.pool), lambda _: True)] if life.pool else []
        block = self.blocks[life.address] = self.allocator.allocate(
            max(life.requested, 1), life.stream
        )
        return block.address == life.address

    def serve(self, action: int, address: int) -> bool:
        """Carry out a row if it allocates or frees, and tell whether it does."""
        if action == events.ALLOC:
            self.allocate()
        elif action in (events.FREE, events.FREE_COMPLETED):
            self.free(address)
        else:
            return False
        return True

    def free(self, address: int) -> None:
        if block := self.blocks.pop(address, None):
            self.allocator.free(block)


def reproduce(playback: Playback, tie_break: TieBreak, advance: Advance) -> int:
    """How many recorded allocations land on their recorded address, from the recorded start."""
    replayer, same = Replayer(playback, playback.trace.settings, BOUNDLESS, tie_break), 0
    allocator = replayer.allocator
    allocator.set_fraction(1.0)
    with GATE:
        _restore(replayer, playback)
    for batch in replayer.indices(replayer.start, advance):
        with GATE:
            for action, address, *_ in replayer.rows[batch.start : batch.stop]:
                if action == events.ALLOC:
                    try:
                        same += replayer.allocate()
                    except OutOfMemoryError:
                        return same
                    replayer.driver.offer = 0
                elif action in (events.FREE, events.FREE_COMPLETED):
                    replayer.free(address)
                elif action in (events.SEGMENT_ALLOC, events.SEGMENT_MAP):
                    replayer.driver.offer = address
                elif action in (events.SEGMENT_FREE, events.SEGMENT_UNMAP):
                    _release_at(replayer, address)
    return same


def _release_at(replayer: Replayer, address: int) -> None:
    allocator, driver = replayer.allocator, replayer.driver
    segment = allocator.segments.by_address.get(address)
    if segment and not segment.page_size:
        found = [segment.first] if segment.first else []
    else:
        driver.spend(len(driver.expandable))
        found = [
            block
            for other in map(allocator.segments.by_address.__getitem__, driver.expandable)
            if other.address <= address < other.address + other.size
            for block in other.home.blocks()
        ]
    for block in found:
        if block.is_free() and block.address <= address < block.address + block.size:
            allocator.segments.release(block)
            return


def _restore(replayer: Replayer, playback: Playback) -> None:
    allocator, row = replayer.allocator, replayer.start - 1
    lives = sorted(playback.blocks_at(row), key=lambda life: life.address)
    addresses = [life.address for life in lives]
    replayer.lives = (life for life in playback.lives if life.born > row)
    for extent in playback.extents_at(row):
        inside = lives[
            bisect.bisect_left(addresses, extent.address) : bisect.bisect_left(
                addresses, extent.end
            )
        ]
        pool = replayer.pool(extent.pool)
        home: FreeList = (
            pool.small
            if is_small(extent.size, extent.expandable, [b.size for b in inside])
            else pool.large
        ).list_for(extent.stream)
        replayer.driver.offer = extent.address
        if extent.expandable:
            free = allocator.segments.map_at(home, extent.address, extent.size)
        else:
            free = allocator.segments.allocate(home, extent.size)
        if free:
            home.add(free)
        for life in inside:
            if (
                free
                and free.is_free()
                and free.address <= life.address
                and 0 < life.size <= free.address + free.size - life.address
            ):
                block = replayer.blocks[life.address] = allocator.place(
                    free, life.address, life.size, life.requested
                )
                free = block.next
    replayer.driver.offer = 0


def is_small(size: int, expandable: bool, blocks: list[int]) -> bool:
    """Events do not name a segment's size class, so it is told from its size or its blocks."""
    if not expandable:
        return size == SMALL_SEGMENT
    return blocks[0] <= SMALL_LIMIT if blocks else size % (10 * SMALL_SEGMENT) != 0


def emptying_rows(playback: Playback) -> set[int]:
    """Where the program emptied the cache, rather than the allocator when it was short.

    The allocator's own releases carry the stack of the allocation that follows them.
    """
    found: set[int] = set()
    rows = playback.trace.rows
    releasing = (events.SEGMENT_FREE, events.SEGMENT_UNMAP)
    next_stack = 0
    for index in reversed(range(1, len(rows))):
        action, _, _, _, _, stack, _ = rows[index]
        if action in (events.ALLOC, events.OOM):
            next_stack = stack
        elif (
            action in releasing
            and rows[index - 1][0] not in releasing
            and (not stack or stack != next_stack)
        ):
            found.add(index)
    return found

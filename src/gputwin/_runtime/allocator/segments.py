"""Getting memory from the driver and giving it back, as whole segments or page by page."""

from gputwin._drivers.protocol import Driver, DriverError, Status
from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.behaviour import TieBreak
from gputwin._runtime.allocator.blocks import Block, FreeList, Segment
from gputwin._runtime.allocator.history import Log
from gputwin._runtime.allocator.settings import SMALL_SEGMENT, Settings
from gputwin._runtime.allocator.stats import DeviceStats, PoolStat
from gputwin._units import round_up


class Segments:
    """All segments of one device. Blocks that it returns are free and in no list."""

    def __init__(
        self, driver: Driver, device: int, settings: Settings, stats: DeviceStats, log: Log
    ) -> None:
        self.driver = driver
        self.device = device
        self.settings = settings
        self.stats = stats
        self.capacity: int = driver.properties(device).total_memory
        self.by_address: dict[int, Segment] = {}
        self.log = log
        self.ranks_blocks = settings.behaviour.tie_break is TieBreak.OLDER_BLOCK
        self._ranks = 0

    def new_rank(self) -> int:
        if self.settings.behaviour.tie_break is not TieBreak.LOWER_ADDRESS:
            self._ranks += 1
        return self._ranks

    def allocate(self, home: FreeList, size: int) -> Block | None:
        """A new segment, or None if the device is full."""
        try:
            address = self.driver.mem_alloc(self.device, size)
        except DriverError as error:
            if error.error_code != Status.OUT_OF_MEMORY:
                raise
            return None
        block = self._add(home, address, size)
        self._count_segment(block, 1)
        return block

    def expand(self, home: FreeList, size: int) -> Block | None:
        """Map pages at the lowest place with room, or return None if the device is full."""
        block = self._room_for(home, size)
        if not block.mapped:
            grown = self._map(block, min(block.size, size))
            if grown is None:
                return None
            block = grown
        while block.size < size:
            hole = block.next
            assert hole is not None
            grown = self._map(hole, min(hole.size, size - block.size))
            if grown is None:
                return None
            block = grown
        home.remove(block)
        return block

    def map_at(self, home: FreeList, address: int, size: int) -> Block | None:
        """Map given addresses, to restore a recorded state. They must lie past all mapped ones."""
        holes = home.expandable[-1].holes if home.expandable else []
        hole = holes[-1] if holes else None
        if hole is None or not hole.address <= address <= hole.address + hole.size - size:
            hole = self._reserve(home, size)
        if hole.address < address:
            hole = hole.split(address - hole.address)
            hole.segment.holes.append(hole)
        block = self._map(hole, size)
        if block is not None:
            home.remove(block)
        return block

    def release(self, block: Block) -> None:
        """Give back what the driver will take of a free block: all, some pages, or nothing."""
        segment = block.segment
        if segment.page_size:
            self._unmap(block)
        elif not block.is_split():
            self.driver.mem_free(self.device, segment.address)
            segment.home.remove(block)
            self._forget(segment)
            self._count_segment(block, -1)

    def _add(self, home: FreeList, address: int, size: int) -> Block:
        segment = Segment(home, self.device, address, size)
        self.by_address[address] = segment
        home.owner.pool.segments += 1
        block = segment.first = Block(segment, address, size, self.new_rank())
        return block

    def _split(self, block: Block, size: int) -> Block:
        rest = block.split(size)
        if self.ranks_blocks:
            rest.rank = self.new_rank()
        return rest

    def _forget(self, segment: Segment) -> None:
        del self.by_address[segment.address]
        segment.home.owner.pool.segments -= 1
        segment.first = None

    def _count_segment(self, block: Block, sign: int) -> None:
        self.stats.segment.add(block.segment.small, sign)
        if block.size >= self.settings.max_split_size:
            self.stats.oversize_segments.add(sign)
        self._count_reserved(block.segment, block.address, sign * block.size)

    def _count_reserved(self, segment: Segment, address: int, change: int) -> None:
        if segment.page_size:
            action = events.SEGMENT_MAP if change > 0 else events.SEGMENT_UNMAP
        else:
            action = events.SEGMENT_ALLOC if change > 0 else events.SEGMENT_FREE
        self.log.note_segment(action, segment, address, abs(change))
        stats, pool = self.stats, segment.home.owner.pool.id
        stats.reserved_bytes.add(segment.small, change)
        stats.counts["num_device_alloc" if change > 0 else "num_device_free"] += 1
        if pool != (0, 0):
            stats.reserved_by_pool.setdefault(pool, PoolStat()).add(segment.small, change)

    def _room_for(self, home: FreeList, size: int) -> Block:
        """The start of the first run of free and unmapped blocks that is long enough."""
        for segment in home.expandable:
            for hole in segment.holes:
                before = hole.prev
                start = before if before is not None and before.is_free() else hole
                block: Block | None = start
                length = 0
                while block is not None and not block.active and length < size:
                    length, block = length + block.size, block.next
                if length >= size:
                    return start
        return self._reserve(home, size)

    def _reserve(self, home: FreeList, size: int) -> Block:
        page = SMALL_SEGMENT if home.owner.small else self.settings.large_segment_size
        # An eighth more than the device has, so that unmapped holes need not be filled first.
        span = round_up(max(self.capacity + self.capacity // 8, size), page)
        block = self._add(home, self.driver.address_reserve(self.device, span), span)
        block.mapped = False
        block.segment.page_size = page
        block.segment.holes.append(block)
        home.expandable.append(block.segment)
        return block

    def _map(self, hole: Block, size: int) -> Block | None:
        segment = hole.segment
        size = round_up(size, segment.page_size)
        end = hole.address
        try:
            while end < hole.address + size:
                self.driver.mem_map(self.device, end, segment.page_size)
                end += segment.page_size
        except DriverError as error:
            self._unmap_pages(segment, hole.address, end)
            if error.error_code != Status.OUT_OF_MEMORY:
                raise
            return None
        index = segment.holes.index(hole)
        segment.holes[index : index + 1] = [self._split(hole, size)] if size < hole.size else []
        hole.mapped = True
        block = hole.merge_with_free_neighbours()
        segment.home.add(block)
        self._count_reserved(segment, end - size, size)
        return block

    def _unmap(self, block: Block) -> None:
        segment, page = block.segment, block.segment.page_size
        start = segment.address + round_up(block.address - segment.address, page)
        end = segment.address + (block.address + block.size - segment.address) // page * page
        if start >= end:
            return
        self.driver.stream_synchronize(self.device, segment.home.stream)
        self._unmap_pages(segment, start, end)
        segment.home.remove(block)
        if block.address < start:
            head = block
            block = head.split(start - head.address)
            if self.ranks_blocks:
                head.rank = self.new_rank()
            segment.home.add(head)
        if end < block.address + block.size:
            segment.home.add(self._split(block, end - start))
        block.mapped = False
        before, after = block.prev, block.next
        if after is not None and not after.mapped:
            segment.holes.remove(after)
            block.absorb(after)
        if before is not None and not before.mapped:
            before.absorb(block)
            before.rank = block.rank
            block = before
        else:
            segment.holes = sorted([*segment.holes, block], key=lambda hole: hole.address)
        self._count_reserved(segment, start, start - end)
        if not block.is_split():
            self.driver.address_free(self.device, segment.address, segment.size)
            segment.home.expandable.remove(segment)
            self._forget(segment)

    def _unmap_pages(self, segment: Segment, start: int, end: int) -> None:
        for address in range(start, end, segment.page_size):
            self.driver.mem_unmap(self.device, address, segment.page_size)

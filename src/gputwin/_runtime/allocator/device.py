"""The caching policy of one device. Callers hold the gate."""

from collections.abc import Callable

from gputwin._drivers.protocol import Driver
from gputwin._runtime.allocator import events, oom, reclaim
from gputwin._runtime.allocator.blocks import Block, FreeList, Pool, PoolId
from gputwin._runtime.allocator.fences import Fences, StreamIds
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.history import History, Log
from gputwin._runtime.allocator.ledger import ALLOCATED, REQUESTED, DeviceLedger
from gputwin._runtime.allocator.segments import Segments
from gputwin._runtime.allocator.settings import MIN_BLOCK, SMALL_LIMIT, UNLIMITED, Settings
from gputwin._runtime.allocator.stats import DeviceStats


class Route:
    """Sends the allocations that a test accepts to a private pool. The test gets their stream."""

    def __init__(self, pool: Pool, accepts: Callable[[int], bool]) -> None:
        self.pool = pool
        self.accepts = accepts


class DeviceAllocator:
    def __init__(
        self,
        driver: Driver,
        device: int,
        settings: Settings,
        ids: StreamIds,
        ledger: DeviceLedger,
        history: History,
    ) -> None:
        self.settings = settings
        self.stats = DeviceStats()
        self.log = Log(history, ledger.journal)
        self.segments = Segments(driver, device, settings, self.stats, self.log)
        self.default_pool = Pool((0, 0))
        self.pools: dict[PoolId, Pool] = {}
        self.routes: list[Route] = []
        self.on_miss: Callable[[], bool] | None = None  # Whether it has freed anything.
        self.captures = 0
        self.watermark = 0  # The most allocated since somebody set this.
        self._held: list[Block] = []  # Freed in a capture, when no event can be recorded.
        self.limit = -1  # Bytes that may be reserved, when a memory fraction is in force.
        self._fences: Fences[Block] = Fences(driver, ids)
        self._ledger = ledger
        self._most_allocated = 0  # Unlike the peaks in `stats`, these are never reset.
        self._most_requested = 0
        self.set_fraction(settings.fraction)

    def set_fraction(self, fraction: float) -> None:
        self.limit = int(fraction * self.segments.capacity) if fraction < 1 else -1

    def may_not_wait(self) -> bool:
        """Whether events may be neither recorded nor polled, and the cache must be kept."""
        if self.settings.behaviour.pools_act_as_captures:
            return bool(self.routes)
        return self.captures > 0

    def allocate(self, request: int, stream: int, site: int = 0, context: int = 0) -> Block:
        self.begin_call(site, context)
        if (self._fences.count or self._held) and not self.may_not_wait():
            GATE.hold_signals()
            self._fence_held()
            self._fences.poll(self._pass_fence)
        size = self.settings.block_size(request)
        pool = self._pool_for(stream) if self.routes else self.default_pool
        home = (pool.small if size <= SMALL_LIMIT else pool.large).list_for(stream)
        block = self._take_cached(home, size)
        if block is None:
            GATE.hold_signals()
            if self.on_miss is not None and self.on_miss():
                block = self._take_cached(home, size)
            block = block or self._obtain(home, size, request)
        self._hand_out(block, size, request)
        return block

    def begin_call(self, site: int = 0, context: int = 0) -> None:
        log = self.log
        if log.is_on():
            log.begin_call(site, context)
            if log.journal is not None and log.journal.is_long():
                log.begin_part(self._most_allocated, list(self.segments.by_address.values()))

    def mark_phase(self, phase: int, step: int) -> None:
        self.log.note_phase(phase, step, self._most_allocated, self.segments.by_address)

    def place(self, block: Block, address: int, size: int, request: int) -> Block:
        """Hand out given bytes of a free block, to restore a recorded state."""
        home = block.segment.home
        home.remove(block)
        cuts = (block.address < address) + (address + size < block.address + block.size)
        if cuts and not block.segment.page_size:  # Each piece counts as split, and inactive.
            was_whole = not block.is_split()
            self.stats.inactive_split.add(block.segment.small, cuts + was_whole)
            self.stats.inactive_split_bytes.add(block.segment.small, block.size * was_whole)
        if block.address < address:
            head, block = block, block.split(address - block.address)
            home.add(head)
        if size < block.size:
            home.add(block.split(size))
        self._hand_out(block, size, request)
        return block

    def free(self, block: Block) -> None:
        """If a driver call fails, the block stays allocated, and freeing it again goes on."""
        if block.streams and self.may_not_wait():
            block.events += 1
            self._held.append(block)
        elif block.streams:
            self._fence(block)
        block.allocated = False
        self._count_allocated(block, -1)
        if self.log.is_on():
            self.log.note_block(events.FREE_REQUESTED if block.events else events.FREE, block)
        if not block.events:
            self._cache(block)

    def empty_cache(self) -> None:
        if self.captures:  # Giving memory back would wait for the device.
            return
        if not self.may_not_wait():
            self.wait_for(None)
            reclaim.release_pool(self.segments, self.default_pool)
        for pool in list(self.pools.values()):
            self._release_if_unused(pool)
        self._ledger.note_reserved(self.stats.reserved_bytes.all.current)

    def retain_pool(self, id: PoolId) -> Pool:
        if id in self.pools:
            self.pools[id].users += 1
        else:
            self.pools[id] = Pool(id)
        return self.pools[id]

    def empty_pool(self, pool: Pool) -> None:
        """Release a pool that has lost its last user now, not at the next `empty_cache`."""
        if not pool.users and not self.captures:
            self.begin_call()
            self.wait_for(pool)
            self._release_if_unused(pool)

    def _pool_for(self, stream: int) -> Pool:
        GATE.hold_signals()
        for route in reversed(self.routes):
            if route.accepts(stream):
                return route.pool
        return self.default_pool

    def _take_cached(self, home: FreeList, size: int) -> Block | None:
        """The best fit, unless it is too good a block to spend on this request."""
        settings = self.settings
        if self.limit >= 0 and settings.gc_threshold > 0:
            home.owner.searches += 1
        block = home.best_fit(size)
        if home.expandable:
            block = _prefer_bounded(home, block, settings.expandable)
        if block is None:
            return None
        if size < settings.max_split_size:
            if block.size >= settings.max_split_size:
                return None
        elif block.size >= size + settings.max_non_split_rounding:
            return None
        home.remove(block)
        return block

    def _obtain(self, home: FreeList, size: int, request: int) -> Block:
        """Find memory when the cache has none, by ever more drastic means."""
        settings, stats, segments = self.settings, self.stats, self.segments
        if self.limit >= 0 and settings.gc_threshold > 0 and not self.captures:
            excess = stats.reserved_bytes.all.current - int(settings.gc_threshold * self.limit)
            reclaim.collect_garbage(segments, self.default_pool.large, excess)
        wanted = settings.segment_size(size)
        ceiling = self.limit if self.limit >= 0 else segments.capacity
        if settings.throw_on_oom and stats.reserved_bytes.all.current + wanted > ceiling:
            stats.counts["num_oom_rejections"] += 1
            self._note_failure(home, size)
            raise oom.rejection(request)
        block = self._ask_driver(home, size)
        if block is None and not settings.behaviour.borrows_last:
            block = self._borrow(home, size)
        if block is None and settings.max_split_size != UNLIMITED and not self.captures:  # noqa: SIM102
            if reclaim.release_oversize(segments, home, size, settings.max_split_size):
                block = self._ask_driver(home, size)
        if block is None and not self.may_not_wait():
            self.empty_cache()
            stats.counts["num_alloc_retries"] += 1
            block = self._ask_driver(home, size)
        if block is None and settings.behaviour.borrows_last:
            block = self._borrow(home, size)
        if block is None:
            stats.counts["num_ooms"] += 1
            self._note_failure(home, size)
            raise oom.failure(segments, wanted, self.limit, self._cached_in_pools())
        return block

    def _note_failure(self, home: FreeList, size: int) -> None:
        self._ledger.note_out_of_memory()
        free: int = self.segments.driver.mem_info(self.segments.device)[0]
        room = self.stats.reserved_bytes.all.current + free
        room = min(room, self.limit) if self.limit >= 0 else room
        self.log.note(events.OOM, free, size, room, home, self.log.stack, self.log.context)

    def _ask_driver(self, home: FreeList, size: int) -> Block | None:
        wanted, reserved = self.settings.segment_size(size), self.stats.reserved_bytes.all
        if self.limit >= 0 and reserved.current + wanted > self.limit:
            return None
        if self.settings.expandable:
            block = self.segments.expand(home, size)
        else:
            block = self.segments.allocate(home, wanted)
        self._ledger.note_reserved(reserved.current)
        return block

    def _borrow(self, home: FreeList, size: int) -> Block | None:
        if home.owner.pool is not self.default_pool or self.settings.expandable:
            return None
        for pool in self.pools.values():
            if pool.use_on_oom:
                size_class = pool.small if home.owner.small else pool.large
                block = self._take_cached(size_class.list_for(home.stream), size)
                if block is not None:
                    return block
        return None

    def _hand_out(self, block: Block, size: int, request: int) -> None:
        segment, stats = block.segment, self.stats
        small, rest = segment.small, block.size - size
        if segment.home.owner.pool.no_split:
            splits = False
        elif small or self.settings.expandable:
            splits = rest >= MIN_BLOCK
        else:
            splits = rest > SMALL_LIMIT and size < self.settings.max_split_size
        if not segment.page_size:
            if block.is_split():
                stats.inactive_split_bytes.add(small, -size if splits else -block.size)
                if not splits:
                    stats.inactive_split.add(small, -1)
            elif splits:
                stats.inactive_split_bytes.add(small, rest)
                stats.inactive_split.add(small, 1)
        if splits:
            segment.home.add(block.split(size))
            if self.segments.ranks_blocks:
                block.rank = self.segments.new_rank()
        block.allocated = block.active = True
        block.requested = request
        self._count_allocated(block, 1)
        self._count_active(block, 1)
        block.stack = self.log.stack if self.log.is_on() else None
        if self.log.is_on():
            self.log.note_block(events.ALLOC, block)
        allocated, requested = stats.allocated_bytes.all.current, stats.requested_bytes.all.current
        self.watermark = max(self.watermark, allocated)
        if allocated > self._most_allocated:
            self._most_allocated = self._ledger.slots[ALLOCATED] = allocated
        if requested > self._most_requested:
            self._most_requested = self._ledger.slots[REQUESTED] = requested

    def _cache(self, block: Block) -> None:
        segment, before, after = block.segment, block.prev, block.next
        self._count_active(block, -1)
        block.active = False
        block.streams = block.captured_streams = None
        blocks, size = 0, block.size
        if before is not None and before.is_free():
            blocks -= 1
        if after is not None and after.is_free():
            blocks -= 1
        merged = block.merge_with_free_neighbours()
        segment.home.add(merged)
        if not segment.page_size:
            if merged.is_split():
                blocks += 1
            else:
                size -= merged.size
            self.stats.inactive_split.add(segment.small, blocks)
            self.stats.inactive_split_bytes.add(segment.small, size)

    def _count_allocated(self, block: Block, sign: int) -> None:
        stats, small = self.stats, block.segment.small
        stats.allocation.add(small, sign)
        stats.allocated_bytes.add(small, block.size if sign > 0 else -block.size)
        if block.size >= self.settings.max_split_size:
            stats.oversize_allocations.add(sign)

    def _count_active(self, block: Block, sign: int) -> None:
        stats, small = self.stats, block.segment.small
        stats.active.add(small, sign)
        stats.active_bytes.add(small, block.size if sign > 0 else -block.size)
        stats.requested_bytes.add(small, block.requested if sign > 0 else -block.requested)

    def _fence(self, block: Block) -> None:
        users, observer = block.streams, self.log.history.observer
        while users:
            GATE.hold_signals()
            device, stream = users.pop()
            self._fences.add(block, device, stream)
            block.events += 1
            if observer is not None:
                observer.fenced(block.address, block.size, device, stream)

    def _fence_held(self) -> None:
        """A graph has joined the streams that it used, so only other uses need an event."""
        while self._held:
            block = self._held[0]
            joined = block.captured_streams or []
            block.streams = [user for user in block.streams or [] if user not in joined]
            self._fence(block)
            self._pass_fence(self._held.pop(0))

    def _pass_fence(self, block: Block) -> None:
        block.events -= 1
        if not block.events:
            self.log.note_block(events.FREE_COMPLETED, block)
            self._cache(block)

    def wait_for(self, pool: Pool | None) -> None:
        GATE.hold_signals()
        self.stats.counts["num_sync_all_streams"] += 1
        self._fence_held()
        self._fences.wait(
            lambda block: pool is None or block.segment.home.owner.pool is pool, self._pass_fence
        )

    def _release_if_unused(self, pool: Pool) -> None:
        if not pool.users:
            reclaim.release_pool(self.segments, pool)
            if not pool.segments:
                del self.pools[pool.id]

    def _cached_in_pools(self) -> int:
        classes = [size for pool in self.pools.values() for size in (pool.small, pool.large)]
        return sum([block.size for size_class in classes for block in size_class.free_blocks()])


def _prefer_bounded(home: FreeList, block: Block | None, expandable: bool) -> Block | None:
    """A block that could grow counts at its grown size, which keeps it for larger requests."""
    while block is not None and block.segment.page_size:
        following = home.after(block)
        if expandable and (following is None or _reach(following) >= _reach(block)):
            break
        block = following
    return block


def _reach(block: Block) -> int:
    after = block.next
    return block.size + (after.size if after is not None and not after.mapped else 0)

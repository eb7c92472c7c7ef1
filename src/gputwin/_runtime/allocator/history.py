"""Telling the program's own memory history, and the launcher's journal, what a device does."""

import time
from collections import deque
from typing import Any, Final

from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.blocks import Block, FreeList, Segment
from gputwin._runtime.allocator.growth import Growth
from gputwin._runtime.allocator.journal import Journal
from gputwin._runtime.allocator.observer import Observer
from gputwin._runtime.allocator.stacks import Stack, Stacks
from gputwin._runtime.errors import out_of_memory_is_handled

_now: Final = time.time_ns
Entry = tuple[str, int, int, int, tuple[int, int], Stack | None, int, str]


class History:
    """Who listens to all devices, and the settings of `_record_memory_history`."""

    def __init__(self) -> None:
        self.enabled = False
        self.length = 0  # Of each device's trace.
        self.block_stacks = False
        self.trace_stacks = False
        self.skipped: list[str] = []
        self.metadata = ""
        self.stacks = Stacks()
        self.allocations = 0
        # On a virtual GPU, these watch every allocation.
        self.growth: Growth | None = None
        self.observer: Observer | None = None


class Log:
    def __init__(self, history: History, journal: Journal | None) -> None:
        self.history = history
        self.journal = journal
        self.stack: Stack | None = None  # Of the call that the allocator is serving.
        self.context = 0  # Likewise.
        self.entries: deque[Entry] = deque()
        self._time = 0

    def is_on(self) -> bool:
        return self.journal is not None or self.history.enabled or self.history.growth is not None

    def begin_call(self, site: int, context: int) -> None:
        history, self.context = self.history, context
        wanted = self.journal is not None or history.block_stacks or history.growth is not None
        self.stack = (history.stacks.at(site) or history.stacks.current()) if wanted else None
        self._time = _now() // 1000

    def note(
        self,
        action: int,
        address: int,
        size: int,
        extra: int,
        home: FreeList,
        stack: Stack | None,
        context: int = 0,
        serial: int = 0,
    ) -> None:
        journal, history = self.journal, self.history
        if journal is not None and not (action == events.OOM and out_of_memory_is_handled()):
            try:
                journal.write(
                    action, address, size, extra, home.stream, stack, self._time, context, serial
                )
            except OSError:  # The disk is full, or the launcher has gone. The allocator must go on.
                self.journal = None
        if history.enabled:
            self._remember(action, address, size, home, stack if history.trace_stacks else None)

    def note_block(self, action: int, block: Block) -> None:
        """A free is carried out after the fact, so its stack is not known."""
        growth, stack = self.history.growth, block.stack
        if growth is not None and stack is not None:
            if action == events.ALLOC:
                growth.gain(stack)
            elif action != events.FREE_COMPLETED:
                growth.lose(block, stack)
        context = serial = 0
        if action == events.ALLOC:
            context = block.context = self.context
            serial = block.serial = self.history.allocations = self.history.allocations + 1
        else:
            stack = None
        home = block.segment.home
        self.note(action, block.address, block.requested, block.size, home, stack, context, serial)

    def note_phase(self, phase: int, step: int, peak: int, segments: dict[int, Segment]) -> None:
        journal, self._time = self.journal, _now() // 1000
        if journal is None:
            return
        if journal.enter_phase(phase, step):
            self.begin_part(peak, list(segments.values()))
            return
        try:
            journal.write_phase(self._time)
        except OSError:
            self.journal = None

    def note_segment(self, action: int, segment: Segment, address: int, size: int) -> None:
        pool, observer = events.pack_pool(segment.home.owner.pool.id), self.history.observer
        self.note(action, address, size, pool, segment.home, self.stack)
        if observer is not None and action in (events.SEGMENT_FREE, events.SEGMENT_UNMAP):
            stream = segment.home.stream if segment.page_size else None
            observer.released(address, size, segment.device, stream)

    def begin_part(self, peak: int, segments: list[Segment]) -> None:
        journal = self.journal
        if journal is not None:
            try:
                journal.begin_part(peak, lambda: _describe_state(journal, segments, self._time))
            except OSError:
                self.journal = None

    def trace(self) -> list[dict[str, Any]]:
        return [
            describe_entry(*e[:5], e[5].describe() if e[5] else [], *e[6:]) for e in self.entries
        ]

    def _remember(
        self, action: int, address: int, size: int, home: FreeList, stack: Stack | None
    ) -> None:
        history, pool = self.history, home.owner.pool.id
        for name in events.NAMES[action]:
            if name not in history.skipped:
                moment = _now() // 1000
                self.entries.append(
                    (name, address, size, home.stream, pool, stack, moment, history.metadata)
                )
        while len(self.entries) > history.length:
            self.entries.popleft()


def describe_entry(
    action: str,
    address: int,
    size: int,
    stream: int,
    pool: tuple[int, int],
    frames: list[dict[str, Any]],
    time: int,
    metadata: str,
) -> dict[str, Any]:
    """An entry of a snapshot's trace. For a failure, `address` is the device's free memory."""
    return {
        "action": action,
        "device_free" if action == "oom" else "addr": address,
        "size": size,
        "stream": stream,
        "time_us": time,
        "compile_context": "N/A",
        "user_metadata": metadata,
        "pool_id": pool,
        "frames": frames,
    }


def _describe_state(journal: Journal, segments: list[Segment], time: int) -> None:
    for segment in segments:
        stream, pool = segment.home.stream, events.pack_pool(segment.home.owner.pool.id)
        made = events.SEGMENT_MAP if segment.page_size else events.SEGMENT_ALLOC
        for blocks in segment.stretches():
            size = sum([block.size for block in blocks])
            journal.write(made, blocks[0].address, size, pool, stream, None, time)
            for block in blocks:
                row = block.address, block.requested, block.size, stream
                if block.active:
                    journal.write(
                        events.ALLOC, *row, block.stack, time, block.context, block.serial
                    )
                if block.active and not block.allocated:
                    journal.write(events.FREE_REQUESTED, *row, None, time)
    journal.write(events.START, 0, 0, 0, 0, None, time)
    journal.write_phase(time)

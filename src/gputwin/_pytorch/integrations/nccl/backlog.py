"""The collectives whose results have not been written yet, in their places on the streams.

A launch returns at once. The host waits only where it would on a GPU, or where a kernel that is
ordered after a collective uses memory that the collective writes.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gputwin._checks.order import Clock
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.integrations.nccl.job import Job
from gputwin._pytorch.integrations.nccl.operation import Operation
from gputwin._pytorch.integrations.nccl.transfer import Span, Transfer
from gputwin._pytorch.native import bridge as native
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.backlog import ALL_MEMORY
from gputwin._runtime.runtime import Session

_LAUNCH_QUEUE = 1024  # A GPU takes about so many launches before the host has to wait.


class Slot(NamedTuple):
    """Where an operation is launched."""

    job: Job
    stream: int
    communicator: object  # NCCL runs the operations of one in order, whatever their streams.
    batch: object | None  # Those of one batch run side by side.
    seconds: float  # The group's timeout.


class _Entry(NamedTuple):
    operation: Operation
    slot: Slot
    serial: int
    transfer: Transfer | None  # None if a dry run has skipped it.
    targets: Sequence[Span]
    blocks: dict[int, int | None]  # The allocations that the targets lie in, by their addresses.
    guards_ipc: bool  # Kernels wait for it, since a peer may write shared memory before it.


class Backlog:
    def __init__(self, session: Session) -> None:
        self._monitor, self._allocator = session.monitor, session.allocator
        self._entries: list[_Entry] = []  # In the order of their launches. It is never changed.
        self._lock = threading.RLock()
        self._thread = threading.local()

    @contextlib.contextmanager
    def launching(self, slot: Slot, sources: Sequence[Span]) -> Iterator[None]:
        """Wait for the data that an operation sends, but for no other."""
        self._write_results()
        self._wait_for(self._entries[:-_LAUNCH_QUEUE])
        earlier = [entry for entry in self._before(slot.stream) if not _in_batch(entry, slot)]
        is_shared = any(span.base in self._monitor.ipc.logs for span in sources)
        self._await_writers(earlier, [(span.address, span.end) for span in sources], is_shared)
        self._thread.is_launching = True
        try:
            yield
        finally:
            self._thread.is_launching = False

    def predecessors(self, slot: Slot) -> list[Operation]:
        """The last operation or batch, of each stream and communicator, that it comes after."""
        latest: dict[object, _Entry] = {}
        precedes, found = self._precedes(slot.stream), []
        for entry in reversed(self._entries):
            other = entry.slot
            if other.job is not slot.job or _in_batch(entry, slot):
                continue
            if other.communicator == slot.communicator or precedes(entry):
                last = latest.setdefault((other.stream, other.communicator), entry)
                if last is entry or _in_batch(entry, last.slot):
                    found.append(entry.operation)
        return found

    def add(self, operation: Operation, slot: Slot, transfer: Transfer, skipped: bool) -> None:
        targets = transfer.targets()
        blocks = {span.base: self._allocation_at(span.base) for span in targets}
        serial = self._monitor.probe.advance(1)
        moved, shares = None if skipped else transfer, bool(self._monitor.ipc.logs)
        entry = _Entry(operation, slot, serial, moved, targets, blocks, shares)
        with self._lock:
            self._set_entries([*self._entries, entry])

    def finish(self, operations: Sequence[Operation] = ()) -> None:
        """Wait for these, and write all results that have arrived."""
        self._wait_for(entry for entry in self._entries if entry.operation in operations)
        self._write_results()

    # The runtime's `Backlog` protocol

    def await_data(self, stream: int, start: int, end: int) -> None:
        if self._entries and not getattr(self._thread, "is_launching", False):
            self._await_writers(self._before(stream), [(start, end)], may_be_shared=True)

    def wait(self, clock: Clock, seconds: float | None = None) -> None:
        self._wait_for(self._covered_by(clock), seconds=seconds)

    def has_ended(self, clock: Clock) -> bool:
        for job in {e.slot.job for e in self._covered_by(clock) if not e.operation.finished}:
            job.poll()
        self._write_results()
        return not self._covered_by(clock)

    def _covered_by(self, clock: Clock) -> list[_Entry]:
        return [entry for entry in self._entries if entry.serial <= clock.get(entry.slot.stream, 0)]

    def _precedes(self, stream: int) -> Callable[[_Entry], bool]:
        clock, order = self._monitor.mark(stream), self._monitor.history.order
        return lambda entry: (
            entry.serial <= clock.get(entry.slot.stream, 0)
            or order.has_ended(entry.slot.stream, entry.serial)
        )

    def _before(self, stream: int) -> list[_Entry]:
        return list(filter(self._precedes(stream), self._entries)) if self._entries else []

    def _await_writers(
        self, entries: list[_Entry], ranges: list[tuple[int, int]], may_be_shared: bool
    ) -> None:
        def writes(entry: _Entry) -> bool:
            return (may_be_shared and entry.guards_ipc) or any(
                span.address < end and start < span.end and self._is_live(entry, span)
                for span in entry.targets
                for start, end in ranges
            )

        self._wait_for(filter(writes, entries), for_kernel=True)

    def _wait_for(
        self, entries: Iterable[_Entry], for_kernel: bool = False, seconds: float | None = None
    ) -> None:
        by_job: dict[Job, list[_Entry]] = {}
        for entry in entries:
            by_job.setdefault(entry.slot.job, []).append(entry)
        for job, group in by_job.items():
            if operations := [entry.operation for entry in group if not entry.operation.finished]:
                place = self._monitor.reporter.place(self._monitor.here(), "")
                limit = seconds or max(entry.slot.seconds for entry in group)
                job.wait(operations, limit, place if for_kernel else None)
        if by_job:
            self._write_results()

    def _write_results(self) -> None:
        with self._lock:
            # Newest first, so that none is written before an earlier one that finishes meanwhile.
            finished = [entry for entry in reversed(self._entries) if entry.operation.finished]
            if not finished:
                return
            for entry in reversed(finished):
                self._write(entry)
            written = {entry.operation for entry in finished}
            self._set_entries([e for e in self._entries if e.operation not in written])
        for entry in finished:
            if entry.operation.error:
                raise copy.copy(entry.operation.error)

    def _write(self, entry: _Entry) -> None:
        payloads, entry.operation.received = entry.operation.received, []
        if entry.transfer and payloads:
            for span, data in entry.transfer.results(payloads):
                with GATE:
                    if span.size and self._is_live(entry, span):
                        span.write(data)

    def _is_live(self, entry: _Entry, span: Span) -> bool:
        """A result that the program has dropped must not land in the tensor that came after it."""
        return entry.blocks[span.base] in (None, self._allocation_at(span.base))

    def _allocation_at(self, address: int) -> int | None:
        block = self._allocator.block_at(address)
        return block.serial if block else None

    def _set_entries(self, entries: list[_Entry]) -> None:
        self._entries = entries
        ranges = [(span.address, span.end) for entry in entries for span in entry.targets]
        native.watch_in_flight([ALL_MEMORY] if any(e.guards_ipc for e in entries) else ranges)


def _in_batch(entry: _Entry, slot: Slot) -> bool:
    return slot.batch is not None and entry.slot.batch is slot.batch


@functools.cache
def backlog() -> Backlog:
    session = BRIDGE.session()
    session.streams.backlog = instance = Backlog(session)
    return instance

"""Streams, handed out from PyTorch's fixed pools, and events."""

import collections
import dataclasses
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable

from gputwin._checks.order import Clock
from gputwin._checks.regions import Region
from gputwin._drivers.protocol import Driver
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.backlog import ALL_MEMORY, Backlog, NoBacklog
from gputwin._runtime.ipc_races import Slot
from gputwin._runtime.monitor import Monitor, stream_key
from gputwin._runtime.places import direct_call
from gputwin._runtime.tracing import Tracer, now
from gputwin._runtime.work import Recording, Work
from gputwin._timing import entries
from gputwin._timing.kernels import Kernel, Sleep

LEGACY, PER_THREAD = 1, 2  # CUDA's other handles for default streams.

_POOL_SIZE = 32
_PRIORITY_LEVELS = 4
_event_numbers = itertools.count(1)


class Capture:
    """A graph in the making, as its streams know it."""

    def __init__(self) -> None:
        self.streams: list[Stream] = []
        self.recording = Recording()
        self.kept: dict[object, object] = {}  # What must live as long as the graph.
        self.before_replay: list[Callable[[], object]] = []
        self.generators: dict[int, object] = {}  # Those registered with PyTorch's graph, by state.
        self.on_random_draw: Callable[[], None] = lambda: None  # For each random kernel to call.
        self.batch: Callable[[], object] | None = None  # The last kernel, if it can take more.

    def join(self, stream: "Stream") -> None:
        stream.capture = self
        self.streams.append(stream)
        stream.table.monitor.set_recording([stream.key], self.recording)

    def close(self) -> None:
        self.streams[0].table.monitor.set_recording([stream.key for stream in self.streams], None)
        while self.streams:
            self.streams.pop().capture = None


class Stream:
    def __init__(self, table: "Streams", device: int, id: int, handle: int) -> None:
        self.table = table
        self.device = device
        self.id = id
        self.handle = handle
        self.key = stream_key(device, id)
        self.capture: Capture | None = None

    @property
    def priority(self) -> int:
        return self.table.driver.stream_priority(self.device, self.handle)

    @property
    def is_permanent(self) -> bool:
        """The default stream and the pools' streams are never destroyed."""
        return not self.id or bool(self.id & 1)

    def query(self) -> bool:
        clock = self.table.monitor.mark(self.key)
        done = self.table.driver.stream_query(self.device, self.handle)
        done = done and self.table.backlog.has_ended(clock)
        if done:
            self.table.monitor.saw_end(clock)
        return done

    def synchronize(self) -> None:
        table, start = self.table, now()
        clock = table.monitor.mark(self.key)
        table.driver.stream_synchronize(self.device, self.handle)
        table.monitor.log(entries.SYNCHRONIZE_STREAM, self.key)
        table.waited(clock, "a stream", start)

    def launch(
        self,
        kind: str,
        name: str,
        call: Callable[[int], object],
        reads: Iterable[Region] = (),
        writes: Iterable[Region] = (),
        graph: Recording | None = None,
        kernel: Kernel | None = None,
    ) -> None:
        """Submit work to this stream. `call` asks the driver for it, with the stream's handle."""
        if (reads or writes or graph) and not self.capture:
            self.table.backlog.await_data(self.key, *ALL_MEMORY)
        work = Work(kind, name, self.key, reads, writes, graph=graph, kernel=kernel)
        work.run = lambda: call(self.handle)
        self.table.monitor.submit(work)
        if self.capture:
            self.capture.batch = None

    def sleep(self, cycles: int) -> None:
        self.table.allocator.settle()
        call = lambda to: self.table.driver.sleep(self.device, to, cycles)  # noqa: E731
        self.launch("kernel", "sleep", call, kernel=Sleep(cycles))

    def wait_event(self, event: "Event") -> None:
        if not event.handle:
            return
        table, start = self.table, now()
        table.allocator.settle()
        table.driver.stream_wait_event(self.device, self.handle, event.handle)
        if event.capture and event.capture.streams and not self.capture:
            event.capture.join(self)
        if event.capture is self.capture:
            table.monitor.wait(self.key, event.clock)
        table.monitor.log(entries.WAIT, self.key, event.number)
        event.note_wait()
        table.monitor.trace("wait", f"wait for {event.origin}", self.key, start, now())

    def wait_stream(self, other: "Stream") -> None:
        event = Event()
        event.record(other)
        self.wait_event(event)


class Streams:
    """Every stream that is known, by device and id.

    PyTorch keeps 32 streams of each priority for a device and hands them out in turn, so the 33rd
    `Stream()` is the first again. A pooled stream's id is odd, the default stream's is 0, and a
    foreign stream's is its handle.
    """

    def __init__(
        self, driver: Driver, allocator: CachingAllocator, monitor: Monitor, tracer: Tracer
    ) -> None:
        self.driver = driver
        self.monitor = monitor
        self.tracer = tracer
        self.backlog: Backlog = NoBacklog()
        self.allocator = allocator
        self._lock = threading.RLock()
        self._known: dict[tuple[int, int], Stream] = {}
        self._turns: collections.Counter[tuple[int, int]] = collections.Counter()

    def priority_range(self, device: int) -> tuple[int, int]:
        least, greatest = self.driver.priority_range(device)
        return least, max(greatest, 1 - _PRIORITY_LEVELS)

    def from_pool(self, device: int, priority: int) -> Stream:
        least, greatest = self.priority_range(device)
        level = -min(max(priority, greatest), least)
        with self._lock:
            turn = self._turns[device, level] % _POOL_SIZE
            self._turns[device, level] += 1
        return self.get(device, turn << 5 | (level + 1) << 1 | 1)

    def get(self, device: int, id: int) -> Stream:
        id = 0 if id == LEGACY else id
        stream = self._known.get((device, id))
        if stream is None:
            with self._lock:
                if (device, id) not in self._known:
                    pooled, priority = id & 1, 1 - (id >> 1 & 15)
                    handle = self.driver.stream_create(device, priority) if pooled else id
                    self.allocator.stream_ids.setdefault((device, handle), id)
                    self.monitor.name_stream(stream_key(device, id))
                    self._known[device, id] = Stream(self, device, id, handle)
                stream = self._known[device, id]
        return stream

    def with_handle(self, device: int, handle: int) -> Stream:
        return self.get(device, self.allocator.stream_ids.get((device, handle), handle))

    def make_own(self, device: int, name: str) -> Stream:
        """A stream for the runtime's own work, which the program is never handed."""
        stream = self.get(device, self.driver.stream_create(device, 0))
        self.monitor.name_stream(stream.key, name)
        return stream

    def synchronize(self, device: int) -> None:
        start = now()
        self.get(device, 0)
        clock = self.monitor.mark_device(device)
        self.driver.synchronize(device)
        self.monitor.log(entries.SYNCHRONIZE_DEVICE, stream_key(device, 0))
        self.waited(clock, "the device", start)

    def waited(self, clock: Clock, what: str, start: int) -> None:
        self.backlog.wait(clock)
        self.monitor.saw_end(clock)
        if self.tracer.measures:
            self.tracer.on_host("wait", f"wait for {what}", start)
        if self.monitor.enabled:
            self.monitor.reporter.count_wait()


@dataclasses.dataclass
class _Timestamp:
    """The last recording of an event that keeps time."""

    stream: int
    serial: int
    site: int
    first_query: tuple[int, int] | None = None  # The call that came before any wait.


class Event:
    """It belongs to no device until it is first recorded."""

    _table: Streams

    def __init__(self, timing: bool = False, blocking: bool = False, shared: bool = False) -> None:
        self._blocking = blocking
        self._shared = shared
        self._pid = os.getpid()
        self.number = next(_event_numbers)
        self.timing = timing
        self.device = -1
        self.handle = 0
        self.clock: Clock = {}
        self.capture: Capture | None = None
        self.origin = ""  # Its stream's name.
        self._slot: Slot | None = None  # Tells other processes what a shared event covers.
        self._timestamp: _Timestamp | None = None

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # A forked child has no context, and at exit the driver may be gone already.
        if self.handle and not exiting() and self._pid == os.getpid():
            self._table.driver.event_destroy(self.device, self.handle)
            if schedule := self._table.monitor.schedule:
                schedule.dead_events.append(self.number)
            if self._slot and self._shared:
                self._table.monitor.ipc.retire_event(self._slot)

    @classmethod
    def opened(cls, table: Streams, device: int, handle: bytes) -> "Event":
        event = cls()
        event._table, event.device, event.origin = table, device, "another process"
        if table.monitor.enabled:
            handle, event._slot = table.monitor.ipc.split(handle)
        event.handle = table.driver.event_open(device, handle)
        return event

    def export(self, stream: Stream) -> bytes:
        """An event that has not been recorded goes to that stream's device."""
        self._create(stream)
        handle = self._table.driver.event_export(self.device, self.handle)
        return handle + self._slot.name if self._slot else handle

    def _create(self, stream: Stream) -> None:
        if not self.handle:
            self._table, self.device = stream.table, stream.device
            options = self.timing, self._blocking, self._shared
            self.handle = self._table.driver.event_create(stream.device, *options)
            if self._shared and self._table.monitor.enabled:
                self._slot = self._table.monitor.ipc.new_slot()

    def record(self, stream: Stream) -> None:
        table = stream.table
        self._create(stream)
        if self.device != stream.device:
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device "
                f"{stream.device}."
            )
        table.driver.event_record(self.device, self.handle, stream.handle)
        table.monitor.log(entries.RECORD, stream.key, self.number)
        monitor, self._timestamp = table.monitor, None
        if self.timing and monitor.enabled and not stream.capture:
            # It counts as a launch, so that an earlier wait does not cover it.
            self._timestamp = _Timestamp(stream.key, monitor.probe.advance(1), monitor.here())
        self.clock, self.capture = monitor.mark(stream.key), stream.capture
        self.origin = monitor.reporter.stream_names[stream.key]
        if self._shared and not self.capture:  # Another process cannot finish our collectives.
            table.backlog.await_data(stream.key, *ALL_MEMORY)
        if self._slot:
            monitor.ipc.record_event(self._slot, self.clock)

    def note_wait(self) -> None:
        """A stream or the host has waited for it."""
        if self._slot:
            self._table.monitor.ipc.release_event(self._slot)

    def query(self) -> bool:
        if not self.handle:
            return True
        done = self._table.driver.event_query(self.device, self.handle)
        done = done and (bool(self.capture) or self._table.backlog.has_ended(self.clock))
        if done and not self.capture:
            monitor, stamp = self._table.monitor, self._timestamp
            if stamp and not monitor.history.order.has_ended(stamp.stream, stamp.serial):
                stamp.first_query = direct_call()
            monitor.saw_end(self.clock)
            self.note_wait()
        return done

    def synchronize(self) -> None:
        if self.handle:
            start = now()
            self._table.driver.event_synchronize(self.device, self.handle)
            self._table.monitor.log(entries.SYNCHRONIZE_EVENT, self.device, self.number)
            self._table.waited({} if self.capture else self.clock, "an event", start)
            self.note_wait()

    def elapsed_time(self, end: "Event") -> float:
        if not (self.timing and end.timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.handle and end.handle):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        self._check_waited_for(end._timestamp, self._timestamp)
        elapsed = self._table.driver.event_elapsed(self.device, self.handle, end.handle)
        if (schedule := self._table.monitor.schedule) and schedule.clock:
            elapsed = schedule.milliseconds_between(self.number, end.number)
        return elapsed

    def _check_waited_for(self, *stamps: _Timestamp | None) -> None:
        """The queries of `elapsed_time` itself, which `c10::Event` makes too, are no waits."""
        monitor = self._table.monitor
        early = [s for s in stamps if s and s.first_query and s.first_query == direct_call()]
        for stamp in early:
            stamp.first_query = None
        if early:
            monitor.reporter.unsynced_timing(early[0].stream, early[0].site, monitor.here())

"""The `Driver` protocol over host memory."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable

from gputwin import _mappings, _system
from gputwin._drivers.protocol import CaptureMode, DeviceProperties, DriverError, Status
from gputwin._drivers.virtual import occupancy, sharing
from gputwin._drivers.virtual.capture import Captures, Marker, Node
from gputwin._drivers.virtual.machine import Machine
from gputwin._drivers.virtual.memory import DeviceMemory
from gputwin._drivers.virtual.pinned import PinnedMemory
from gputwin._drivers.virtual.timeline import Timeline, Work, is_done

_NO_BLAS = "cuBLAS cannot run on a virtual GPU"
_PRIORITIES = 0, -5
_DEFAULT_STREAMS = 0, 1, 2  # The null stream, and CUDA's two other names for a default stream.


class _Stream:
    def __init__(self, priority: int, blocking: bool = False) -> None:
        self.blocking = blocking
        self.priority = priority
        self.last: Work | None = None


class _Event:
    def __init__(self, device: int, timing: bool) -> None:
        self.device = device
        self.timing = timing
        self.after: Work | None = None
        self.stamp: float | None = None
        self.marker: Marker | None = None
        self.deadline: sharing.Deadline | None = None


class _Context:
    def __init__(self, memory: DeviceMemory) -> None:
        self.memory = memory
        self.streams = dict.fromkeys(_DEFAULT_STREAMS, _Stream(0))


class VirtualDriver:
    name = "virtual"

    def __init__(self, machine: Machine, dry: bool = False) -> None:
        _system.require_linux()
        self.machine = machine
        self.on_context: Callable[[int], None] = lambda device: None
        self._lock = threading.RLock()
        self._slots: list[int] | None = None
        self._contexts: dict[int, _Context] = {}
        self._events: dict[int, _Event] = {}
        self._handles = itertools.count(0x10100, 0x100)
        self._pinned = PinnedMemory()
        self._timeline = Timeline()
        self._captures = Captures()
        self._dry = dry
        self._deadlines = sharing.Deadlines()
        self._windows: dict[int, tuple[int, _mappings.Window]] = {}  # With its device, by address.
        self._graphs: dict[int, list[Node]] = {}

    def init(self) -> None:
        if self._slots is None and self.machine.has_repeats(os.environ.get("CUDA_VISIBLE_DEVICES")):
            raise DriverError(Status.INVALID_DEVICE, "CUDA_VISIBLE_DEVICES names a device twice.")
        self._slots = self._visible()

    def device_count(self) -> int:
        return len(self._visible())

    def properties(self, device: int) -> DeviceProperties:
        return self.machine.properties(self.slot(device))

    def slot(self, device: int) -> int:
        """A device's number in the machine, whatever CUDA_VISIBLE_DEVICES says."""
        if self._slots is None:
            raise DriverError(Status.NOT_INITIALIZED)
        if not 0 <= device < len(self._slots):
            raise DriverError(Status.INVALID_DEVICE)
        return self._slots[device]

    def has_context(self, device: int) -> bool:
        return device in self._contexts

    def can_access_peer(self, device: int, peer: int) -> bool:
        return self.slot(device) != self.slot(peer) and self.machine.card.peer_access

    def enable_peer_access(self, device: int, peer: int) -> None:
        if not self.can_access_peer(device, peer):
            raise DriverError(Status.PEER_ACCESS_UNSUPPORTED)

    def synchronize(self, device: int) -> None:
        with self._lock:
            self._captures.before_waiting_for_all(device)
            for stream in list(self._context(device).streams.values()):
                self._finish(stream.last)

    def process_memory(self, device: int) -> dict[int, int]:
        slot, context = self.slot(device), self._contexts.get(device)
        return (context.memory.occupancy if context else occupancy.of_gpu(slot)).users()

    def utilization(self, device: int) -> tuple[int, int]:
        """Kernels take no time here, so only a sleep counts, and it touches no memory."""
        streams = list(self._context(device).streams.values())
        return 0 if all(is_done(stream.last) for stream in streams) else 100, 0

    def set_profiling(self, device: int, on: bool) -> None:
        self._context(device)  # As on a GPU with no profiler attached, nothing else happens.

    def blas_create(self, device: int) -> int:
        raise _system.SetupError(_NO_BLAS)

    def blas_set_stream(self, device: int, handle: int, stream: int) -> None:
        raise _system.SetupError(_NO_BLAS)

    def mem_info(self, device: int) -> tuple[int, int]:
        capacity = self._context(device).memory.capacity
        return max(capacity - sum(self.process_memory(device).values()), 0), capacity

    def mem_alloc(self, device: int, size: int) -> int:
        with self._lock:
            return self._context(device).memory.allocate(size)

    def mem_free(self, device: int, address: int) -> None:
        with self._lock:
            self.synchronize(device)
            self._context(device).memory.free(address)

    def mem_alloc_vital(self, device: int, size: int) -> int:
        """Memory that a library cannot do without. A refusal means that the card is too small."""
        with self._lock:
            return self._context(device).memory.allocate(size, vital=True)

    def mem_free_vital(self, device: int, address: int) -> None:
        with self._lock:
            self._context(device).memory.free(address)

    def address_reserve(self, device: int, size: int) -> int:
        with self._lock:
            return self._context(device).memory.reserve(size)

    def address_free(self, device: int, address: int, size: int) -> None:
        with self._lock:
            self._context(device).memory.release(address, size)

    def mem_map(self, device: int, address: int, size: int) -> None:
        with self._lock:
            self._context(device).memory.map(address, size)

    def mem_unmap(self, device: int, address: int, size: int) -> None:
        with self._lock:
            self._context(device).memory.unmap(address, size)

    def host_alloc(self, device: int, size: int) -> int:
        with self._lock:
            self._context(device)
            return self._pinned.allocate(size)

    def host_free(self, device: int, address: int) -> None:
        with self._lock:
            self._pinned.free(address)

    def host_register(self, device: int, address: int, size: int) -> None:
        with self._lock:
            self._context(device)
            self._pinned.register(address, size)

    def host_unregister(self, device: int, address: int) -> None:
        with self._lock:
            self._pinned.unregister(address)

    def is_pinned(self, address: int) -> bool:
        with self._lock:
            return address in self._pinned

    def pointer_device(self, address: int) -> int | None:
        with self._lock:
            return next((n for n in self._contexts if self._holds(n, address, 1)), None)

    def copy(self, device: int, target: int, source: int, size: int, stream: int) -> None:
        self._require_memory(target, size)
        self._require_memory(source, size)
        self.launch(device, stream, lambda: ctypes.memmove(target, source, size))

    def copy_peer(
        self, device: int, target: int, peer: int, source: int, size: int, stream: int
    ) -> None:
        self.copy(device, target, source, size, stream)

    def fill(self, device: int, address: int, pattern: bytes, count: int, stream: int) -> None:
        size = len(pattern) * count
        if address % len(pattern) or not self._holds(device, address, size):
            raise DriverError(Status.INVALID_VALUE)
        chunk = pattern * min(count, 1 << 18)

        def write() -> None:
            for start in range(0, size, len(chunk) or 1):
                ctypes.memmove(address + start, chunk, min(len(chunk), size - start))

        self.launch(device, stream, write)

    def launch(self, device: int, stream: int, kernel: Callable[[], object]) -> None:
        if not self._captures.add((device, stream), kernel):
            self._take_turn(device, stream)
            kernel()

    def priority_range(self, device: int) -> tuple[int, int]:
        self._context(device)
        return _PRIORITIES

    def stream_create(self, device: int, priority: int, blocking: bool = False) -> int:
        handle = next(self._handles)
        self._context(device).streams[handle] = _Stream(
            max(min(priority, 0), _PRIORITIES[1]), blocking
        )
        return handle

    def stream_destroy(self, device: int, stream: int) -> None:
        self._stream(device, stream)
        if stream in _DEFAULT_STREAMS:
            raise DriverError(Status.INVALID_HANDLE)
        del self._contexts[device].streams[stream]

    def stream_priority(self, device: int, stream: int) -> int:
        return self._stream(device, stream).priority

    def stream_query(self, device: int, stream: int) -> bool:
        self._captures.before_waiting((device, stream))
        return self._is_done(self._stream(device, stream).last)

    def stream_synchronize(self, device: int, stream: int) -> None:
        with self._lock:
            self._captures.before_waiting((device, stream))
            self._finish(self._stream(device, stream).last)

    def stream_wait_event(self, device: int, stream: int, event: int) -> None:
        with self._lock:
            waiter, mark = self._stream(device, stream), self._event(event)
            awaited = self._awaited(event)
            if mark.marker or mark.stamp is not None:
                self._captures.wait((device, stream), stream in _DEFAULT_STREAMS, mark.marker)
            if not is_done(awaited):
                waiter.last = self._timeline.add(0.0, waiter.last, awaited)

    def sleep(self, device: int, stream: int, cycles: int) -> None:
        if self._captures.add((device, stream), cycles):
            return
        seconds = cycles / (self.machine.card.clock_mhz * 1e6)
        with self._lock:
            sleeper = self._stream(device, stream)
            sleeper.last = self._timeline.add(seconds, *self._ahead_of(device, sleeper))

    def event_create(self, device: int, timing: bool, blocking: bool, shared: bool = False) -> int:
        self._context(device)
        if shared and timing:
            raise DriverError(Status.INVALID_VALUE)
        handle = next(self._handles)
        self._events[handle] = _Event(device, timing)
        with self._lock:
            self._events[handle].deadline = self._deadlines.take() if shared else None
        return handle

    def event_destroy(self, device: int, event: int) -> None:
        with self._lock:
            if deadline := self._event(event).deadline:
                self._deadlines.give_back(deadline)
            del self._events[event]

    def event_record(self, device: int, event: int, stream: int) -> None:
        mark, after = self._event(event), self._take_turn(device, stream).last
        if mark.device != device:
            raise DriverError(Status.INVALID_HANDLE)
        mark.marker = self._captures.mark((device, stream))
        mark.after, mark.stamp = (
            (None, None) if mark.marker else (after, self._timeline.stamp(after))
        )
        if mark.deadline:
            mark.deadline.set(after)
            self._deadlines.pending.pop(mark.deadline, None)
            if after and not is_done(after):
                self._deadlines.pending[mark.deadline] = after

    def event_query(self, device: int, event: int) -> bool:
        self._captures.before_waiting(marker=self._event(event).marker)
        return self._is_done(self._awaited(event))

    def event_synchronize(self, device: int, event: int) -> None:
        with self._lock:
            self._captures.before_waiting(marker=self._event(event).marker)
            self._finish(self._awaited(event))
            if deadline := self._event(event).deadline:
                deadline.set(None)

    def event_elapsed(self, device: int, start: int, end: int) -> float:
        first, last = self._event(start), self._event(end)
        comparable = first.timing and last.timing and first.device == last.device
        if not comparable or first.stamp is None or last.stamp is None:
            raise DriverError(Status.INVALID_HANDLE)
        if not (is_done(first.after) and is_done(last.after)):
            raise DriverError(Status.NOT_READY)
        return (last.stamp - first.stamp) * 1000

    def mem_export(self, device: int, address: int, size: int, mapped: bool) -> bytes:
        return sharing.export_memory(self._context(device).memory.host, address, size)

    def mem_open(self, device: int, handle: bytes) -> int:
        self._context(device)
        window = sharing.open_memory(handle)
        self._windows[window.address] = device, window
        return window.address

    def mem_close(self, device: int, address: int) -> None:
        if address not in self._windows:
            raise DriverError(Status.INVALID_VALUE)
        self._windows.pop(address)[1].close()

    def event_export(self, device: int, event: int) -> bytes:
        deadline = self._event(event).deadline
        if deadline is None:
            raise DriverError(Status.INVALID_HANDLE)
        return deadline.export()

    def event_open(self, device: int, handle: bytes) -> int:
        deadline, event = sharing.Deadline.open(handle), self.event_create(device, False, False)
        self._events[event].deadline = deadline
        return event

    def capture_begin(self, device: int, stream: int, mode: CaptureMode) -> None:
        self._stream(device, stream)
        if stream in _DEFAULT_STREAMS:
            raise DriverError(Status.CAPTURE_UNSUPPORTED)
        self._captures.begin(next(self._handles), (device, stream), mode)

    def capture_id(self, device: int, stream: int) -> int:
        capture = self._captures.by_stream.get((device, stream))
        return capture.id if capture else 0

    def capture_end(self, device: int, stream: int) -> tuple[int, bool]:
        handle = next(self._handles)
        self._graphs[handle] = self._captures.end((device, stream))
        return handle, not self._graphs[handle]

    def graph_launch(self, device: int, graph: int, stream: int) -> None:
        if graph not in self._graphs:
            raise DriverError(Status.INVALID_VALUE)
        if capture := self._captures.by_stream.get((device, stream)):
            capture.fail(Status.CAPTURE_UNSUPPORTED)
        self._take_turn(device, stream)
        for node in self._graphs[graph]:
            if isinstance(node, int):
                self.sleep(device, stream, node)
            else:
                node()

    def graph_destroy(self, device: int, graph: int) -> None:
        if self._graphs.pop(graph, None) is None:
            raise DriverError(Status.INVALID_VALUE)

    def _finish(self, work: Work | None) -> None:
        with self._lock:
            for ended in work, *self._deadlines.ended_elsewhere():
                self._timeline.finish(ended)
            self._deadlines.refresh()

    def _is_done(self, work: Work | None) -> bool:
        if self._deadlines.pending:
            self._finish(None)
        return is_done(work)

    def _awaited(self, event: int) -> Work | None:
        mark = self._event(event)
        if mark.deadline is None or mark.deadline in self._deadlines.pending:
            return mark.after
        left = mark.deadline.seconds_left()
        return self._timeline.add(left) if left > 0 else None

    def _holds(self, device: int, address: int, size: int) -> bool:
        return self._context(device).memory.holds(address, size) or any(
            owner == device and start <= address <= start + window.size - size
            for start, (owner, window) in list(self._windows.items())
        )

    def _visible(self) -> list[int]:
        if self._slots is not None:
            return self._slots
        return self.machine.visible(os.environ.get("CUDA_VISIBLE_DEVICES"))

    def _context(self, device: int) -> _Context:
        if device not in self._contexts:
            with self._lock:
                if device not in self._contexts:
                    memory = DeviceMemory(self.machine, self.slot(device), not self._dry)
                    self._contexts[device] = _Context(memory)
            self.on_context(device)
        return self._contexts[device]

    def _stream(self, device: int, handle: int) -> _Stream:
        stream = self._context(device).streams.get(handle)
        if stream is None:
            raise DriverError(Status.INVALID_HANDLE)
        return stream

    def _ahead_of(self, device: int, stream: _Stream) -> list[Work | None]:
        """The default stream and blocking streams wait for each other."""
        streams = self._contexts[device].streams
        if stream is streams[0]:
            return [
                stream.last,
                *(other.last for other in list(streams.values()) if other.blocking),
            ]
        return [stream.last, streams[0].last] if stream.blocking else [stream.last]

    def _take_turn(self, device: int, handle: int) -> _Stream:
        """Queue work that takes no time."""
        with self._lock:
            stream = self._stream(device, handle)
            own, *others = self._ahead_of(device, stream)
            if not all(map(is_done, others)):
                stream.last = self._timeline.add(0.0, own, *others)
            return stream

    def _require_memory(self, address: int, size: int) -> None:
        with self._lock:
            for context in self._contexts.values():
                if address in context.memory.addresses and not context.memory.holds(address, size):
                    raise DriverError(Status.INVALID_VALUE)

    def _event(self, handle: int) -> _Event:
        event = self._events.get(handle)
        if event is None:
            raise DriverError(Status.INVALID_HANDLE)
        return event

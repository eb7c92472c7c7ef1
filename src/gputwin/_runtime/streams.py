"""Streams, handed out from PyTorch's fixed pools, and events."""

import collections
import os
import sys
import threading
from collections.abc import Callable

from gputwin._drivers.protocol import Driver
from gputwin._runtime.allocator.caching import CachingAllocator

LEGACY, PER_THREAD = 1, 2  # CUDA's other handles for default streams.

_POOL_SIZE = 32
_PRIORITY_LEVELS = 4


class Stream:
    def __init__(self, table: "Streams", device: int, id: int, handle: int) -> None:
        self._table = table
        self.device = device
        self.id = id
        self.handle = handle

    @property
    def priority(self) -> int:
        return self._table.driver.stream_priority(self.device, self.handle)

    def query(self) -> bool:
        return self._table.driver.stream_query(self.device, self.handle)

    def synchronize(self) -> None:
        self._table.driver.stream_synchronize(self.device, self.handle)

    def sleep(self, cycles: int) -> None:
        self._table.allocator.settle()
        self._table.driver.sleep(self.device, self.handle, cycles)

    def wait_event(self, event: "Event") -> None:
        if event.handle:
            self._table.allocator.settle()
            self._table.driver.stream_wait_event(self.device, self.handle, event.handle)

    def wait_stream(self, other: "Stream") -> None:
        event = Event(self._table.driver)
        event.record(other)
        self.wait_event(event)


class Streams:
    """Every stream that is known, by device and id.

    PyTorch keeps 32 streams of each priority for a device and hands them out in turn, so the 33rd
    `Stream()` is the first again. A pooled stream's id is odd, the default stream's is 0, and a
    foreign stream's is its handle.
    """

    def __init__(self, driver: Driver, allocator: CachingAllocator) -> None:
        self.driver = driver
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
                    self._known[device, id] = Stream(self, device, id, handle)
                stream = self._known[device, id]
        return stream


class Event:
    """It belongs to no device until it is first recorded."""

    def __init__(self, driver: Driver, timing: bool = False, blocking: bool = False) -> None:
        self._driver = driver
        self._blocking = blocking
        self._pid = os.getpid()
        self.timing = timing
        self.device = -1
        self.handle = 0

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # A forked child has no context, and at exit the driver may be gone already.
        if self.handle and not exiting() and self._pid == os.getpid():
            self._driver.event_destroy(self.device, self.handle)

    def record(self, stream: Stream) -> None:
        if not self.handle:
            self.device = stream.device
            self.handle = self._driver.event_create(stream.device, self.timing, self._blocking)
        elif self.device != stream.device:
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device "
                f"{stream.device}."
            )
        self._driver.event_record(self.device, self.handle, stream.handle)

    def query(self) -> bool:
        return not self.handle or self._driver.event_query(self.device, self.handle)

    def synchronize(self) -> None:
        if self.handle:
            self._driver.event_synchronize(self.device, self.handle)

    def elapsed_time(self, end: "Event") -> float:
        if not (self.timing and end.timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.handle and end.handle):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return self._driver.event_elapsed(self.device, self.handle, end.handle)

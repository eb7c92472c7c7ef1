"""Events that tell when other streams have finished with a freed block."""

from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from gputwin._drivers.protocol import Driver, DriverError

T = TypeVar("T")
StreamIds = dict[tuple[int, int], int]  # PyTorch's id for a stream, by device and handle.


class Fences(Generic[T]):
    def __init__(self, driver: Driver, stream_ids: StreamIds) -> None:
        self.driver = driver
        self.stream_ids = stream_ids
        self.count = 0
        self._queues: dict[tuple[int, int], deque[tuple[int, T]]] = {}
        self._spare: dict[int, list[int]] = {}

    def add(self, item: T, device: int, stream: int) -> None:
        spare = self._spare.setdefault(device, [])
        try:
            if not spare:
                spare.append(self.driver.event_create(device, False, False))
            self.driver.event_record(device, spare[-1], stream)
        except DriverError:
            self.driver.synchronize(device)  # Then the item is safe with no fence.
            raise
        if (device, stream) not in self._queues:
            self._queues[device, stream] = deque()
            self._queues = {key: self._queues[key] for key in sorted(self._queues, key=self._turn)}
        self._queues[device, stream].append((spare.pop(), item))
        self.count += 1

    def poll(self, passed: Callable[[T], None]) -> None:
        """Report each fence that its stream has reached."""
        for key, queue in self._queues.items():
            while queue and self.driver.event_query(key[0], queue[0][0]):
                passed(self._retire(key[0], queue.popleft()))

    def wait(self, chosen: Callable[[T], bool], passed: Callable[[T], None]) -> None:
        for key, queue in self._queues.items():
            for entry in list(queue):
                if chosen(entry[1]):
                    self.driver.event_synchronize(key[0], entry[0])
                    queue.remove(entry)
                    passed(self._retire(key[0], entry))

    def _turn(self, stream: tuple[int, int]) -> int:
        """PyTorch visits streams in its hash table's order, which shows in `inactive_split`."""
        packed = 1 << 56 | stream[0] << 48 | self.stream_ids.get(stream, stream[1]) % (1 << 48)
        return packed * 11400714819323198485 % (1 << 64)

    def _retire(self, device: int, entry: tuple[int, T]) -> T:
        self._spare[device].append(entry[0])
        self.count -= 1
        return entry[1]

"""A virtual device's memory: addresses in one sparse host mapping, counted against a capacity."""

import bisect

from gputwin import _mappings
from gputwin._drivers.protocol import DriverError, Status
from gputwin._drivers.virtual import occupancy
from gputwin._drivers.virtual.machine import MAX_MEMORY, Machine
from gputwin._units import GIB, MIB, round_up

GRAIN = 2 * MIB  # CUDA hands out device memory in these steps.

# Each expandable segment reserves 9/8 of the capacity, and there is one per stream and size class.
_ADDRESSES_PER_BYTE = 48
_LEAST_ADDRESSES = 256 * GIB
_ALL_ADDRESSES = 64 * 1024 * GIB  # Half of a process's, for its GPUs to share.


class DeviceMemory:
    def __init__(self, machine: Machine, slot: int, shared: bool) -> None:
        self.capacity = machine.card.memory
        self.occupancy = occupancy.of_gpu(slot)
        self._used = 0
        self._limit = MAX_MEMORY if machine.unlimited else self.capacity
        self._take(machine.card.overhead, vital=True)
        wanted = max(self._limit * _ADDRESSES_PER_BYTE, _LEAST_ADDRESSES)
        span = round_up(min(wanted, _ALL_ADDRESSES // machine.gpus), GRAIN)
        self.host = _mappings.SparseMemory(span + GRAIN, f"virtual GPU {slot}", shared)
        start = round_up(self.host.address, GRAIN)
        self.addresses = range(start, start + span)
        self._ranges: list[tuple[int, int]] = []  # The start and end of each taken range, in order.
        self._cursor = start
        self._allocations: dict[int, int] = {}
        self._pages: dict[int, int] = {}

    def allocate(self, size: int, vital: bool = False) -> int:
        size = round_up(size, GRAIN)
        self._take(size, vital)
        try:
            address = self.reserve(size)
        except DriverError:
            self._take(-size)
            raise
        self._allocations[address] = size
        return address

    def free(self, address: int) -> None:
        if address not in self._allocations:
            raise DriverError(Status.INVALID_VALUE)
        size = self._allocations.pop(address)
        self._give_back(address, size)
        self.release(address, size)

    def reserve(self, size: int) -> int:
        """Fresh addresses while they last, so that a stale pointer rarely meets new data."""
        if size <= 0 or size % GRAIN:
            raise DriverError(Status.INVALID_VALUE)
        if self._cursor + size <= self.addresses.stop:
            address = self._cursor
            self._cursor += size
        else:
            address = self._first_gap(size)
            self._cursor = max(self._cursor, address + size)
        bisect.insort(self._ranges, (address, address + size))
        return address

    def release(self, address: int, size: int) -> None:
        if self._range_of(address) != (address, address + size):
            raise DriverError(Status.INVALID_VALUE)
        self._ranges.remove((address, address + size))

    def map(self, address: int, size: int) -> None:
        start, end = self._range_of(address)
        taken = address in self._pages or start in self._allocations
        if address + size > end or taken or address % GRAIN or size % GRAIN:
            raise DriverError(Status.INVALID_VALUE)
        self._take(size)
        self._pages[address] = size

    def unmap(self, address: int, size: int) -> None:
        if self._pages.get(address) != size:
            raise DriverError(Status.INVALID_VALUE)
        self._give_back(address, self._pages.pop(address))

    def holds(self, address: int, size: int) -> bool:
        return address + size <= self._range_of(address)[1]

    def _take(self, size: int, vital: bool = False) -> None:
        if not self.occupancy.set_use(self._used + size, self._limit if size > 0 else None, vital):
            raise DriverError(Status.OUT_OF_MEMORY)
        self._used += size

    def _give_back(self, address: int, size: int) -> None:
        self.host.discard(address, size)
        self._take(-size)

    def _range_of(self, address: int) -> tuple[int, int]:
        index = bisect.bisect_left(self._ranges, (address + 1, 0)) - 1
        return self._ranges[index] if index >= 0 and address < self._ranges[index][1] else (0, 0)

    def _first_gap(self, size: int) -> int:
        gap = self.addresses.start
        for start, end in [*self._ranges, (self.addresses.stop, 0)]:
            if start - gap >= size:
                return gap
            gap = end
        raise DriverError(Status.OUT_OF_MEMORY, "The virtual GPU's address space is used up.")

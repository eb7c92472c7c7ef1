"""The virtual driver's pinned host memory."""

import bisect
import mmap

from gputwin import _mappings
from gputwin._drivers.protocol import DriverError, Status


class PinnedMemory:
    """Host ranges that count as page-locked. Nothing is really locked."""

    def __init__(self) -> None:
        self._ranges: list[tuple[int, int]] = []
        self._owned: dict[int, mmap.mmap] = {}

    def allocate(self, size: int) -> int:
        try:
            memory = _mappings.private_memory(size)
        except (OSError, OverflowError) as error:
            raise DriverError(Status.OUT_OF_MEMORY) from error
        address = _mappings.address_of(memory)
        self._owned[address] = memory
        bisect.insort(self._ranges, (address, address + size))
        return address

    def free(self, address: int) -> None:
        if address not in self._owned:
            raise DriverError(Status.INVALID_VALUE)
        self._owned.pop(address).close()
        self.unregister(address)

    def register(self, address: int, size: int) -> None:
        if not address or size <= 0:
            raise DriverError(Status.INVALID_VALUE)
        if self._last_before(address + size)[1] > address:
            raise DriverError(Status.HOST_MEMORY_ALREADY_REGISTERED)
        bisect.insort(self._ranges, (address, address + size))

    def unregister(self, address: int) -> None:
        found = self._last_before(address + 1)
        if not address or found[0] != address or address in self._owned:
            raise DriverError(Status.HOST_MEMORY_NOT_REGISTERED)
        self._ranges.remove(found)

    def __contains__(self, address: int) -> bool:
        return address < self._last_before(address + 1)[1]

    def _last_before(self, address: int) -> tuple[int, int]:
        index = bisect.bisect_left(self._ranges, (address, 0))
        return self._ranges[index - 1] if index else (0, 0)

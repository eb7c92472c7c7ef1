"""The peaks of a device that the launcher reads, however the process ends."""

from typing import Final

from gputwin._runtime.allocator.journal import Journal
from gputwin._runtime.errors import out_of_memory_is_handled

ALLOCATED: Final = 0
REQUESTED: Final = 1
RESERVED: Final = 2
OUT_OF_MEMORY: Final = 3
DEVICE_SLOTS: Final = 4


class DeviceLedger:
    """A device's peaks over the whole life of the process."""

    def __init__(self, slots: memoryview | None = None, journal: Journal | None = None) -> None:
        self.slots = slots or memoryview(bytearray(8 * DEVICE_SLOTS)).cast("q")
        self.journal = journal

    def note_reserved(self, size: int) -> None:
        self.slots[RESERVED] = max(self.slots[RESERVED], size)

    def note_out_of_memory(self) -> None:
        self.slots[OUT_OF_MEMORY] += not out_of_memory_is_handled()

"""What one process tells the launcher: its devices' peaks, and the caveats that it met.

Nothing waits for the process to exit, since it may be killed. A record is two files. NAME.jsonl
gets a line when a device or a caveat first comes up, which names slots of NAME.slots, an array of
64-bit integers that the process keeps mapped. Each device also has a journal.
"""

import atexit
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from gputwin import _system
from gputwin._runtime.allocator.journal import Journal, StackTable

FOLDER_VARIABLE: Final = "GPUTWIN_RECORDS"
ALLOCATED: Final = 0
REQUESTED: Final = 1
RESERVED: Final = 2
OUT_OF_MEMORY: Final = 3
_DEVICE_SLOTS: Final = 4
_SLOTS: Final = 4096


class DeviceLedger:
    """A device's peaks over the whole life of the process."""

    def __init__(self, slots: memoryview | None = None, journal: Journal | None = None) -> None:
        self.slots = slots or memoryview(bytearray(8 * _DEVICE_SLOTS)).cast("q")
        self.journal = journal

    def note_reserved(self, size: int) -> None:
        self.slots[RESERVED] = max(self.slots[RESERVED], size)

    def note_out_of_memory(self) -> None:
        self.slots[OUT_OF_MEMORY] += 1


class Record:
    """With no launcher to read it, a record stays in memory and prints its caveats at exit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._taken = 0
        self._caveats: dict[tuple[str, str], memoryview] = {}
        self._path: str | None = None
        self._stacks: StackTable | None = None
        memory: Any = bytearray(8 * _SLOTS)
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder and os.path.isdir(folder):  # It is gone if this process outlived the launcher.
            self._path = os.path.join(folder, f"{time.monotonic_ns():020}-{os.getpid()}")
            memory = _system.mapped_file(f"{self._path}.slots", len(memory))
        else:
            atexit.register(self._print_caveats, os.getpid())
        self._slots = memoryview(memory).cast("q")
        self._declare(0, pid=os.getpid(), command=sys.orig_argv)

    def device(self, index: int, uuid: str, settings: str) -> DeviceLedger:
        slots, journal = (
            self._declare(_DEVICE_SLOTS, device=index, uuid=uuid, settings=settings),
            None,
        )
        if self._path is not None:
            with contextlib.suppress(OSError):  # The report then says that it cannot explain.
                self._stacks = self._stacks or StackTable(f"{self._path}.stacks")
                journal = Journal(f"{self._path}.{index}", self._stacks)
        return DeviceLedger(slots, journal)

    def caveat(self, text: str, unit: str = "") -> None:
        """Note that something is not modelled. With a unit, the report gives a count."""
        with self._lock:
            if (text, unit) not in self._caveats:
                self._caveats[text, unit] = self._declare(1, caveat=text, unit=unit)
            self._caveats[text, unit][0] += 1

    def forget_caveats(self) -> None:
        self._caveats.clear()

    def _print_caveats(self, pid: int) -> None:
        if pid == os.getpid():
            for (text, unit), count in self._caveats.items():
                print(f"gputwin: caveat: {spell_caveat(text, unit, count[0])}", file=sys.stderr)

    def _declare(self, slots: int, **facts: object) -> memoryview:
        with self._lock:
            first = min(self._taken, _SLOTS - slots)  # Past the end, only counts are mixed up.
            self._taken += slots
            if self._path is not None and os.path.exists(f"{self._path}.slots"):
                with open(f"{self._path}.jsonl", "a") as file:
                    file.write(json.dumps({"slot": first, **facts}) + "\n")
            return self._slots[first : first + slots]


def spell_caveat(text: str, unit: str, count: int) -> str:
    return f"{text}: {count} {unit}{'' if count == 1 else 's'}" if unit else text


class DevicePeaks(NamedTuple):
    uuid: str
    settings: str
    journal: str  # The start of its parts' names.
    allocated: int
    requested: int
    reserved: int
    failures: int


class ProcessRecord(NamedTuple):
    pid: int
    command: list[str]
    stacks: str  # The file with the stacks that its journals name.
    devices: list[DevicePeaks]
    caveats: list[tuple[str, str, int]]  # The text, the unit and the count.


def read_records(folder: str) -> Iterator[ProcessRecord]:
    """The records in a folder, oldest first."""
    for name in sorted(os.listdir(folder)):
        path, suffix = os.path.splitext(os.path.join(folder, name))
        if suffix != ".jsonl":
            continue
        with open(f"{path}.jsonl") as text, open(f"{path}.slots", "rb") as numbers:
            lines = [json.loads(line) for line in text if line.endswith("\n")]
            slots = memoryview(numbers.read()).cast("q")
        if lines:
            devices = [
                DevicePeaks(
                    line["uuid"],
                    line["settings"],
                    f"{path}.{line['device']}",
                    *slots[line["slot"] : line["slot"] + _DEVICE_SLOTS],
                )
                for line in lines
                if "device" in line
            ]
            caveats = [(c["caveat"], c["unit"], slots[c["slot"]]) for c in lines if "caveat" in c]
            yield ProcessRecord(
                lines[0]["pid"], lines[0]["command"], f"{path}.stacks", devices, caveats
            )

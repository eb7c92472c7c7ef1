"""What one process tells the launcher: its devices' peaks, its findings and its caveats.

Nothing waits for the process to exit, since it may be killed. A record is two files. NAME.jsonl
gets a line when something first comes up, which names slots of NAME.slots, an array of 64-bit
counts that the process keeps mapped. Each device also has a journal, whose numbers NAME.stacks and
NAME.labels explain.
"""

import atexit
import contextlib
import enum
import functools
import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Final

from gputwin import _disk
from gputwin._checks.findings import Finding, Location
from gputwin._checks.ignores import ignores
from gputwin._runtime.allocator.journal import Journal, StackTable
from gputwin._runtime.allocator.ledger import (
    DEVICE_SLOTS,
    OUT_OF_MEMORY,
    DeviceLedger,
)
from gputwin._runtime.labels import LabelFile
from gputwin._system import FOLDER_VARIABLE
from gputwin._units import format_size

TRACE_VARIABLE: Final = "GPUTWIN_TRACE"
TIME_VARIABLE: Final = "GPUTWIN_TIME"  # Its value is a `Prediction`, or empty.
BYTES: Final = "byte"  # As the unit of a caveat, this makes its count a size.
_SLOTS: Final = 16384


class Progress(enum.StrEnum):
    """How far a process got. Times are `time.time_ns()`."""

    STEPS = enum.auto()  # Of the optimizer that made the most.
    FAILURES_BY_LAST_STEP = enum.auto()  # Out-of-memory errors that a step came after.
    STOPPED_AT = enum.auto()  # gputwin ended the program.
    CRASHED_AT = enum.auto()  # An exception did, or an exit code other than 0.
    STARTED_AT = enum.auto()  # Of a process that is not expected to be killed.
    EXITED_AT = enum.auto()
    REAL_UNTIL = enum.auto()  # What it writes later may hold skipped values or a checkpoint.
    REPEATS_AFTER = enum.auto()  # The last step that gave the allocator anything new to do.
    SHORTENED_AT = enum.auto()  # It was stopped since the rest was known to repeat its steps.
    CUDNN_WORKSPACE = enum.auto()  # The largest of a convolution so far, and at least 1.


class Prediction(enum.StrEnum):
    REPORT = enum.auto()  # Only the launcher learns of the time.
    CLOCK = enum.auto()  # Events, the profiler and the trace follow it too.


class GpuUse(enum.StrEnum):
    CONTEXT = enum.auto()
    COLLECTIVES = enum.auto()
    INTENDED = enum.auto()  # The user's code selected it, or opened memory that was sent from it.


class Record:
    """With no launcher to read it, a record stays in memory and prints its caveats at exit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._taken = 0
        self._caveats: dict[tuple[str, str], memoryview] = {}
        self._findings: dict[object, tuple[Finding, memoryview]] = {}
        self._progress: dict[Progress, memoryview] = {}
        self._card_reads: set[tuple[str, str, int]] = set()
        self._ledgers: list[DeviceLedger] = []
        self._path: str | None = None
        self._stacks: StackTable | None = None
        memory: Any = bytearray(8 * _SLOTS)
        folder = os.environ.get(FOLDER_VARIABLE)
        if folder and os.path.isdir(folder):  # It is gone if this process outlived the launcher.
            self._path = os.path.join(folder, f"{time.monotonic_ns():020}-{os.getpid()}")
            memory = _disk.mapped_file(f"{self._path}.slots", len(memory))
        else:
            atexit.register(self._print, os.getpid())
        self._slots = memoryview(memory).cast("q")
        # `list.copy` keeps `fit --search` from taking this for the program's read of its arguments.
        self._declare(0, pid=os.getpid(), command=list.copy(sys.orig_argv))

    def device(self, index: int, uuid: str, settings: str) -> DeviceLedger:
        slots = self._declare(DEVICE_SLOTS, device=index, uuid=uuid, settings=settings)
        journal = None
        if self._path is not None:
            with contextlib.suppress(OSError):  # The report then says that it cannot explain.
                self._stacks = self._stacks or StackTable(f"{self._path}.stacks")
                journal = Journal(f"{self._path}.{index}", self._stacks)
        self._ledgers.append(DeviceLedger(slots, journal))
        return self._ledgers[-1]

    @functools.cached_property
    def labels(self) -> LabelFile:
        return LabelFile(self._path and f"{self._path}.labels")

    def peak(self, slot: int) -> int:
        """The sum over the devices of ALLOCATED, REQUESTED, RESERVED or OUT_OF_MEMORY."""
        return sum(ledger.slots[slot] for ledger in self._ledgers)

    def note_steps(self, steps: int) -> None:
        self._progress_slot(Progress.STEPS)[0] = steps
        if failures := self.peak(OUT_OF_MEMORY):
            self._progress_slot(Progress.FAILURES_BY_LAST_STEP)[0] = failures

    def note_cudnn_workspace(self, size: int) -> None:
        slot = self._progress_slot(Progress.CUDNN_WORKSPACE)
        slot[0] = max(slot[0], size, 1)

    def note_repeats_after(self, step: int) -> None:
        self._progress_slot(Progress.REPEATS_AFTER)[0] = step

    def note_card_read(self, fact: str, file: str, line: int) -> None:
        with self._lock:
            if (fact, file, line) not in self._card_reads:
                self._card_reads.add((fact, file, line))
                self._declare(0, card_read=(fact, file, line))

    def note_gpu_use(self, use: GpuUse, slot: int, place: Location) -> None:
        self._declare(0, gpu_use=(use, slot, place))

    def note_time(self, event: Progress) -> None:
        """Only the first time counts."""
        slot = self._progress_slot(event)
        slot[0] = slot[0] or time.time_ns()

    def has_reached(self, event: Progress) -> bool:
        return event in self._progress

    def _progress_slot(self, name: Progress) -> memoryview:
        with self._lock:
            if name not in self._progress:
                self._progress[name] = self._declare(1, progress=name)
            return self._progress[name]

    def caveat(self, text: str, unit: str = "", count: int = 1) -> None:
        """Note that something is not modelled. With a unit, the report gives a count."""
        with self._lock:
            if (text, unit) not in self._caveats:
                self._caveats[text, unit] = self._declare(1, caveat=text, unit=unit)
            self._caveats[text, unit][0] += count

    def finding(self, finding: Finding) -> memoryview:
        """Count a finding. Setting the count that this returns to 0 withdraws it."""
        with self._lock:
            key = finding.identity()
            if key not in self._findings:
                self._findings[key] = finding, self._declare(1, finding=finding)
            count = self._findings[key][1]
            count[0] += 1
            return count

    def waits_at(self, place: Location) -> memoryview:
        """A new count of the times that a line made the host wait."""
        return self._declare(1, wait=place)

    def trace_path(self) -> str | None:
        """Where the timeline goes, if the launcher wants one."""
        return f"{self._path}.trace" if self._path and os.environ.get(TRACE_VARIABLE) else None

    def step_path(self) -> str | None:
        """Where the step goes whose time the launcher predicts."""
        return self._path and f"{self._path}.step"

    def failure_path(self) -> str | None:
        """A file of this name tells that the process has exited with a code other than 0."""
        return self._path and f"{self._path}.failed"

    def take_findings(self) -> list[tuple[Finding, int]]:
        taken, self._findings = self._findings, {}
        return [(finding, count[0]) for finding, count in taken.values() if count[0]]

    def copier(self) -> Callable[["Record"], None] | None:
        """Gives another record the caveats and the progress of this one, if that is all it has."""
        if "labels" in vars(self) or self._ledgers or self._findings:
            return None
        caveats = {key: count[0] for key, count in self._caveats.items()}
        progress = {name: slot[0] for name, slot in self._progress.items()}

        def copy_to(other: Record) -> None:
            for (text, unit), count in caveats.items():
                other.caveat(text, unit, count)
            for name, value in progress.items():
                other._progress_slot(name)[0] = value

        return copy_to

    def forget_caveats(self) -> None:
        self._caveats.clear()

    def _print(self, pid: int) -> None:
        if pid == os.getpid():
            found, rules = self.take_findings(), []
            try:
                rules = ignores([], os.getcwd()) if found else []
            except ValueError as error:
                print(f"gputwin: {error}", file=sys.stderr)
            for finding, times in found:
                if not any(rule.covers(finding) for rule in rules):
                    print("gputwin:", "\n".join(finding.describe(times)), file=sys.stderr)
            for (text, unit), count in self._caveats.items():
                print(f"gputwin: caveat: {spell_caveat(text, unit, count[0])}", file=sys.stderr)

    def _declare(self, slots: int, **facts: object) -> memoryview:
        with self._lock:
            first = self._taken
            if first + slots > _SLOTS:  # Thousands of distinct lines: the rest go unreported.
                return memoryview(bytearray(8 * slots)).cast("q")
            self._taken += slots
            if self._path is not None and os.path.exists(f"{self._path}.slots"):
                with open(f"{self._path}.jsonl", "a") as file:
                    file.write(json.dumps({"slot": first, **facts}) + "\n")
            return self._slots[first : first + slots]


def spell_caveat(text: str, unit: str, count: int) -> str:
    if unit == BYTES:
        return f"{text}: {format_size(count)}"
    return f"{text}: {count} {unit}{'' if count == 1 else 's'}" if unit else text

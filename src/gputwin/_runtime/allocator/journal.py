"""One device's allocator events, in mapped files from which the launcher explains a run.

A long run is cut into parts, each of which begins with the allocator's state. Only the parts with
the peak or an out-of-memory error are kept, so a journal's size does not grow with the run.
In training, a part runs on to the end of its step, unless that is very long.
"""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, Final

from gputwin import _disk
from gputwin._runtime.allocator._packing import pack_into
from gputwin._runtime.allocator.events import OOM, PHASE
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.stacks import Stack
from gputwin._runtime.labels import Activity

LENGTH_VARIABLE: Final = "GPUTWIN_JOURNAL_EVENTS"
_DEFAULT_LENGTH: Final = 100_000
_LONGEST_STEP: Final = 400_000
_FIRST_ROWS: Final = 4096
_MOST_FAILED_PARTS: Final = 8
_ROW_BYTES: Final = 72


class StackTable:
    """A process's stacks, one a line, numbered from 1."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._count = 0

    def add(self, stack: Stack) -> None:
        GATE.hold_signals()
        os.write(self._descriptor, json.dumps(stack.frames()).encode() + b"\n")
        self._count = stack.number = self._count + 1


class Journal:
    def __init__(self, prefix: str, table: StackTable) -> None:
        self._prefix = prefix
        self._table = table
        self._length = int(os.environ.get(LENGTH_VARIABLE) or _DEFAULT_LENGTH) * _ROW_BYTES
        self._pack: Callable[..., None] = pack_into
        self._part = self._peak_part = self._peak = 0
        self._failed_parts: list[int] = []
        self._memory: Any = _disk.mapped_file(self._path(0), _FIRST_ROWS * _ROW_BYTES)
        self._size = _FIRST_ROWS * _ROW_BYTES
        self._used = 0
        self._end = self._length
        self._phase = self._step = 0
        self._grace = 0  # How much longer a part may get, so that it ends with a step.

    def is_long(self) -> bool:
        return self._used >= self._end + self._grace

    def enter_phase(self, phase: int, step: int) -> bool:
        """Returns whether a new part should begin here. `write_phase` must follow."""
        next_step = step != self._step
        if phase == Activity.BACKWARD:
            self._grace = max(_LONGEST_STEP * _ROW_BYTES - self._length, 0)
        self._phase, self._step = phase, step
        return self.is_long() or (next_step and self._used >= self._end)

    def write_phase(self, time: int) -> None:
        if self._step:
            self.write(PHASE, self._phase, self._step, 0, 0, None, time)

    def write(
        self,
        action: int,
        address: int,
        size: int,
        extra: int,
        stream: int,
        stack: Stack | None,
        time: int,
        context: int = 0,
        serial: int = 0,
    ) -> None:
        if stack is not None and not stack.number:
            self._table.add(stack)
        if self._used == self._size:
            GATE.hold_signals()
            self._memory = _disk.mapped_file(self._path(self._part), 4 * self._size, grow=True)
            self._size *= 4
        self._pack(
            self._memory,
            self._used,
            action,
            address,
            size,
            extra,
            stream,
            stack.number if stack is not None else 0,
            time,
            context,
            serial,
        )
        self._used += _ROW_BYTES
        if action == OOM and self._part not in self._failed_parts:
            self._failed_parts = [*self._failed_parts, self._part][:_MOST_FAILED_PARTS]

    def begin_part(self, peak: int, describe_state: Callable[[], None]) -> None:
        """Begin a new part. `peak` is the most that has been allocated in the whole run so far."""
        GATE.hold_signals()
        done = self._part
        self._memory = _disk.mapped_file(self._path(done + 1), self._size)
        self._part, self._used = done + 1, 0
        describe_state()
        self._end = 4 * self._used + self._length  # Describing must stay a small share of the work.
        if peak > self._peak:
            self._peak, self._peak_part, done = peak, done, self._peak_part
        if done != self._peak_part and done not in self._failed_parts:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(done))

    def _path(self, part: int) -> str:
        return f"{self._prefix}.{part:08}.events"

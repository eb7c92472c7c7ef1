"""Counting a program's optimizer steps and kernel launches, and ending it early."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from gputwin._pytorch.errors import caveat
from gputwin._pytorch.steps import after_each_step, steps_of
from gputwin._runtime.allocator.stacks import Stack, Stacks
from gputwin._runtime.places import users_line
from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME

_LAUNCHES_TO_UNWIND = 200_000  # A `finally` clause may still evaluate or save.


class Program:
    def __init__(self) -> None:
        self.steps = 0  # Of the optimizer that has made the most.
        self.launches = 0  # Only a dry run counts them.
        self.on_step: list[Callable[[], None]] = []
        self.on_launches: list[Callable[[], None]] = []
        self._stacks = Stacks()
        self._stopped_at: tuple[int, int] | None = None  # The steps and launches by then.
        after_each_step(self._note_step)

    def stack(self) -> Stack:
        return self._stacks.current()

    def line(self) -> str:
        return users_line(self.stack().frames())

    def note_launches(self, launches: int) -> None:
        self.launches = launches
        for action in self.on_launches:
            action()

    def stop_after_steps(self, steps: int) -> None:
        def check() -> None:
            if self.steps >= steps:
                self.stop("as --steps asked")

        self.on_step.append(check)

    def stop(self, why: str, *unseen: str) -> None:
        """End the program with code 0. `unseen` are sentences on what the figures may lack."""
        if self._was_stopped():
            return
        steps = f" after {self.steps:,} optimizer step{'s' * (self.steps > 1)}" * bool(self.steps)
        beyond = (
            "What comes later, such as an evaluation, a longer batch or another stage, "
            "is not counted and may need more memory"
        )
        stopped = f"Stopped the program at {self.line()}{steps}, {why}"
        caveat(". ".join([stopped, *unseen, beyond]))
        self._exit()

    def stop_quietly(self) -> None:
        """Where another run has shown that nothing new follows."""
        if not self._was_stopped():
            RUNTIME.record.note_time(Progress.SHORTENED_AT)
            self._exit()

    def _exit(self) -> NoReturn:
        self._stopped_at = self.steps, self.launches
        RUNTIME.record.note_time(Progress.STOPPED_AT)
        raise SystemExit(0)

    def _was_stopped(self) -> bool:
        """This ends a program that works on: it caught SystemExit, or only a thread has ended."""
        if self._stopped_at is None:
            return False
        steps, launches = self._stopped_at
        if self.steps > steps or self.launches > launches + _LAUNCHES_TO_UNWIND:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(0)
        return True

    def _note_step(self, optimizer: Any) -> None:
        self.steps = max(self.steps, steps_of(optimizer))
        RUNTIME.record.note_steps(self.steps)
        RUNTIME.record.note_time(Progress.REAL_UNTIL)
        for action in self.on_step:
            action()

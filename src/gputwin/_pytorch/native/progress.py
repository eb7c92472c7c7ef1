"""Showing that a long task is making progress, on a terminal or in a log."""

import sys
import time
from types import TracebackType

_SECONDS_PER_LINE = 10  # In a log.


class Progress:
    """On a terminal, one line that updates itself. In a log, a new line now and then."""

    def __init__(self, task: str, steps: int) -> None:
        from rich import progress
        from rich.console import Console

        self._task, self._steps, self._step, self._status = task, steps, 0, ""
        self._started = self._logged = time.monotonic()
        console = Console(stderr=True)
        self._in_log = not console.is_terminal
        self._line = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=self._in_log,
            redirect_stdout=False,
        )
        self._id = self._line.add_task(f"gputwin: {task}", total=None)

    def __enter__(self) -> "Progress":
        _say(f"{self._task}, on first use only")
        if not self._in_log:
            self._line.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, trace: TracebackType | None
    ) -> None:
        if not self._in_log:
            self._line.stop()
        if kind is None:
            _say(f"compiled in {time.monotonic() - self._started:.0f} s")

    def begin_step(self, name: str) -> None:
        self._step += 1
        self._status = f"{self._task}: step {self._step} of {self._steps}, {name}"
        self._line.update(self._id, description=f"gputwin: {self._status}")

    def tick(self) -> None:
        """Call this every second or so."""
        now = time.monotonic()
        if self._in_log and now - self._logged >= _SECONDS_PER_LINE:
            self._logged = now
            _say(f"{self._status} ({now - self._started:.0f} s so far)")


def _say(text: str) -> None:
    print(f"gputwin: {text}", file=sys.stderr, flush=True)

"""Recording how a process ended, since its parent may exit with 0 all the same, as `tee` does."""

import atexit
import os
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from gputwin._pytorch.patcher import wrap
from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME


def record() -> None:
    codes: list[object] = [0]  # Python does not tell `atexit` the exit code.

    @wrap(sys, "exit")
    def exit_with(usual: Any, code: object = None) -> None:
        codes[0] = code
        usual(code)

    @wrap(os, "_exit")
    def exit_at_once(usual: Any, code: int) -> None:
        _note_exit(failed=bool(code))
        usual(code)

    @wrap(BaseProcess, "_bootstrap")
    def run_child(usual: Any, *args: Any, **kwargs: Any) -> Any:
        code = usual(*args, **kwargs)  # multiprocessing catches the exception itself.
        _note_exit(failed=bool(code))
        return code

    @atexit.register
    def note_exit() -> None:
        # Python sets `last_value` as it prints a traceback, and pytest for expected failures too.
        raised = hasattr(sys, "last_value") and "_pytest" not in sys.modules
        _note_exit(failed=bool(codes[0]) or raised)

    if "--multiprocessing-fork" not in sys.orig_argv:  # A pool kills its workers as a rule.
        RUNTIME.record.note_time(Progress.STARTED_AT)


def _note_exit(failed: bool) -> None:
    if RUNTIME.initialized:  # The failure of a process with no GPU may well have been expected.
        RUNTIME.record.note_time(Progress.CRASHED_AT if failed else Progress.EXITED_AT)

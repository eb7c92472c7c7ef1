"""Recording how a process ended, since its parent may exit with 0 all the same, as `tee` does."""

import os
import sys

from gputwin._pytorch.exits import on_exit
from gputwin._pytorch.native import bridge as native
from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME


def record() -> None:
    on_exit(_note_exit)
    if "--multiprocessing-fork" not in sys.orig_argv:  # A pool kills its workers as a rule.
        RUNTIME.record.note_time(Progress.STARTED_AT)


def _note_exit(failed: bool) -> None:
    if RUNTIME.initialized:  # The failure of a process with no GPU may well have been expected.
        RUNTIME.record.note_time(Progress.CRASHED_AT if failed else Progress.EXITED_AT)
        if path := RUNTIME.record.failure_path():  # Python hides the code of `raise SystemExit(1)`.
            native.create_if_exit_fails(os.fsencode(path))

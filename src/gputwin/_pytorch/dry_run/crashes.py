"""Recording that an exception ended a process, since its parent may exit with 0 all the same."""

import atexit
import functools
import sys
from multiprocessing.process import BaseProcess
from typing import Any

from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME


def record() -> None:
    bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

    @functools.wraps(bootstrap)
    def run_child(*args: Any, **kwargs: Any) -> Any:
        if code := bootstrap(*args, **kwargs):  # multiprocessing catches the exception itself.
            RUNTIME.record.note_time(Progress.CRASHED_AT)
        return code

    BaseProcess._bootstrap = run_child  # type: ignore[attr-defined]
    atexit.register(_record_uncaught_exception)


def _record_uncaught_exception() -> None:
    # Python sets `last_value` as it prints the traceback. pytest sets it for expected failures too.
    if hasattr(sys, "last_value") and "_pytest" not in sys.modules:
        RUNTIME.record.note_time(Progress.CRASHED_AT)

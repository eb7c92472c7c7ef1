"""Learning how the process ends, by whichever of Python's ways."""

import atexit
import opcode
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from gputwin._pytorch.patcher import wrap

_observers: list[Callable[[bool], None]] = []


def on_exit(observer: Callable[[bool], None]) -> None:
    """It is told whether the process has failed, perhaps twice, and in forked children too."""
    if not _observers:
        _watch()
    _observers.append(observer)


def _tell(failed: bool) -> None:
    for observer in _observers:
        observer(failed)


def _watch() -> None:
    codes: list[object] = [0]  # Python does not tell `atexit` the exit code.
    main_frames = [_outermost_frame()] * (threading.current_thread() is threading.main_thread())

    @wrap(sys, "exit")
    def exit_with(usual: Any, code: object = None) -> None:
        codes[0] = code
        usual(code)

    @wrap(os, "_exit")
    def exit_at_once(usual: Any, code: int) -> None:
        try:
            _tell(failed=bool(code))
        finally:
            usual(code)

    @wrap(BaseProcess, "_bootstrap")
    def run_child(usual: Any, *args: Any, **kwargs: Any) -> Any:
        code = usual(*args, **kwargs)  # multiprocessing catches the exception itself.
        _tell(failed=bool(code))
        return code

    @atexit.register
    def exit_as_usual() -> None:
        # Python sets `last_value` as it prints a traceback, and pytest for expected failures too.
        raised = hasattr(sys, "last_value") and "_pytest" not in sys.modules
        went_on = bool(main_frames) and _has_returned(main_frames.pop())  # It caught SystemExit.
        _tell(failed=(bool(codes[0]) and not went_on) or raised)


def _outermost_frame() -> FrameType:
    *_, (frame, _) = traceback.walk_stack(sys._getframe())
    return frame


def _has_returned(frame: FrameType) -> bool:
    """Whether it is the main program's, and ended with no exception."""
    is_main = frame.f_globals.get("__name__") in ("__main__", "runpy")
    return is_main and opcode.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")

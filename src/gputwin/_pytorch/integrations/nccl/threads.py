"""Whether a rank with several threads can still launch a collective."""

import threading
import traceback
from collections.abc import Collection
from types import FrameType

from gputwin._runtime.allocator.stacks import current_frames
from gputwin._runtime.places import users_frames

_JOINING = "join", "_wait_for_tstate_lock", "_shutdown"


def all_are_waiting(waiting: Collection[int], launchers: Collection[int]) -> bool:
    """Whether each thread that may call `torch.distributed` waits in it, or for another thread.

    Those are the main thread, any that has made a call, and any of the program's own that is no
    daemon. All are given by their idents.
    """
    threads = {
        thread.ident: thread
        for thread in threading.enumerate()
        if not isinstance(thread, threading._DummyThread)
    }
    autograd_waits = any(ident not in threads for ident in waiting)
    for ident, frame in _current_frames().items():
        thread, code = threads.get(ident), frame.f_code
        if ident in waiting or (code.co_name == "_engine_run_backward" and autograd_waits):
            continue
        if code.co_name in _JOINING and code.co_filename == threading.__file__:
            continue
        if ident in launchers or thread is threading.main_thread():
            return False
        if thread and not thread.daemon and _runs_users_code(frame):
            return False
    return True


def _runs_users_code(innermost: FrameType) -> bool:
    stack = traceback.walk_stack(innermost)
    return bool(users_frames([(frame.f_code.co_filename, line, "") for frame, line in stack]))


def _current_frames() -> dict[int, FrameType]:
    frames = current_frames()
    del frames[threading.get_ident()]  # It waits or serves, and its frame would make a cycle.
    return frames

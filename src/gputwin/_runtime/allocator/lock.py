"""A re-entrant lock for compiled code, which costs next to nothing until two threads meet.

Compiled code keeps the GIL between its statements, so noting the owner is enough. A second thread
takes a real lock in the owner's name, and then waits for it.
"""

import threading
from typing import Any, Final

_thread_id: Final[Any] = threading.get_ident


class LazyLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_locked = False
        self._owner = 0
        self._depth = 0
        self._waiting = 0

    def acquire(self) -> None:
        thread: int = _thread_id()
        if self._owner != thread and (self._depth or self._waiting):
            self._wait()
        self._owner = thread
        self._depth += 1

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            self._owner = 0
            if self._is_locked:
                self._is_locked = False
                self._lock.release()

    def _wait(self) -> None:
        if self._depth and not self._is_locked:
            self._is_locked = self._lock.acquire()
        self._waiting += 1
        try:
            self._lock.acquire()
        finally:
            self._waiting -= 1
        self._is_locked = True

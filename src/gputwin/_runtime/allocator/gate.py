"""The one way into the allocators and the checks, so that nothing interrupts their work.

Three things could: another thread, a collection whose finalizers free or allocate memory, and a
signal handler that raises. The gate holds off all of them until the caller leaves.
"""

import _signal  # type: ignore[import-not-found]  # The `signal` wrappers cost ten times as much.
import _thread
import gc
import threading
from collections.abc import Callable
from typing import Any, Final

from gputwin._runtime.allocator.lock import LazyLock

COMPILED: Final = not __file__.endswith(".py")

_gc_is_enabled: Final = gc.isenabled
_gc_disable: Final = gc.disable
_gc_enable: Final = gc.enable
_thread_id: Final = threading.get_ident
_get_handler: Final = _signal.getsignal
_ATTEMPTS: Final = 100


class Gate:
    def __init__(self) -> None:
        self._compiled_lock = LazyLock()
        self._interpreted_lock = threading.RLock()
        self._resume_gc = False
        self._depth = 0
        self._holding = False
        self._replaced = False
        self._raised: BaseException | None = None
        self._handlers: dict[int, Any] = {}
        self._postponed: list[int] = []
        self._stand_in: Callable[[int, object], None] = self._postpone

    def enter(self) -> None:
        if COMPILED:
            self._compiled_lock.acquire()
        else:
            try:
                self.hold_signals()
            except BaseException:
                self._release_signals()
                raise
            self._interpreted_lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._resume_gc = _gc_is_enabled()
            if self._resume_gc:
                _gc_disable()

    def leave(self) -> None:
        """A postponed signal's exception may come from here, once all state is consistent."""
        self._depth -= 1
        outermost = not self._depth
        if outermost and self._resume_gc:
            _gc_enable()
        if COMPILED:
            self._compiled_lock.release()
        else:
            self._interpreted_lock.release()
        if outermost and self._holding:
            self._release_signals()

    def __enter__(self) -> None:
        self.enter()

    def __exit__(self, *exception: object) -> None:
        self.leave()

    def hold_signals(self) -> None:
        """Call this before a driver. Compiled code runs no signal handler; the interpreter does.

        So do `re`, `repr`, and products of numbers over 2**30, where mypyc aborts if one raises.
        """
        for _ in range(_ATTEMPTS):
            try:
                self._replace_handlers()
                return
            except BaseException as error:  # A handler ran before it could be replaced.
                self._raised = error

    def _replace_handlers(self) -> None:
        if self._replaced or _thread_id() != threading.main_thread().ident:
            return
        self._holding = True
        for number in range(1, _signal.NSIG):
            handler = _get_handler(number)
            if callable(handler) and handler is not self._stand_in:
                self._handlers[number] = handler
                _signal.signal(number, self._stand_in)
        self._replaced = True

    def _release_signals(self) -> None:
        if _thread_id() != threading.main_thread().ident:
            return
        raised, self._raised = self._raised, None
        self._holding = self._replaced = False
        for number, handler in list(self._handlers.items()):
            if _get_handler(number) is self._stand_in:
                _signal.signal(number, handler)
        while self._postponed:
            _thread.interrupt_main(self._postponed.pop())  # type: ignore[arg-type]
        if raised is not None:
            raise raised

    def _postpone(self, number: int, frame: object) -> None:
        if self._holding:
            self._postponed.append(number)
        else:
            self._handlers[number](number, frame)


GATE: Final = Gate()

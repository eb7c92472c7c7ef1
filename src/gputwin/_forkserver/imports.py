"""Following the imports that the program itself asks for, and not those within a library."""

import importlib._bootstrap
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


def follow(before: Callable[[], None], after: Callable[[str, float], None]) -> None:
    """`after` gets the seconds that a module took, unless it failed. Only the main thread counts.

    This hooks the lock that importlib holds meanwhile, and so adds no frame to any traceback.
    """
    bootstrap: Any = importlib._bootstrap
    usual, main = bootstrap._ModuleLockManager, threading.get_ident()
    running: list[str] = []

    class Following(usual):  # type: ignore[misc,valid-type]
        def __enter__(self) -> None:
            super().__enter__()
            if threading.get_ident() == main:
                self.is_own = not any(map(_is_library, running))
                running.append(self._name)
                self.started = time.monotonic()
                if self.is_own:
                    before()

        def __exit__(self, kind: object, *exception: object) -> None:
            super().__exit__(kind, *exception)
            if threading.get_ident() == main:
                running.pop()
                if self.is_own and kind is None:
                    after(self._name, time.monotonic() - self.started)

    bootstrap._ModuleLockManager = Following


def _is_library(name: str) -> bool:
    spec = vars(sys.modules.get(name, object)).get("__spec__")
    path = getattr(spec, "origin", None) or "-packages"
    return "-packages" in path or path.startswith(_STANDARD_LIBRARY) or name.startswith("gputwin")

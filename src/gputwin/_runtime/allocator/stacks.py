"""Python stacks, each kept once."""

import ctypes
import gc
import os
import sys
from types import CodeType, FrameType
from typing import Any, Final

from gputwin import _system
from gputwin._runtime.allocator.gate import COMPILED

Frame = tuple[str, int, str]  # File, line and function.

PACKAGE: Final = os.path.dirname(_system.__file__) + os.sep
_HERE: Final = os.path.join(PACKAGE, "_runtime", "allocator")
_DEEPEST: Final = 128
_MOST_NODES: Final = 200_000
_frame_address: Final[Any] = ctypes.PYFUNCTYPE(ctypes.c_void_p)(
    ("PyEval_GetFrame", ctypes.pythonapi)
)
_object_at: Final[Any] = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(
    ("Py_NewRef", ctypes.pythonapi)
)


class Stack:
    """A node of a tree that is entered at the innermost frame. It never holds a frame's locals."""

    def __init__(self, inner: "Stack | None", code: CodeType | None, line: int) -> None:
        self.inner = inner
        self.code = code  # Kept alive, since its id is part of a key.
        self.line = line
        self.callers: dict[int, Stack] = {}
        self.number = 0  # In the journal, once it is there.
        self.site = 0  # Its number for the checks, once they have asked.
        self.live = 0  # Blocks that were allocated here. The rest is `Growth`'s too.
        self.most_live = 0
        self.rises = 0
        self.interleaved_rises = 0  # Those rises that came after another stack's allocation.
        self.iteration = 0
        self.call = -1
        self._described: list[dict[str, Any]] | None = None

    def frames(self) -> list[Frame]:
        """Innermost first."""
        frames: list[Frame] = []
        node: Stack | None = self
        while node is not None and node.code is not None:
            frames.append((node.code.co_filename, node.line, node.code.co_name))
            node = node.inner
        return frames[::-1]

    def describe(self) -> list[dict[str, Any]]:
        if self._described is None:
            self._described = describe_frames(self.frames())
        return self._described


def describe_frames(frames: list[Frame]) -> list[dict[str, Any]]:
    """As in PyTorch's snapshots."""
    return [{"name": name, "filename": file, "line": line} for file, line, name in frames]


class Stacks:
    def __init__(self) -> None:
        self._root = Stack(None, None, 0)
        self._nodes = 0
        self._sites: list[Stack] = []
        self._generation = 0

    def here(self) -> int:
        """A number for this thread's stack. Its upper half changes when all are forgotten."""
        stack = self.current()
        if not stack.site:
            stack.site = self._generation << 32 | len(self._sites) + 1
            self._sites.append(stack)
        return stack.site

    def at(self, site: int) -> Stack | None:
        index = (site & 0xFFFFFFFF) - 1
        known = site >> 32 == self._generation and 0 <= index < len(self._sites)
        return self._sites[index] if known else None

    def current(self) -> Stack:
        if self._nodes > _MOST_NODES:  # Generated code can make new stacks for ever.
            self._root, self._nodes, self._sites = Stack(None, None, 0), 0, []
            self._generation += 1
        frame = _innermost_frame()
        while not COMPILED and frame is not None and frame.f_code.co_filename.startswith(_HERE):
            frame = frame.f_back
        node = self._follow(self._root, frame)
        outermost = node.code.co_filename if node.code else PACKAGE
        if outermost.startswith(PACKAGE) or "/torch/" in outermost:
            node = self._follow(node, caller_of_backward())
        return node

    def _follow(self, node: Stack, frame: FrameType | None) -> Stack:
        depth = 0
        while frame is not None and depth < _DEEPEST:
            code = frame.f_code
            key = (id(code) << 12) + frame.f_lasti
            caller = node.callers.get(key)
            if caller is None or caller.code is not code:
                caller = node.callers[key] = Stack(node, code, frame.f_lineno or 0)
                self._nodes += 1
            node, frame, depth = caller, frame.f_back, depth + 1
        return node


def _innermost_frame() -> FrameType | None:
    """None in a thread that runs no Python.

    `sys._getframe` takes its caller for Python code. A destructor can come here while a frame is
    being built or taken down, as when a generator is made, and it would then corrupt that frame.
    """
    address = _frame_address()
    return _object_at(address) if address else None


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames`. Keeping the caller's own frame from it would make a cycle."""
    collecting = gc.isenabled()
    gc.disable()  # In Python 3.11, a finalizer that runs inside this call can deadlock.
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def caller_of_backward() -> FrameType | None:
    """Autograd's threads have no callers in Python, so they borrow those of a thread that waits."""
    frames = current_frames()
    waiting = [f for f in frames.values() if f.f_code.co_name == "_engine_run_backward"]
    frames.clear()  # Uncompiled, it holds this frame, and the cycle would keep all callers' locals.
    return waiting[0] if waiting else None

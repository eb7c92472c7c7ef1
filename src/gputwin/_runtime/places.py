"""Which frame of a stack is worth showing: the innermost of the user's own code."""

import re

from gputwin._checks.findings import shorten
from gputwin._runtime.allocator.stacks import PACKAGE, Frame

_FRAMEWORK = re.compile(
    rf"(^|/)(torch|gputwin/(_\w+|cuda|multiprocessing))/|^{re.escape(PACKAGE)}|^<frozen "
    r"|^<eval_with_key|/torchinductor_"
)
_LIBRARY = re.compile(r"(site|dist)-packages/|/[lL]ib/python3[.\d]*/|/Lib/")


def python_frames(frames: list[Frame]) -> list[Frame]:
    """A snapshot from a GPU has C++ frames too."""
    return [f for f in frames if f[0].endswith((".py", ".ipynb", ">")) and "::" not in f[2]]


def users_frames(frames: list[Frame]) -> list[Frame]:
    return python_frames(
        [f for f in frames if not (_FRAMEWORK.search(f[0]) or _LIBRARY.search(f[0]))]
    )


def users_frame(frames: list[Frame]) -> Frame | None:
    outside = [frame for frame in frames if not _FRAMEWORK.search(frame[0])]
    return next(iter(users_frames(outside) or outside or frames), None)


def users_line(frames: list[Frame]) -> str:
    """As a caveat names a place: `train.py:12`."""
    file, line, _ = users_frame(frames) or ("<unknown>", 0, "")
    return f"{shorten(file)}:{line}"

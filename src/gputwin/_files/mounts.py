"""The mounted file systems, and paths within folders."""

import os
import re
from typing import NamedTuple


class Mount(NamedTuple):
    type: str
    writable: bool


def read_mounts() -> dict[str, Mount]:
    """By mount point. Of two at one point, the upper counts."""
    mounts = {}
    with open("/proc/self/mounts", "rb") as table:
        for line in table:
            _, point, kind, options, *_ = line.split(b" ")
            point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), point)
            mounts[os.fsdecode(point)] = Mount(os.fsdecode(kind), b"ro" not in options.split(b","))
    return mounts


def is_within(path: str, *folders: str) -> bool:
    """Whether an absolute path is one of these folders or lies under one."""
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def mount_point(path: str, points: list[str]) -> str:
    return max((point for point in points if is_within(path, point)), key=len, default="/")

"""What a program did to its copy-on-write view of the files."""

import enum
import os
import shutil
from typing import NamedTuple, Protocol


class Kind(enum.StrEnum):
    CREATED = enum.auto()
    CHANGED = enum.auto()
    REMOVED = enum.auto()


class Change(NamedTuple):
    path: str
    kind: Kind
    copy: str = ""  # Where the program's version is.
    moved_from: str = ""  # In place of that, the real entry that it only moved here.


class View(Protocol):
    """A way to give processes their own copy of whatever they change."""

    environment: dict[str, str]
    caveats: list[str]
    namespaces: list[int]  # The descriptors of those that `enter` joins.

    def enter(self) -> None:
        """Called in the program's process, just before it starts."""

    def changes(self) -> list[Change]:
        """A folder comes before its contents. One that only holds changes is not among them."""

    def close(self) -> None: ...


def compare(copy: str, path: str) -> list[Change]:
    """A file is copied when it is opened for writing, which need not change it."""
    try:
        old, new = os.lstat(path), os.lstat(copy)
    except OSError:
        return [Change(path, Kind.CREATED, copy)]
    if is_folder(copy) and is_folder(path):
        return []
    same = (old.st_mode, old.st_size, old.st_mtime_ns) == (
        new.st_mode,
        new.st_size,
        new.st_mtime_ns,
    )
    return [] if same else [Change(path, Kind.CHANGED, copy)]


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def list_folder(path: str) -> list[str]:
    try:
        return sorted(os.listdir(path))
    except OSError:
        return []


def duplicate(source: str, target: str) -> None:
    if is_folder(source):
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copy2(source, target, follow_symlinks=False)

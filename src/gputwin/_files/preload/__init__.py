"""A copy-on-write view for where mounts are forbidden: a library that redirects libc's file calls.

`view.h` describes how the changes are kept. Landlock, where the kernel has it, stops the programs
that go around libc.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from gputwin import _compiler
from gputwin._files import landlock
from gputwin._files.changes import Change, Kind, compare, duplicate, is_folder, list_folder
from gputwin._files.mounts import is_within
from gputwin._system import SetupError

_LIBRARY = "gputwin-preload.so"
_SOURCES = Path(__file__).parent
_FLAGS = "-std=gnu11", "-O2", "-Wall", "-Wextra", "-U_FORTIFY_SOURCE", f"-I{_SOURCES}", "-ldl"
_PLACEHOLDER, _UNLISTED = "/.//./.", ".gputwin-unlisted"  # As in view.h.


def is_loaded() -> bool:
    return _LIBRARY in os.environ.get("LD_PRELOAD", "")


class Preload:
    def __init__(self, scratch: str, reason: str, writable: list[str]) -> None:
        """Nothing under `scratch` is copied on write. `reason` is why there is no overlay."""
        if is_loaded():
            raise SetupError("without overlay mounts, one dry run cannot start inside another")
        if " " in scratch or ":" in scratch:
            raise SetupError("LD_PRELOAD cannot name a path with a space or a colon: change TMPDIR")
        self._scratch, self._writable = scratch, writable
        self.namespaces: list[int] = []
        os.symlink(cached := _compiled(), library := os.path.join(scratch, _LIBRARY))
        os.symlink(f"{_PLACEHOLDER}/", os.path.join(scratch, "files"))
        # A process that outlives the run finds only the second name, and may then write nothing.
        names = library, *[cached] * (" " not in cached), os.environ.get("LD_PRELOAD", "")
        self.environment = {"LD_PRELOAD": " ".join(names).strip()}
        # The last two are for a program that opens /dev/stdout when that is a file.
        self._rules = landlock.writable_only([scratch, "/dev", "/proc", "/dev/fd/1", "/dev/fd/2"])
        unguarded = (
            "Not guarded: programs that bypass it, as static and Go ones do"
            if self._rules is None
            else "Programs that bypass it, as static and Go ones do, could not write. Not guarded: "
            "/dev/shm, and permissions and times that such programs set"
        )
        self.caveats = [
            f"Overlay mounts could not be used ({reason}), so files were guarded by redirecting "
            f"the C library's calls. {unguarded}"
        ]

    def enter(self) -> None:
        if self._rules is not None:
            landlock.restrict_this_process(self._rules)

    def close(self) -> None:
        if self._rules is not None:
            os.close(self._rules)
            self._rules = None

    def changes(self) -> list[Change]:
        files, log = os.path.join(self._scratch, "files"), Path(self._scratch, "removed")
        removed = set(os.fsdecode(log.read_bytes()).split("\0")) if log.exists() else set()
        return list(self._within(files, "/", removed)) if is_folder(files) else []

    def _within(self, copies: str, folder: str, removed: set[str]) -> Iterator[Change]:
        names = list_folder(copies)
        if is_folder(folder):
            for name in sorted(set(list_folder(folder)) - set(names)):
                path = os.path.join(folder, name)
                # Otherwise, somebody else made it while the program ran.
                if not removed.isdisjoint(map(str, (path, *Path(path).parents))):
                    yield Change(path, Kind.REMOVED)
        for name in names:
            copy, path = os.path.join(copies, name), os.path.join(folder, name)
            target = os.readlink(copy) if os.path.islink(copy) else ""
            if name == _UNLISTED or target == _PLACEHOLDER + path:
                continue
            if target.startswith(_PLACEHOLDER):  # The program moved a real entry here.
                if not is_within(path, *self._writable):
                    source = target.removeprefix(_PLACEHOLDER)
                    yield from (c._replace(copy="", moved_from=source) for c in compare(copy, path))
                    continue
                os.unlink(copy)
                duplicate(target, copy)
            yield from compare(copy, path)
            if is_folder(copy):
                yield from self._within(copy, path, removed)


def _compiled() -> str:
    header, source = ((_SOURCES / name).read_text() for name in ("view.h", "calls.c"))
    source = f"// {_compiler.digest(header)}\n{source}"
    purpose = "guarding your files in a dry run where overlay mounts are forbidden"
    return _compiler.shared_library("preload", source, _FLAGS, purpose)

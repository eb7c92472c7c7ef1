"""Python's renames and hard links in a dry run, which are logged, and work as on the real files.

An overlay without privileges cannot rename a folder of its lower layer, and one file system may be
covered by several overlays. The kernel then asks for a copy, as `mv` makes one; Python does not.
"""

import errno
import functools
import os
from collections.abc import Callable
from typing import Any

MOUNTS_VARIABLE = "GPUTWIN_REAL_MOUNTS"  # The mount points outside the overlay, as a JSON list.
LOG_VARIABLE = "GPUTWIN_RENAME_LOG"  # The file in which `moves.py` finds each source and target.


def patch() -> None:
    mounts, log = os.environ.get(MOUNTS_VARIABLE, ""), os.environ.get(LOG_VARIABLE, "")
    if mounts or log:
        move = functools.partial(_move, os.replace)
        for name in "rename", "replace":
            setattr(os, name, _Patched(getattr(os, name), move, mounts, log))
        os.link = _Patched(os.link, _link, mounts, "")


class _Patched:
    """Like the built-in function, and unlike a Python one, it does not bind as a method."""

    def __init__(
        self, usual: Callable[..., None], by_copy: Callable[[str, str], None], mounts: str, log: str
    ) -> None:
        functools.update_wrapper(self, usual)
        self._usual, self._by_copy, self._mounts, self._log = usual, by_copy, mounts, log
        for capable in os.supports_dir_fd, os.supports_follow_symlinks:
            if usual in capable:
                capable.add(self)

    def __reduce__(self) -> str:
        self.__module__ = "os"
        return self._usual.__name__

    def __call__(self, src: Any, dst: Any, **options: Any) -> None:
        try:
            self._usual(src, dst, **options)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            self._note(src, dst, options)  # If this fails too, `shutil.move` goes on by copying.
            ends = _ends(src, dst, options)
            if not self._are_on_one_mount(*ends):
                raise  # A real run fails too.
            self._by_copy(*ends)
        else:
            self._note(src, dst, options)

    def _are_on_one_mount(self, source: str, target: str) -> bool:
        import json

        from gputwin._files.mounts import mount_point

        points = json.loads(self._mounts or "[]")
        return bool(points) and mount_point(source, points) == mount_point(target, points)

    def _note(self, src: Any, dst: Any, options: dict[str, Any]) -> None:
        if self._log and os.path.isdir(os.path.dirname(self._log)):  # Its run may have ended.
            with open(self._log, "ab", buffering=0) as log:
                log.write(os.fsencode("".join(f"{end}\0" for end in _ends(src, dst, options))))


def _ends(src: Any, dst: Any, options: dict[str, Any]) -> tuple[str, str]:
    return _absolute(src, options.get("src_dir_fd")), _absolute(dst, options.get("dst_dir_fd"))


def _absolute(path: Any, folder: int | None) -> str:
    start = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)


def _move(replace: Callable[[str, str], None], source: str, target: str) -> None:
    import shutil

    from gputwin._files.changes import duplicate, is_folder

    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    remove: Callable[[str], None] = shutil.rmtree if is_folder(source) else os.unlink
    duplicate(source, draft)
    try:
        replace(draft, target)
    except OSError:
        remove(draft)
        raise
    remove(source)


def _link(source: str, target: str) -> None:
    import shutil

    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    shutil.copy2(source, target, follow_symlinks=False)

"""Renames and hard links that work on the real files, but would fail in a dry run's view of them.

An overlay without privileges cannot rename a folder of its lower layer, and one file system may be
covered by several overlays. The kernel then asks for a copy, as `mv` makes one; Python does not.
"""

import errno
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from gputwin._imports import when_imported

MOUNTS_VARIABLE = "GPUTWIN_REAL_MOUNTS"  # The mount points outside the overlay, as a JSON list.

PRELOAD_LIBRARY = "gputwin-preload.so"


def patch() -> None:
    if PRELOAD_LIBRARY in os.environ.get("LD_PRELOAD", ""):
        when_imported("safetensors", _patch_safetensors)
    if MOUNTS_VARIABLE in os.environ:
        move = functools.partial(_move, os.replace)
        for name, by_copy in ("rename", move), ("replace", move), ("link", _link):
            setattr(os, name, _Fallback(getattr(os, name), by_copy, os.environ[MOUNTS_VARIABLE]))


def _patch_safetensors() -> None:
    """It renames its draft without libc, so it is told where the preloaded library keeps a file."""
    module: Any = sys.modules["safetensors"]
    serialize = module.serialize_file

    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with open(draft := f"{os.fspath(filename)}.{os.urandom(4).hex()}.tmp", "xb") as file:
            stored = os.readlink(f"/proc/self/fd/{file.fileno()}")
        serialize(tensor_dict, stored, *args, **kwargs)
        os.replace(draft, filename)  # Tensors that were loaded from the old file still map it.

    module.serialize_file = serialize_file


class _Fallback:
    """Like the built-in function, and unlike a Python one, it does not bind as a method."""

    def __init__(
        self, usual: Callable[..., None], by_copy: Callable[[str, str], None], mounts: str
    ) -> None:
        functools.update_wrapper(self, usual)
        self._usual, self._by_copy, self._mounts = usual, by_copy, mounts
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
            import json

            from gputwin._files.mounts import mount_point

            source = _absolute(src, options.get("src_dir_fd"))
            target = _absolute(dst, options.get("dst_dir_fd"))
            points = json.loads(self._mounts)
            if mount_point(source, points) != mount_point(target, points):
                raise  # A real run fails too.
            self._by_copy(source, target)


def _absolute(path: Any, folder: int | None) -> str:
    start = "" if folder is None else f"/proc/self/fd/{folder}"
    parent, name = os.path.split(os.path.join(start, os.fsdecode(path)).rstrip("/"))
    return os.path.join(os.path.realpath(parent), name)


def _move(replace: Callable[[str, str], None], source: str, target: str) -> None:
    import shutil

    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    if os.path.isdir(source) and not os.path.islink(source):
        remove: Callable[[str], None] = shutil.rmtree
        shutil.copytree(source, draft, symlinks=True)
    else:
        remove = os.unlink
        shutil.copy2(source, draft, follow_symlinks=False)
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

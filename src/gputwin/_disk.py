"""gputwin's own files: where they are cached, and reading and writing them safely."""

import contextlib
import errno
import mmap
import os
import re
from collections.abc import Iterator
from typing import Any

_DESCRIPTOR = re.compile(r"/dev/(stdout|stderr)|/(?:dev|proc/self)/fd/(\d+)")


def cache_folder() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.abspath(os.environ.get("GPUTWIN_CACHE_DIR") or os.path.join(home, "gputwin"))


def mapped_file(path: str, size: int, grow: bool = False) -> mmap.mmap:
    """A new or longer file of zeros. What is stored in the mapping outlives a killed process."""
    descriptor = os.open(path, os.O_RDWR | (0 if grow else os.O_CREAT | os.O_EXCL), 0o600)
    try:
        os.posix_fallocate(descriptor, 0, size)  # A full disk fails here, not with SIGBUS later.
        return mmap.mmap(descriptor, size)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(error.errno, describe_full_folder(os.path.dirname(path))) from None
    finally:
        os.close(descriptor)


def read_json_lines(path: str) -> Iterator[Any]:
    """Of a file that may be missing, and whose last line another process may still be writing."""
    import json

    with contextlib.suppress(FileNotFoundError), open(path) as lines:
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


def read_tsv(path: str) -> list[dict[str, str]]:
    with open(path, encoding="utf-8") as table:
        columns, *lines = (line.rstrip("\n").split("\t") for line in table)
    return [dict(zip(columns, line, strict=True)) for line in lines]


def describe_full_folder(folder: str) -> str:
    return f"the temporary folder {folder} is full: make room there, or name another in TMPDIR"


@contextlib.contextmanager
def locked(path: os.PathLike[str]) -> Iterator[None]:
    """Hold a lock that excludes other processes and ends with this one."""
    import fcntl

    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file's contents whole or not at all. Pipes and terminals are simply written."""
    if named := _DESCRIPTOR.fullmatch(os.path.abspath(path)):  # The shell may have given it a log.
        descriptor = {"stdout": 1, "stderr": 2}.get(named[1]) or int(named[2])
        with open(descriptor, "wb", closefd=False) as stream:
            stream.write(data)
        return
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            stream.write(data)
        return
    target = os.path.realpath(path)
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # It is new, or its file system has no modes.
                os.fchmod(file.fileno(), os.stat(target).st_mode & 0o777)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)

"""Opening a pickle from a stranger: plain data only, and only so much of it."""

import gzip
import io
import os
import pickle
import stat
import zlib
from typing import NoReturn

from gputwin import _system
from gputwin._units import GIB, MIB, format_size

SIZE_LIMIT = 2 * GIB
_EXPANSION = 40  # Python objects take up to about this many bytes for each byte of a pickle.
_FOREIGN = {
    b"PK": "a zip archive, such as a checkpoint",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "HTML or XML",
}


class BadSnapshot(ValueError):
    """The message completes a sentence that begins with the file's name."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        wanted = f"{module}.{name}"[:100]
        raise BadSnapshot(
            f"is not a memory snapshot: it would load {wanted!r}, and a snapshot is plain data"
        )


def load(path: str) -> tuple[object, int]:
    """The data, and the size of its pickle."""
    data = _read(path)
    if not data:
        raise BadSnapshot("is empty")
    for start, kind in _FOREIGN.items():
        if data.startswith(start):
            raise BadSnapshot(f"is not a memory snapshot, but looks like {kind}")
    try:
        with _system.memory_allowance(_EXPANSION * len(data) + 256 * MIB):
            return _PlainData(io.BytesIO(data)).load(), len(data)
    except BadSnapshot:
        raise
    except MemoryError:
        raise BadSnapshot("is damaged, or needs more memory than this machine has") from None
    except Exception as error:  # The unpickler raises nearly any type on bad input.
        if not data.startswith(pickle.PROTO):
            raise BadSnapshot("is not a memory snapshot: it is not a pickle") from None
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise BadSnapshot("is truncated: the pickle ends too early") from None
        raise BadSnapshot(f"is a damaged pickle ({type(error).__name__})") from None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            _require_within_limit(status.st_size)
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return _read_all(file)
            if stat.S_ISREG(status.st_mode):
                # The trailer gives the length. If the file is cut short, that is any four bytes,
                # so it is believed only where the file is large enough to hold that much.
                claimed = int.from_bytes(
                    os.pread(file.fileno(), 4, max(status.st_size - 4, 0)), "little"
                )
                if claimed < 1032 * status.st_size and claimed > SIZE_LIMIT:
                    raise BadSnapshot(
                        "is truncated, or unpacks to more than "
                        f"{format_size(SIZE_LIMIT)}, the limit"
                    )
            return _read_all(gzip.GzipFile(fileobj=file))
    except EOFError:
        raise BadSnapshot("is truncated: the gzip data ends too early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadSnapshot(f"is a damaged gzip file ({error})") from None
    except OSError as error:
        raise BadSnapshot(f"cannot be read: {error.strerror}") from None


def _read_all(file: io.BufferedIOBase) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(16 * MIB):
        data.write(chunk)
        _require_within_limit(data.tell())
    return data.getvalue()


def _require_within_limit(size: int) -> None:
    if size > SIZE_LIMIT:
        raise BadSnapshot(
            f"is larger than {format_size(SIZE_LIMIT)}, the limit: record again with a "
            "lower max_entries"
        )

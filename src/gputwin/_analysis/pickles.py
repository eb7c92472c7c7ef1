"""Opening a pickle from a stranger: plain data only, and only so much of it."""

import gzip
import io
import os
import pickle
import zlib
from typing import NoReturn

from gputwin import _system
from gputwin._analysis import opcodes
from gputwin._units import GIB, MIB, format_size

SIZE_LIMIT = 2 * GIB
MOST_COMPRESSION = 200  # Real snapshots shrink 5 to 25 times.
MOST_TUPLE_DEPTH = 16
_ANY_COMPRESSION = 16 * MIB  # So much may be unpacked from a file of any size.
_EXPANSION = 40  # Python objects take up to about this many bytes for each byte of a pickle.
_FOREIGN = {
    b"PK": "a zip archive, such as a checkpoint",
    b"{": "JSON",
    b"[": "JSON",
    b"<": "HTML or XML",
}


class BadSnapshot(ValueError):
    """The message completes a sentence that begins with the file's name."""


class _Tuple(list[object]):
    """Stands in for a tuple. As a list, it cannot be hashed."""

    __slots__ = ("depth",)
    depth: int


_Tuple.__name__ = "tuple"  # As messages should call it.


class _PlainData(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BufferedReader(opcodes.Guarded(data), MIB))
        self._strings: dict[object, object] = {}

    def persistent_load(self, value: object) -> object:
        """Gets the tuples and long strings that `opcodes.Guarded` picked out."""
        if isinstance(value, str | bytes):
            return self._strings.setdefault(value, value)  # Equal ones then compare by identity.
        if not isinstance(value, tuple):
            return value
        items = _Tuple(value)
        items.depth = 1 + max((item.depth for item in items if type(item) is _Tuple), default=0)
        if items.depth > MOST_TUPLE_DEPTH:
            raise BadSnapshot(f"nests tuples more than {MOST_TUPLE_DEPTH} deep, the limit")
        return items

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
            return _PlainData(data).load(), len(data)
    except BadSnapshot:
        raise
    except MemoryError:
        raise BadSnapshot("is damaged, or needs more memory than this machine has") from None
    except Exception as error:  # The unpickler raises nearly any type on bad input.
        if not data.startswith(pickle.PROTO):
            raise BadSnapshot("is not a memory snapshot: it is not a pickle") from None
        if isinstance(error, opcodes.LongInteger):
            raise BadSnapshot(
                f"has an integer of more than {opcodes.MOST_INTEGER_BITS} bits, the limit"
            ) from None
        if "unhashable" in str(error):
            raise BadSnapshot("is not a memory snapshot: it has a container as a key") from None
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise BadSnapshot("is truncated: the pickle ends too early") from None
        raise BadSnapshot(f"is a damaged pickle ({type(error).__name__})") from None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            _require_within_limit(os.fstat(file.fileno()).st_size)
            data = _read_all(file)
        return _unpack(data) if data.startswith(b"\x1f\x8b") else data
    except EOFError:
        raise BadSnapshot("is truncated: the gzip data ends too early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise BadSnapshot(f"is a damaged gzip file ({error})") from None
    except OSError as error:
        raise BadSnapshot(f"cannot be read: {error.strerror}") from None


def _unpack(packed: bytes) -> bytes:
    # The trailer gives the length. If the file is cut short, that is any four bytes, so it is
    # believed only where the file is large enough to hold that much.
    if SIZE_LIMIT < int.from_bytes(packed[-4:], "little") < 1032 * len(packed):
        raise BadSnapshot(
            f"is truncated, or unpacks to more than {format_size(SIZE_LIMIT)}, the limit"
        )
    source = io.BytesIO(packed)
    return _read_all(gzip.GzipFile(fileobj=source), source)


def _read_all(file: io.BufferedIOBase, packed: io.BytesIO | None = None) -> bytes:
    data = io.BytesIO()
    while chunk := file.read(4 * MIB):
        data.write(chunk)
        _require_within_limit(data.tell())
        if packed and data.tell() > max(MOST_COMPRESSION * packed.tell(), _ANY_COMPRESSION):
            raise BadSnapshot(
                f"unpacks to more than {MOST_COMPRESSION} times its size, the limit: if you trust "
                "it, unpack it first"
            )
    return data.getvalue()


def _require_within_limit(size: int) -> None:
    if size > SIZE_LIMIT:
        raise BadSnapshot(
            f"is larger than {format_size(SIZE_LIMIT)}, the limit: record again with a "
            "lower max_entries"
        )

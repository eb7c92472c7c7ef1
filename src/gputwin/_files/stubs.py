"""Stubs: what a dry run holds in place of a checkpoint that it did not download.

A stub has the checkpoint's names, shapes and dtypes, and the few small tensors that may steer a
program. It is not a valid checkpoint, so a reader that knows nothing of stubs fails on one, and
never takes it for weights.
"""

import concurrent.futures
import io
import json
import os
import pickle
import re
import struct
import zipfile
from collections.abc import Callable
from typing import IO, Any

from gputwin._units import KIB, MIB

Fetch = Callable[[int, int], bytes]  # The bytes of the checkpoint from one offset to another.
Header = dict[str, Any]

LENGTH = struct.Struct("<Q")
OMITTED = ".omitted_by_dry_run"  # In a zip file, the ending of a record that stands for a storage.
MARK = b"\ngputwin did not download these weights\n"  # Every stub ends so.
TORCH_FRAMEWORK = "pt", "torch", "pytorch"  # What `safe_open` calls PyTorch.

_AT_ONCE = 16 * KIB  # A request costs about as much as so many more bytes in another.
_LARGEST_STEERING = 32 * KIB - 1
_MOST_STEERING = 4 * MIB  # For one file.
_LONGEST_HEADER = 100_000_000  # As MAX_HEADER_SIZE in safetensors.
_STORAGE = re.compile(r"[^/]+/data/([^/]+)")


class NoRangesError(Exception):
    """The server sends a file only from its start."""


def is_stub(path: str | os.PathLike[str]) -> bool:
    try:
        if not os.path.isfile(path):
            return False
        with open(path, "rb") as file:
            file.seek(-len(MARK), os.SEEK_END)
            return file.read() == MARK
    except OSError:
        return False


def _may_affect_control_flow(floating: bool, size: int) -> bool:
    """Positions, counters, masks and serialised quantization state do, and so may one number."""
    return size <= (8 if floating else _LARGEST_STEERING)


# safetensors


def of_safetensors(fetch: Fetch, size: int) -> bytes | None:
    """The header, the small tensors, and an index of those. None if the file is not valid."""
    head = fetch(0, _AT_ONCE)
    start = LENGTH.size + LENGTH.unpack_from(head)[0]
    if start > min(size, _LONGEST_HEADER):
        return None
    head = head[:start] if start <= len(head) else fetch(0, start)
    try:
        entries = tensors_of(json.loads(head[LENGTH.size :]))
        spans = {name: span_of(entry, start) for name, entry in entries.items()}
        if max(end for _, end in spans.values()) != size:
            return None
        wanted, total = {}, 0
        for length, name in sorted((end - begin, name) for name, (begin, end) in spans.items()):
            if (
                _may_affect_control_flow(is_float(entries[name]), length)
                and total + length <= _MOST_STEERING
            ):
                wanted[name], total = spans[name], total + length
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    stub, index = bytearray(head), {}
    for name, data in _fetch_together(fetch, wanted).items():
        index[name] = len(stub)
        stub += data
    text = json.dumps(index).encode()
    return bytes(stub + text + LENGTH.pack(len(text)) + MARK)


def _fetch_together(fetch: Fetch, spans: dict[str, tuple[int, int]]) -> dict[str, bytes]:
    groups: list[list[str]] = []
    for name in sorted(spans, key=spans.__getitem__):
        if not groups or spans[name][0] - spans[groups[-1][-1]][1] > _AT_ONCE:
            groups.append([])
        groups[-1].append(name)

    def fetch_group(names: list[str]) -> dict[str, bytes]:
        first, last = spans[names[0]][0], spans[names[-1]][1]
        data = fetch(first, last) if last > first else b""
        return {name: data[spans[name][0] - first : spans[name][1] - first] for name in names}

    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return {name: data for g in pool.map(fetch_group, groups) for name, data in g.items()}
    except NoRangesError:
        return {}


def read_header(file: IO[bytes]) -> tuple[Header, int]:
    """That of a safetensors file or its stub, and where the tensors begin."""
    file.seek(0)
    length = LENGTH.unpack(file.read(LENGTH.size))[0]
    return json.loads(file.read(length)), LENGTH.size + length


def tensors_of(header: Header) -> Header:
    return {name: entry for name, entry in header.items() if name != "__metadata__"}


def span_of(entry: Header, start: int) -> tuple[int, int]:
    begin, end = entry["data_offsets"]
    return start + begin, start + end


def is_float(entry: Header) -> bool:
    return bool(entry["dtype"].startswith(("F", "BF", "C")))


def read_index(stub: bytes) -> dict[str, int]:
    """Where the stub of a safetensors file has each tensor that was fetched."""
    end = len(stub) - len(MARK) - LENGTH.size
    return dict(json.loads(stub[end - LENGTH.unpack_from(stub, end)[0] : end]))


# The zip files of torch.save


def of_torch_zip(fetch: Fetch, size: int) -> bytes | None:
    """The archive without its storages, as `dry_run/saving.py` reads it. None for other files."""
    try:
        with zipfile.ZipFile(io.BufferedReader(_Remote(fetch, size), _AT_ONCE)) as archive:
            names = {name.partition("/")[2]: name for name in archive.namelist()}
            if "data.pkl" not in names or "constants.pkl" in names:  # That is TorchScript.
                return None
            sizes = (e.file_size for e in archive.infolist() if _STORAGE.fullmatch(e.filename))
            if max(sizes, default=0) <= _LARGEST_STEERING:  # Its bulk is not in tensors.
                return None
            pickled = archive.read(names["data.pkl"])
            if (floats := _float_storages(pickled)) is None:
                return None
            with zipfile.ZipFile(buffer := io.BytesIO(), "w") as stub:
                stub.comment = MARK
                for entry in archive.infolist():
                    name, storage = entry.filename, _STORAGE.fullmatch(entry.filename)
                    if storage and not _may_affect_control_flow(
                        storage[1] in floats, entry.file_size
                    ):
                        stub.writestr(name + OMITTED, b"")
                    else:
                        is_pickle = name == names["data.pkl"]
                        stub.writestr(name, pickled if is_pickle else archive.read(entry))
    except (zipfile.BadZipFile, NoRangesError):
        return None
    return buffer.getvalue()


class _Remote(io.RawIOBase):
    def __init__(self, fetch: Fetch, size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._size)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._size)
        data = self._fetch(self._position, end) if end > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Inert:
    """Stands for every class and function of a pickle, so that reading one runs none of them."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = __init__


def _float_storages(pickled: bytes) -> set[str] | None:
    """The keys of the storages of floating-point numbers, or None if the pickle does not tell."""
    keys = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            return type(name, (_Inert,), {})

        def persistent_load(self, saved: Any) -> None:
            _, kind, key, *_ = saved
            if re.search("Float|Half|Double", kind.__name__):
                keys.add(key)

    try:
        Reader(io.BytesIO(pickled)).load()
    except Exception:  # A pickle can raise anything.
        return None
    return keys

"""Saving a model in a dry run without its skipped tensors, so that it takes no memory or disk.

Small tensors, such as step counters, are saved as usual. `torch.load` in the same run gives the
others back as skipped; anywhere else it fails, rather than load weights that were never computed.
"""

import functools
import json
import os
import struct
import sys
from collections.abc import Callable
from typing import IO, Any

import torch

from gputwin._files.stubs import OMITTED
from gputwin._imports import when_imported
from gputwin._pytorch.dry_run.stopping import Program
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import wrap
from gputwin._pytorch.unobserved import bytes_of
from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME

_SMALL = 1 << 16  # Bytes. So much is saved whatever it holds.
_LENGTH = struct.Struct("<q")  # Before a storage in the legacy format, and a safetensors header.
_OMITTED_LENGTH = _LENGTH.pack(-1)


def omit_skipped_tensors(program: Program) -> None:
    def omits(data: Any) -> bool:
        RUNTIME.record.note_time(Progress.REAL_UNTIL)
        if not _is_large_and_skipped(data):
            return False
        caveat(f"At {program.line()}, skipped tensors were left out of what was saved")
        return True

    _patch_zip_format(omits)
    _patch_legacy_format(omits)
    when_imported("safetensors.torch", lambda: _patch_safetensors(omits))


def _is_large_and_skipped(data: Any) -> bool:
    if isinstance(data, torch.UntypedStorage):
        return bool(data.nbytes() > _SMALL and not native.is_real(bytes_of(data)))
    is_tensor = isinstance(data, torch.Tensor)
    return bool(is_tensor and not native.is_real(data) and data.nbytes > _SMALL)


class _Archive:
    """PyTorch's reader or writer of zip files, with a method replaced."""

    def __init__(self, archive: Any, **methods: Callable[..., Any]) -> None:
        self._archive = archive
        vars(self).update(methods)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


def _patch_zip_format(omits: Callable[[Any], bool]) -> None:
    @wrap(torch.serialization, "_save")
    def save(usual: Any, obj: object, writer: Any, *args: Any, **kwargs: Any) -> None:
        def write_record(name: str, data: Any, size: int) -> None:
            if omits(data):
                name, data, size = name + OMITTED, "", 0
            writer.write_record(name, data, size)

        usual(obj, _Archive(writer, write_record=write_record), *args, **kwargs)

    @wrap(torch.serialization, "_load")
    def load(usual: Any, reader: Any, *args: Any, **kwargs: Any) -> Any:
        names = reader.get_all_records()
        omitted = {name.removesuffix(OMITTED) for name in names if name.endswith(OMITTED)}
        if not omitted:
            return usual(reader, *args, **kwargs)

        def read(name: str, size: int, kind: type) -> Any:
            if name not in omitted:
                return reader.get_storage_from_record(name, size, kind)
            native.mark_skipped(data := bytes_of(torch.UntypedStorage(size)))
            return data

        def locate(method: Callable[[str], int], name: str) -> int:
            return method(name + OMITTED * (name in omitted))

        offsets = {
            name: functools.partial(locate, getattr(reader, name))
            for name in ("get_record_offset", "get_record_header_offset")
        }
        kwargs["overall_storage"] = None  # With `mmap=True`, there are no bytes to map.
        return usual(_Archive(reader, get_storage_from_record=read, **offsets), *args, **kwargs)


def _patch_legacy_format(omits: Callable[[Any], bool]) -> None:
    """`pickle` and `joblib` use this format for tensors too."""

    @wrap(torch.UntypedStorage, "_write_file")
    def write(usual: Any, storage: Any, file: IO[bytes], *args: Any) -> None:
        if omits(storage):
            file.write(_OMITTED_LENGTH)
            file.flush()  # PyTorch writes the next storage to the descriptor.
        else:
            usual(storage, file, *args)

    @wrap(torch.UntypedStorage, "_set_from_file")
    def read(usual: Any, storage: Any, file: IO[bytes], offset: int | None, *args: Any) -> Any:
        if offset is None:
            start = file.tell()
            length = file.read(_LENGTH.size)
        else:  # PyTorch reads from the descriptor, which Python's buffer must not get ahead of.
            start, length = offset, os.pread(file.fileno(), _LENGTH.size, offset)
        if length == _OMITTED_LENGTH:
            file.seek(start + _LENGTH.size)
            native.mark_skipped(bytes_of(storage))
            return storage
        if offset is None:
            file.seek(start)
        return usual(storage, file, offset, *args)


def _patch_safetensors(omits: Callable[[Any], bool]) -> None:
    """The format fixes the file's size, so skipped tensors become holes in it."""

    @wrap(sys.modules["safetensors.torch"], "save_file")
    def save_file(usual: Any, tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        given = tensors.items() if isinstance(tensors, dict) else ()
        omitted = {name: t for name, t in given if omits(t) and t.is_contiguous()}
        # With their first elements, the library still checks for shared memory and names dtypes.
        stubs = {name: tensor.view(-1)[:1] for name, tensor in omitted.items()}
        usual(tensors | stubs if stubs else tensors, filename, *args, **kwargs)
        if omitted:
            _insert_holes(filename, omitted)


def _insert_holes(path: Any, omitted: dict[str, Any]) -> None:
    with open(path, "r+b") as file:
        header = json.loads(file.read(_LENGTH.unpack(file.read(_LENGTH.size))[0]))
        data, pieces, end = memoryview(file.read()), [], 0
        entries = [item for item in header.items() if item[0] != "__metadata__"]
        for name, entry in sorted(entries, key=lambda item: item[1]["data_offsets"]):
            piece = data[slice(*entry["data_offsets"])]
            pieces.append((end, piece))
            size = omitted[name].nbytes if name in omitted else len(piece)
            entry["data_offsets"] = [end, end := end + size]
            if name in omitted:
                entry["shape"] = omitted[name].shape
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # The tensors stay aligned.
        file.truncate(file.seek(0))
        start = file.write(_LENGTH.pack(len(text)) + text)
        for offset, piece in pieces:
            file.seek(start + offset)
            file.write(piece)
        file.truncate(start + end)

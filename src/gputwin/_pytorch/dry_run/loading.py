"""Loading safetensors files in a dry run without reading their weights.

The library maps a whole file copy-on-write, which Linux refuses if that is larger than the memory.
It would also read holes as zeros, and fails on stubs. So those files get a reader of their own.
"""

import bisect
import contextlib
import functools
import io
import math
import mmap
import os
import sys
from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from gputwin._files import stubs
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.unobserved import unobserved
from gputwin._units import MIB

# Files up to this total may be data sets and not weights, so they load as usual.
_ORDINARY_BYTES = 512 * MIB
_LARGEST_READ = 1 << 16  # Elements of a weight in any further file.
_MAP_NORESERVE = 0x4000  # The mmap module has it from Python 3.13 on.
_ordinary: dict[tuple[int, int], int] = {}  # Sizes, by device and inode.


def open_file(
    usual: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    """In place of `safe_open`, which is `usual`."""
    with contextlib.suppress(FileNotFoundError):
        usual("", framework, device, **options)  # This checks the arguments.
    if stubs.is_stub(filename):
        with open(filename, "rb") as file:
            return _of_stub(file.read(), _converter(framework, device))
    usual(filename, "numpy")  # This checks the file, with a mapping that is only for reading.
    with open(filename, "rb") as file:
        holes, status = _holes(file), os.fstat(file.fileno())
        with_this = _ordinary | {(status.st_dev, status.st_ino): status.st_size}
        if holes or sum(with_this.values()) > _ORDINARY_BYTES:
            return _of_file(file, holes, _converter(framework, device))
    _ordinary.update(with_this)
    return usual(filename, framework, device, **options)


def load_stub(stub: bytes) -> dict[str, Tensor]:
    return _of_stub(stub, lambda tensor: tensor).get_tensors()


def _converter(framework: str, device: Any) -> Callable[[Tensor], Any]:
    if framework in stubs.TORCH_FRAMEWORK:
        return lambda tensor: tensor.to("cpu" if device is None else device)
    if framework in ("np", "numpy"):
        return lambda tensor: tensor.numpy()
    raise NotImplementedError(
        f"a dry run did not download these weights, and cannot stand in for them in {framework}: "
        "download them before the run"
    )


def _of_stub(stub: bytes, convert: Callable[[Tensor], Any]) -> "_Checkpoint":
    header, _ = stubs.read_header(io.BytesIO(stub))
    return _Checkpoint(header, bytearray(stub), stubs.read_index(stub), convert)


def _of_file(file: IO[bytes], holes: list[int], convert: Callable[[Tensor], Any]) -> "_Checkpoint":
    header, start = stubs.read_header(file)
    offsets = {}
    for name, entry in stubs.tensors_of(header).items():
        begin, end = stubs.span_of(entry, start)
        # Quantized weights are bytes. Wider integers may be token ids, and are read if used.
        is_weight = stubs.is_float(entry) or entry["dtype"] in ("U8", "I8")
        edge = bisect.bisect_right(holes, begin)
        has_hole = edge % 2 or edge != bisect.bisect_left(holes, end)
        if not (has_hole or (is_weight and math.prod(entry["shape"]) > _LARGEST_READ)):
            offsets[name] = begin
    data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    data.madvise(mmap.MADV_RANDOM)  # Reading ahead would reach the weights.
    return _Checkpoint(header, data, offsets, convert)


def _holes(file: IO[bytes]) -> list[int]:
    """Where each hole begins and ends, in one sorted list."""
    edges: list[int] = []
    position, size = 0, os.fstat(file.fileno()).st_size
    while position < size and (hole := os.lseek(file.fileno(), position, os.SEEK_HOLE)) < size:
        try:
            position = os.lseek(file.fileno(), hole, os.SEEK_DATA)
        except OSError:  # No data follows.
            position = size
        edges += hole, position
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return edges


class _Checkpoint:
    """As `safe_open`. Tensors that have no offset in `data` are skipped values."""

    def __init__(
        self,
        header: stubs.Header,
        data: bytearray | mmap.mmap,
        offsets: dict[str, int],
        convert: Callable[[Tensor], Any],
    ) -> None:
        self._metadata, self._entries = header.get("__metadata__"), stubs.tensors_of(header)
        self._data, self._offsets, self._convert = data, offsets, convert

    def __enter__(self) -> "_Checkpoint":
        return self

    def __exit__(self, *exception: object) -> None:
        pass  # The tensors keep the mapping alive.

    def metadata(self) -> dict[str, str] | None:
        return None if self._metadata is None else dict(self._metadata)

    def keys(self) -> list[str]:
        return sorted(self._entries)

    def offset_keys(self) -> list[str]:
        return sorted(self._entries, key=lambda name: self._entries[name]["data_offsets"])

    def get_tensor(self, name: str) -> Any:
        return self._convert(self._on_cpu(name))

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def get_slice(self, name: str) -> "_Slice":
        return _Slice(self._entry(name), functools.partial(self._on_cpu, name), self._convert)

    def _entry(self, name: str) -> Any:
        if name not in self._entries:
            raise sys.modules["safetensors"].SafetensorError(f"File does not contain tensor {name}")
        return self._entries[name]

    def _on_cpu(self, name: str) -> Tensor:
        entry = self._entry(name)
        dtype, shape = _dtype(entry["dtype"]), list(entry["shape"])
        if entry["dtype"] == "F4":  # The header counts the numbers, and PyTorch their pairs.
            shape[-1] //= 2
        with unobserved():
            if name in self._offsets and (count := math.prod(shape)):
                offset = self._offsets[name]
                flat = torch.frombuffer(self._data, dtype=dtype, count=count, offset=offset)
                return flat.view(shape)
            native.mark_skipped(tensor := torch.empty(shape, dtype=dtype, device="cpu"))
            return tensor


class _Slice:
    """As `PySafeSlice`."""

    def __init__(
        self, entry: Any, load: Callable[[], Tensor], convert: Callable[[Tensor], Any]
    ) -> None:
        self._entry, self._load, self._convert = entry, load, convert

    def get_shape(self) -> list[int]:
        return list(self._entry["shape"])

    def get_dtype(self) -> str:
        return str(self._entry["dtype"])

    def __getitem__(self, index: Any) -> Any:
        return self._convert(self._load()[index])


def _dtype(name: str) -> torch.dtype:
    from safetensors.torch import _TYPES

    newer = {"F4": torch.float4_e2m1fn_x2, "F8_E8M0": torch.float8_e8m0fnu}
    if dtype := _TYPES.get(name) or newer.get(name):
        return dtype
    raise sys.modules["safetensors"].SafetensorError(f"Dtype not understood: {name}")

"""Memory and work that are shared with NumPy, CuPy and other libraries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.streams import LEGACY
from gputwin.cuda import _devices
from gputwin.cuda._storage import Storage

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray


def pinned_empty(shape: int | Sequence[int], dtype: DTypeLike = "float32") -> NDArray[Any]:
    """A NumPy array in cached, page-locked memory, with which `non_blocking` copies do not wait."""
    import numpy as np

    from gputwin._interop import arrays, watched

    kind, shape = np.dtype(dtype), np.broadcast_shapes(shape)
    if kind.hasobject:
        raise TypeError("pinned memory cannot hold Python objects")
    session, count = RUNTIME.session(), math.prod(shape)
    owner = Allocation(session.allocator, session.current_device(), count * kind.itemsize, None)
    array = arrays.view(owner.address, count, kind, owner).reshape(shape)
    return array.view(watched.WatchedArray) if session.monitor.enabled else array


def from_dlpack(array: Any) -> Storage:
    """A storage over another library's contiguous CUDA array, ready for the current stream."""
    from gputwin._interop import dlpack

    kind, device = array.__dlpack_device__()
    if kind != dlpack.CUDA:
        raise BufferError("the array is not in CUDA memory: use a storage's from_numpy()")
    stream = RUNTIME.session().current_stream(device).handle
    with _devices.device(device):
        buffer = dlpack.take(array.__dlpack__(stream=stream or LEGACY))
    if buffer.dtype.name not in Storage._kinds:
        raise BufferError(f"there is no storage of {buffer.dtype}")
    return Storage._kinds[buffer.dtype.name]._over(
        device, buffer.address, buffer.size, buffer.owner
    )


def use_for_cupy() -> None:
    """Make CuPy allocate from this pool from now on, on CuPy's current device and stream."""
    from gputwin._interop import cupy

    cupy.install()


def launch(
    kernel: Callable[..., object],
    *arguments: object,
    reads: Iterable[Storage] = (),
    writes: Iterable[Storage] = (),
) -> None:
    """Run a Python function as a kernel on the current stream of a virtual GPU.

    Each storage among the arguments arrives as a NumPy view, and must be in `reads` or `writes`
    (the very object, so name a slice first). Only those in `writes` are writable.
    """
    from gputwin._interop import arrays

    session = RUNTIME.session()
    stream = session.current_stream(session.current_device())
    declared = (_storages(reads), _storages(writes))
    access = {id(storage): bool(write) for write in (0, 1) for storage in declared[write]}
    views = list(arguments)
    for position, storage in enumerate(arguments):
        if not isinstance(storage, Storage):
            continue
        if id(storage) not in access:
            raise ValueError(
                f"argument {position} of the kernel is in neither `reads` nor `writes`"
            )
        if storage.get_device() != session.current_device():
            raise RuntimeError(
                f"argument {position} of the kernel is on {storage.device}, and the kernel runs "
                f"on cuda:{session.current_device()}"
            )
        owner = None if stream.capture else storage._owner  # A graph holds only addresses.
        views[position] = arrays.view(
            storage.data_ptr(), len(storage), storage.dtype, owner, access[id(storage)]
        )
    read, written = ([storage._region() for storage in group] for group in declared)
    stream.launch(
        "kernel",
        getattr(kernel, "__name__", "kernel"),
        lambda to: session.driver.launch(stream.device, to, lambda: kernel(*views)),
        read,
        written,
    )


def _storages(declared: Iterable[Storage]) -> list[Storage]:
    storages = [declared] if isinstance(declared, Storage) else list(declared)
    if not all(isinstance(storage, Storage) for storage in storages):
        raise TypeError("`reads` and `writes` take storages")
    return storages

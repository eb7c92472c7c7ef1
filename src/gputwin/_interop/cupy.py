"""CuPy's allocator hook."""

import importlib
from typing import Any

from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.errors import OutOfMemoryError
from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.streams import LEGACY, PER_THREAD
from gputwin._system import SetupError

# Cached blocks belong to a stream's handle, which a new stream could get once the old is destroyed.
_streams: dict[int, object] = {}


def install() -> None:
    if RUNTIME.driver.name != "nvidia":
        raise SetupError("CuPy's kernels need a real GPU, and this process has the virtual driver")
    cupy: Any = importlib.import_module("cupy")

    def allocate(size: int) -> Any:
        session, device = RUNTIME.session(), cupy.cuda.runtime.getDevice()
        stream = cupy.cuda.get_current_stream()
        if stream.ptr == PER_THREAD:
            raise RuntimeError(
                "gputwin cannot cache memory for CuPy's per-thread default stream, whose handle is "
                "the same on every thread: give each thread a cupy.cuda.Stream"
            )
        handle = 0 if stream.ptr == LEGACY else stream.ptr
        _streams.setdefault(handle, stream)
        try:
            owner = Allocation(session.allocator, session.checked(device), size, handle)
        except OutOfMemoryError as error:
            reserved = session.allocator.stats(device)["reserved_bytes"]["all"]["current"]
            raise cupy.cuda.memory.OutOfMemoryError(size, reserved) from error
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(owner.address, size, owner, device), 0
        )

    cupy.cuda.set_allocator(allocate)

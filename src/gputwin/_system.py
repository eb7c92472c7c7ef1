"""What gputwin asks of the operating system. Only Linux is supported."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
from collections.abc import Iterator

_PR_SET_PDEATHSIG = 1


class SetupError(RuntimeError):
    """This machine or process lacks something that gputwin needs. The message says what."""

    __module__ = "gputwin"


def require_linux() -> None:
    system: str = sys.platform
    if system != "linux":
        raise SetupError(f"gputwin needs Linux, and this is {system}: use a container or WSL")


class SparseMemory:
    """Addresses that cost host memory only where they have been touched."""

    def __init__(self, size: int, name: str) -> None:
        descriptor = os.memfd_create(name)
        try:
            os.ftruncate(descriptor, size)
            self._map = mmap.mmap(descriptor, size)
        except OSError as error:
            raise SetupError(
                f"cannot reserve {size} bytes of address space for {name} ({error.strerror}): "
                "lift `ulimit -v` and `ulimit -f`"
            ) from error
        finally:
            os.close(descriptor)
        self._map.madvise(mmap.MADV_DONTDUMP)
        self.address = address_of(self._map)

    def discard(self, address: int, size: int) -> None:
        """Give a range's pages back to the host. It reads as zeros afterwards."""
        self._map.madvise(mmap.MADV_REMOVE, address - self.address, size)


def address_of(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def private_memory(size: int) -> mmap.mmap:
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def mapped_file(path: str, size: int, grow: bool = False) -> mmap.mmap:
    """A new or longer file of zeros. What is stored in the mapping outlives a killed process."""
    descriptor = os.open(path, os.O_RDWR | (0 if grow else os.O_CREAT | os.O_EXCL), 0o600)
    try:
        os.posix_fallocate(descriptor, 0, size)  # A full disk fails here, not with SIGBUS later.
        return mmap.mmap(descriptor, size)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: os.PathLike[str]) -> Iterator[None]:
    """Hold a lock that excludes other processes and ends with this one."""
    import fcntl

    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Replace a file's contents whole or not at all. Pipes and terminals are simply written."""
    if os.path.exists(path) and not os.path.isfile(path):
        with open(path, "wb") as stream:
            stream.write(data)
        return
    target = os.path.realpath(path)
    draft = f"{target}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)


@contextlib.contextmanager
def memory_allowance(size: int) -> Iterator[None]:
    """Turn the use of more than this much further memory into a MemoryError."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as status:
        ceiling = int(status.read().split()[0]) * mmap.PAGESIZE + size
    if limits[0] == resource.RLIM_INFINITY or ceiling < limits[0]:
        resource.setrlimit(resource.RLIMIT_AS, (ceiling, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))

"""Copying a process so that nothing in it can tell, and knowing when that is impossible."""

import contextlib
import ctypes
import fcntl
import os
import posix  # Its `_exit` is not patched to record the end of the program.
import signal
import stat
import sys
import time

from gputwin import _system

_RESTARTED_THREADS = {"jemalloc_bg_thd"}  # PyArrow's allocator, which does without it in a fork.
_TIMERS = signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF
_OMP_PAUSE_SOFT = 1


def open_files() -> set[tuple[int, int, int]]:
    """Each descriptor with its device and inode, but for those such as /dev/null."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself is closed by now.
            if not stat.S_ISCHR((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_dev, status.st_ino))
    return found


def can_fork(inherited: set[tuple[int, int, int]], records: str) -> bool:
    """Whether a fork would have all that this process has, and share none of it.

    What is `inherited` from the launcher, or mapped from the `records`, is seen to elsewhere.
    """
    with open("/proc/self/maps", errors="surrogateescape") as table:
        maps = [line.rstrip("\n").split(None, 5) for line in table]
    paths = {fields[5] for fields in maps if len(fields) > 5}
    shared = {fields[-1] for fields in maps if fields[1][1] == "w" and fields[1][3] == "s"}
    return (
        len(sys._current_frames()) == 1
        and all(path.startswith(records) for path in shared)
        and not any(signal.getitimer(timer)[0] for timer in _TIMERS)
        and not _has_children()
        and _is_alone(paths)
        and all(_is_in(records, descriptor) for descriptor, _, _ in open_files() - inherited)
    )


def is_writing(records: str) -> bool:
    """Whether a file or a pipe is open for writing, besides the standard ones and the `records`."""
    return any(
        fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
        and not stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode)
        and status.st_nlink  # Shared memory has no name.
        and not _is_in(records, descriptor)
        for descriptor, _, _ in open_files()
        if descriptor > 2
    )


def _is_in(folder: str, descriptor: int) -> bool:
    return os.readlink(f"/proc/self/fd/{descriptor}").startswith(folder)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _is_alone(libraries: set[str]) -> bool:
    """OpenMP ends its workers when asked, and OpenBLAS at a fork. Both start them again."""
    if not _other_threads():
        return True
    for path in libraries:
        if os.path.basename(path).startswith("libgomp"):
            with contextlib.suppress(OSError, AttributeError):
                ctypes.CDLL(path).omp_pause_resource_all(_OMP_PAUSE_SOFT)
    if _other_threads():
        if not (child := _fork()):
            posix._exit(0)
        _reap(child)
        time.sleep(0.002)  # A thread that has been joined is listed a moment longer.
    return not _other_threads()


def _other_threads() -> bool:
    names = set()
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.add(name.read().strip())
    return bool(names - _RESTARTED_THREADS)


def fork_for(launcher: int) -> bool:
    """True in the copy, which becomes a child of the launcher while that adopts orphans."""
    if middle := _fork():
        _reap(middle)
        return False
    middle = os.getpid()
    try:
        if not _fork():
            while os.getppid() == middle:
                time.sleep(0.0005)
            _system.die_with_parent()
            if os.getppid() == launcher:
                return True
    except OSError:
        pass  # The launcher learns of it as the socket closes.
    posix._exit(0)


def _fork() -> int:
    """`os.fork` would tell Python's modules, which then reseed or take themselves for workers."""
    pid: int = ctypes.PyDLL(None, use_errno=True).fork()
    if pid == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return pid


def _reap(child: int) -> None:
    with contextlib.suppress(ChildProcessError):  # If the program ignores SIGCHLD.
        os.waitpid(child, 0)

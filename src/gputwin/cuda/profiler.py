"""Starting and stopping a profiler: one that is attached to the driver, and gputwin's own log."""

import contextlib
import os
from collections.abc import Iterable, Iterator

from gputwin._runtime.runtime import RUNTIME

__all__ = ["DEFAULT_FLAGS", "init", "profile", "start", "stop"]

DEFAULT_FLAGS = [
    "gpustarttimestamp",
    "gpuendtimestamp",
    "gridsize3d",
    "threadblocksize",
    "streamid",
    "enableonstart 0",
    "conckerneltrace",
]


def init(
    output_file: str | os.PathLike[str],
    flags: Iterable[str] | None = None,
    output_mode: str = "key_value",
) -> None:
    """Log the work between `start` and `stop` to a file, as "key_value" or "csv"."""
    chosen = DEFAULT_FLAGS if flags is None else flags
    RUNTIME.session().profiler.configure(os.path.abspath(output_file), chosen, output_mode)


def start() -> None:
    session = RUNTIME.session()
    session.profiler.start(session.current_device())


def stop() -> None:
    """This writes all that has been logged since `init`."""
    session = RUNTIME.session()
    session.profiler.stop(session.current_device())


@contextlib.contextmanager
def profile() -> Iterator[None]:
    start()
    try:
        yield
    finally:
        stop()

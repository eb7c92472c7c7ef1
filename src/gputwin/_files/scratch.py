"""The temporary folder of one run. What a killed run left is cleared by the next."""

import contextlib
import fcntl
import glob
import os
import shutil
import tempfile
from collections.abc import Iterator

from gputwin._disk import describe_full_folder
from gputwin._files.changes import is_folder
from gputwin._system import SetupError

PREFIX = "gputwin-run-"
_LOCK = "lock"
_LEAST_FREE = 1 << 20


@contextlib.contextmanager
def scratch_folder(parent: str | None = None) -> Iterator[str]:
    """A new private folder, in `parent` or else the temporary folder."""
    parent = parent or temporary_folder()
    _clear_abandoned(parent)
    with contextlib.ExitStack() as cleanup:
        try:
            if is_full(parent):
                raise SetupError(describe_full_folder(parent))
            folder = os.path.realpath(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
            cleanup.callback(remove_tree, folder)
            # The lock gets its name once it is held, so that no other run finds it free.
            lock = cleanup.enter_context(open(draft := os.path.join(folder, "draft"), "x"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(draft, os.path.join(folder, _LOCK))
        except OSError as error:
            raise SetupError(
                f"cannot write in the temporary folder {parent} ({error.strerror}): "
                "name another in TMPDIR"
            ) from error
        yield folder


@contextlib.contextmanager
def emptied_afterwards(folder: str) -> Iterator[str]:
    """For a scratch folder that serves several runs."""
    try:
        yield folder
    finally:
        for path in (os.path.join(folder, name) for name in os.listdir(folder) if name != _LOCK):
            if is_folder(path):
                remove_tree(path)
            else:
                os.unlink(path)


def temporary_folder() -> str:
    """`tempfile.gettempdir` would pass over a full one, and may end up in the user's own."""
    named = os.environ.get("TMPDIR", "")
    if os.path.isdir(named):
        return named
    return "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()


def is_full(folder: str) -> bool:
    usage = shutil.disk_usage(folder)
    return usage.total > 0 and usage.free < _LEAST_FREE


def _clear_abandoned(parent: str) -> None:
    for path in glob.glob(os.path.join(glob.escape(parent), f"{PREFIX}*", _LOCK)):
        folder = os.path.dirname(path)
        with contextlib.suppress(OSError):  # Its run is alive, or another one was quicker.
            if os.lstat(folder).st_uid == os.geteuid() and not os.path.islink(folder):
                with open(path, "r+") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(folder)


def remove_tree(folder: str) -> None:
    """Programs and overlay mounts leave folders that their owner may not list or change."""
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                with contextlib.suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)

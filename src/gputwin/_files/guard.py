"""A dry run works on a copy-on-write view of all files. This opens and closes it."""

import os

from gputwin._files import carrying, renames, settling
from gputwin._files.caches import Caches, is_bytecode
from gputwin._files.changes import View
from gputwin._files.mounts import is_within, mount_point, read_mounts
from gputwin._files.overlay import Overlay
from gputwin._files.preload import Preload
from gputwin._files.scratch import temporary_folder
from gputwin._files.unfetched import Unfetched
from gputwin._system import SetupError

METHOD_VARIABLE = "GPUTWIN_FILE_GUARD"


def folder_for_copies() -> str:
    """Downloads pass through it, so where /tmp is held in memory it is /var/tmp."""
    folder, mounts = temporary_folder(), read_mounts()
    mount = mounts.get(mount_point(os.path.realpath(folder), list(mounts)))
    in_memory = mount is not None and mount.type == "tmpfs"
    if in_memory and "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK):
        return "/var/tmp"
    return folder


class Guard:
    def __init__(
        self,
        scratch: str,
        records: str,
        writable: list[str],
        words: list[str],
        stubs: dict[str, bytes],
        user_namespace: str | None = None,
    ) -> None:
        """`records`, in `scratch`, is written directly. `words` are the program's command.

        `stubs` are those of the weights that earlier runs left out. This run's are added. The
        program is already in `user_namespace`, if there is one.
        """
        self._cwd, self._records = os.getcwd(), records
        self._writable = [os.path.realpath(os.path.expanduser(path)) for path in writable]
        method = os.environ.get(METHOD_VARIABLE, "")
        if method not in ("", "overlay", "preload"):
            raise SetupError(f"{METHOD_VARIABLE} must be overlay or preload, not {method!r}")
        self.view: View
        try:
            if method == "preload":
                raise OSError(f"{METHOD_VARIABLE} says so")
            os.mkdir(layers := os.path.join(scratch, "overlay"))
            places = self._likely_places(words)
            self.view = Overlay(layers, records, places, not writable, user_namespace)
        except OSError as error:
            reason = error.strerror or str(error)
            if method == "overlay":
                raise SetupError(f"overlay mounts cannot be used here: {reason}") from error
            self.view = Preload(scratch, reason, self._writable)
        self._unfetched = Unfetched(records, stubs)
        self.environment = self.view.environment | self._unfetched.environment
        self._rename_log = os.path.join(records, "renames")
        self.environment[renames.LOG_VARIABLE] = self._rename_log if writable else ""

    def _likely_places(self, words: list[str]) -> list[str]:
        named = [word.rpartition("=")[2] for word in words if "/" in word or os.path.isdir(word)]
        places = []
        for path in self._cwd, os.path.expanduser("~"), "/var/tmp", *self._writable, *named:
            path = os.path.realpath(path)
            while not os.path.isdir(path):
                path = os.path.dirname(path)
            places.append(path)
        return [*places, os.path.realpath(temporary_folder())]

    def changes_to_carry(self) -> list[str] | None:
        """The files changed so far, for a forked run to recreate. None if that is not enough."""
        if self._unfetched.has_notes():  # Without them, its stubs would pass for downloads.
            return None
        is_gputwins = Caches(self._cwd, self._records, None).is_gputwins
        lost = []
        for change in self.view.changes():
            if is_bytecode(change.path) or is_gputwins(change.path):
                continue
            if not is_within(change.path, *self._writable):
                lost.append(change)
            elif not os.path.isfile(change.copy):  # It clears a folder that this run will fill.
                return None
        return carrying.paths_of(lost)

    def settle(self, real_until: int | None, keep_results: bool) -> settling.Settlement:
        """Close the view, and change the real files as far as that is allowed."""
        caches, changes = Caches(self._cwd, self._records, real_until), self.view.changes()
        self.view.close()
        withheld, caveats = self._unfetched.settle(changes, self._writable)
        outcome = settling.settle(
            changes,
            writable=self._writable,
            caches=caches,
            withheld=withheld,
            results_under=self._cwd if keep_results else None,
            rename_log=self._rename_log,
        )
        return outcome._replace(caveats=caveats + self.view.caveats + outcome.caveats)

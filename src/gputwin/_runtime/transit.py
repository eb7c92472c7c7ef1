"""Asynchronous copies of pinned memory that the host has not yet synchronized with."""

import contextlib
import ctypes
import dataclasses
import threading
import zlib
from collections.abc import Callable, Iterator

from gputwin._checks.history import Access
from gputwin._checks.regions import Region
from gputwin._runtime.reporter import Reporter

_MOST_COPIES = 256
_SAMPLES, _SAMPLE = 64, 1024


@dataclasses.dataclass
class _Copy:
    access: Access
    digest: int | None  # Of an upload. NumPy can refill its memory without any operator.
    exposed: int = 0  # The site that last took a view or a list of it.


def _digest(region: Region) -> int:
    step, total = max(region.run // _SAMPLES, _SAMPLE), 0
    for start in range(0, region.run, step):
        sample = ctypes.string_at(region.address + start, min(_SAMPLE, region.run - start))
        total = zlib.crc32(sample, total)
    return total


class Transit:
    def __init__(
        self,
        reporter: Reporter,
        here: Callable[[], int],
        publish: Callable[[list[tuple[int, int]]], None],
    ) -> None:
        self.copies: list[_Copy] = []
        self._reporter = reporter
        self._here = here
        self._publish = publish
        self._viewing: set[int] = set()  # Threads.

    def begin(self, new: Access, may_digest: bool) -> None:
        kept = []
        for copy in self.copies[-_MOST_COPIES:]:
            old = copy.access
            if new.write and new.region.overlaps(old.region):
                copy.digest = None  # The change is a stream's.
            if (old.stream, old.write) == (new.stream, new.write) and new.region.equals(old.region):
                self._verify(copy)
            else:
                kept.append(copy)
        digest = _digest(new.region) if may_digest and not new.write else None
        self._keep([*kept, _Copy(new, digest)])

    def end(self, has_ended: Callable[[Access], bool]) -> None:
        ended = [copy for copy in self.copies if has_ended(copy.access)]
        if ended:
            self._keep([copy for copy in self.copies if not has_ended(copy.access)])
            for copy in ended:
                self._verify(copy)

    def touch(self, region: Region, write: bool) -> None:
        """The host reads or writes. It may read what an upload reads."""
        if threading.get_ident() in self._viewing:
            return
        site = self._here()
        for copy in self.copies:
            if not region.overlaps(copy.access.region):
                continue
            if write or copy.access.write:
                copy.digest, verb = None, "write" if write else "read"
                place = self._reporter.place(site, f"{verb} on the host")
                self._reporter.unsynced(copy.access, f"{verb}s", place)
            else:
                copy.exposed = site

    @contextlib.contextmanager
    def taking_a_view(self) -> Iterator[None]:
        """Inside, this thread's operators are no accesses."""
        thread = threading.get_ident()
        self._viewing.add(thread)
        try:
            yield
        finally:
            self._viewing.discard(thread)

    def expose(self, region: Region) -> Callable[[], None] | None:
        """The host takes a view. If that shows a download, the function returned reports a read."""
        site = self._here()
        shown = [copy for copy in self.copies if region.overlaps(copy.access.region)]
        for copy in shown:
            copy.exposed = site
        downloads = [copy for copy in shown if copy.access.write]

        def report() -> None:
            for copy in downloads:
                if copy in self.copies:
                    place = self._reporter.place(site, "read through NumPy")
                    self._reporter.unsynced(copy.access, "reads", place)

        return report if downloads else None

    def _verify(self, copy: _Copy) -> None:
        if copy.digest is not None and copy.digest != _digest(copy.access.region):
            role = "viewed on the host" if copy.exposed else "found changed"
            place = self._reporter.place(copy.exposed or self._here(), role)
            self._reporter.unsynced(copy.access, "changed", place)

    def _keep(self, copies: list[_Copy]) -> None:
        self.copies = copies
        self._publish([(copy.access.region.address, copy.access.region.end) for copy in copies])

"""How kernels that are launched from C++ reach the checks."""

from typing import Protocol

from gputwin._checks.regions import Repeats

RegionFields = tuple[int, int, int, Repeats]
# The fields of a `Work`, from `kind` to `end`. A free has the kind "free", and writes its block.
WorkFields = tuple[str, str, int, list[RegionFields], list[RegionFields], int, int, int, int]


class Probe(Protocol):
    """The PyTorch bridge is one: see `native/runtime/submit.h`. Streams are named by their keys."""

    def take(self) -> list[WorkFields]:
        """The work and the frees since the last call, in order."""

    def advance(self, launches: int, /) -> int:
        """Count further launches, and return the latest one's number."""

    def set_batched_stream(self, stream: int, /) -> None:
        """Only this stream's work may wait to be taken. With -1, none may."""

    def set_shared(self, base: int, shared: bool, /) -> None:
        """Work on an allocation that other processes have never waits to be taken."""

    def set_capturing(self, streams: list[int], /) -> None: ...

    def note_several_streams(self) -> None:
        """From now on, frees need their sites, and more of a kernel's indices are followed."""

    def watch_host(self, ranges: list[tuple[int, int]], /) -> None:
        """Report the CPU's operators on these addresses."""

    def start_schedule(self, entries: int, /) -> None:
        """From now on, log each launch. The schedule has had so many entries already."""

    def log_entry(self, kind: int, stream: int, value: int, site: int, /) -> object:
        """Put one of the schedule's entries in its place among the launches."""

    def take_entries(self) -> list[int]: ...


class NoProbe:
    """Without the bridge, all launches come through Python, and only need counting."""

    def __init__(self) -> None:
        self._serial = 0
        self._entries: list[int] = []

    def take(self) -> list[WorkFields]:
        return []

    def advance(self, launches: int) -> int:
        self._serial += launches
        return self._serial

    def log_entry(self, *entry: int) -> None:
        self._entries += entry

    def take_entries(self) -> list[int]:
        taken, self._entries = self._entries, []
        return taken

    def _ignore(self, *arguments: object) -> None:
        pass

    set_batched_stream = set_shared = set_capturing = _ignore
    note_several_streams = watch_host = _ignore
    start_schedule = _ignore

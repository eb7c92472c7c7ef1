"""How kernels that are launched from C++ reach the checks."""

from typing import Any, Protocol

FREE = 2  # As a use. A read is 0, and a write is 1.
Row = tuple[int, int, int, int, tuple[Any, ...]]  # Serial, stream, site, use, and a Region's parts.


class Probe(Protocol):
    """The PyTorch bridge is one: see `native/access_log.h`. Streams are named by their keys."""

    def take(self) -> list[Row]:
        """The accesses and frees since the last call, in order."""

    def advance(self, launches: int, /) -> int:
        """Count further launches, and return the latest one's number."""

    def set_quiet(self, stream: int, /) -> None:
        """Only this stream's accesses may wait to be taken."""

    def set_capturing(self, streams: list[int], /) -> None: ...

    def set_tracing(self, on: bool, /) -> None: ...

    def watch_frees(self) -> None:
        """From now on, frees need their sites."""

    def watch_host(self, ranges: list[tuple[int, int]], /) -> None:
        """Report the CPU's operators on these addresses."""


class NoProbe:
    """Without the bridge, all launches come through Python, and only need counting."""

    _serial = 0

    def take(self) -> list[Row]:
        return []

    def advance(self, launches: int) -> int:
        self._serial += launches
        return self._serial

    def _ignore(self, *arguments: object) -> None:
        pass

    set_quiet = set_capturing = set_tracing = watch_frees = watch_host = _ignore

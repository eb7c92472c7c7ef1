"""What the checks must hear from the allocators. These calls come with the gate held."""

from typing import Protocol


class Observer(Protocol):
    def fenced(self, address: int, size: int, device: int, stream: int) -> None:
        """A freed block will not be reused before a stream has done what it has now."""

    def released(self, address: int, size: int, device: int, stream: int | None) -> None:
        """Memory has gone back to the driver, after a wait for one stream or for all."""

    def unpinned(self, address: int, size: int) -> None:
        """A pinned block was freed. It is not reused before its copies have ended."""

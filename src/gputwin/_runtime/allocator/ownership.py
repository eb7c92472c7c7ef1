"""Memory that is freed when the last reference to it goes."""

from gputwin._runtime.allocator.caching import CachingAllocator


class Allocation:
    """This is compiled with the allocator, so no signal can come between allocating and owning."""

    def __init__(
        self, allocator: CachingAllocator, device: int, size: int, stream: int | None
    ) -> None:
        """With no stream, the memory is the host's, and pinned."""
        self._allocator = allocator
        self.address = 0
        if stream is None:
            self.address = allocator.allocate_pinned(device, size)
        else:
            self.address = allocator.allocate(device, size, stream)

    def __del__(self) -> None:
        try:
            if self.address:
                on_free = self._allocator.on_free
                try:
                    if on_free is not None:
                        on_free(self.address)
                finally:
                    self._allocator.freed.append(self.address)
        except AttributeError:  # An interrupt stopped the constructor before it began.
            pass

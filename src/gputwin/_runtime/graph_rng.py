"""The memory in which a CUDA graph keeps the seed and the offset of its random numbers.

Nothing reads it here. It is allocated because it shows in the statistics, and may take a segment.
"""

import weakref

from gputwin._runtime.allocator.behaviour import GraphRngState
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.allocator.ownership import Allocation

_INT64 = 8


class _SharedPair:
    def __init__(self, allocations: list[Allocation]) -> None:
        self.allocations = allocations[::-1]  # A list frees its last item first.


SharedPairs = weakref.WeakValueDictionary[int, _SharedPair]  # By device.


class RngTensors:
    """One graph's. Only the device's default generator is accounted for."""

    def __init__(self, allocator: CachingAllocator, device: int) -> None:
        self._allocator, self._device = allocator, device
        self._when = allocator.settings.behaviour.graph_rng_state
        self._own: list[Allocation] = []
        self._shared: _SharedPair | None = None
        self._drawn = False

    def before_begin(self, stream: int, shared: SharedPairs, reserved_pairs: int) -> None:
        if self._when is GraphRngState.SHARED:
            self._shared = shared.get(self._device) or _SharedPair(self._allocate(1, stream))
            shared[self._device] = self._shared
        elif self._when is GraphRngState.BEFORE_BEGIN:
            self._own = self._allocate(1, 0)
        elif self._when is GraphRngState.RESERVED:
            self._own = self._allocate(reserved_pairs, stream)

    def after_begin(self) -> None:
        if self._when is GraphRngState.AFTER_BEGIN:
            self._own = self._allocate(1, 0)

    def note_draw(self) -> None:
        if self._when is GraphRngState.AT_FIRST_USE and not self._drawn:
            self._own = self._allocate(1, 0)
        self._drawn = True

    def end_capture(self) -> None:
        if self._when is GraphRngState.RESERVED:
            self._keep(2 if self._drawn else 0)

    def reset(self) -> None:
        """A shared pair is held until the graph is destroyed."""
        self._keep(0)

    def _allocate(self, pairs: int, stream: int) -> list[Allocation]:
        return [Allocation(self._allocator, self._device, _INT64, stream) for _ in range(2 * pairs)]

    def _keep(self, count: int) -> None:
        while len(self._own) > count:
            self._own.pop()

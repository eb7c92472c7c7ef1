"""The accesses that a later one could still race with, by address.

Two accesses race if they share a byte, one of them writes, and neither comes before the other.
History outlives a free, which is what finds a missing `record_stream`.
"""

import bisect
from typing import Final

from gputwin._checks.order import Clock, Order
from gputwin._checks.regions import Region

_MOST_PER_CELL: Final = 256
_MOST_CELLS: Final = 20_000


class Life:
    """One allocation of a block."""

    def __init__(self) -> None:
        self.freed = False
        self.site = 0  # Where it was freed.


class Access:
    def __init__(
        self, stream: int, serial: int, site: int, write: bool, region: Region, life: Life | None
    ) -> None:
        self.stream = stream
        self.serial = serial
        self.site = site
        self.write = write
        self.region = region
        self.life = life


class History:
    """Addresses are cut into cells. Cell i runs from `_starts[i]` to the next start."""

    def __init__(self) -> None:
        self.order = Order()
        self._starts: list[int] = [0]
        self._cells: list[list[Access]] = [[]]  # Cells may share a list, so none is changed.

    def __len__(self) -> int:
        return len(self._cells)

    def add(self, new: Access) -> Access | None:
        """The latest earlier access that this one races with."""
        order, region = self.order, new.region
        rival: Access | None = None
        first, last = self._cut(region.address), self._cut(region.end)
        for index in range(first, last):
            kept: list[Access] = []
            for old in self._cells[index]:
                if order.has_ended(old.stream, old.serial):
                    continue
                if order.precedes(old.stream, old.serial, new.stream):
                    # Whatever would race with the old one would then race with the new.
                    covered = not region.repeats or region.equals(old.region)
                    if covered and (new.write or not old.write):
                        continue
                elif (new.write or old.write) and (rival is None or old.serial > rival.serial):
                    rival = old if region.overlaps(old.region) else rival
                kept.append(old)
            kept.append(new)
            self._cells[index] = kept[-_MOST_PER_CELL:] if len(kept) > _MOST_PER_CELL else kept
        order.latest[new.stream] = max(order.latest.get(new.stream, 0), new.serial)
        self._merge(first, last)
        if len(self._cells) > _MOST_CELLS:
            self._forget_older_half()
        return rival

    def forget(self, address: int, size: int, covered: Clock | None = None) -> None:
        """Drop a range's accesses: all, or those that a clock covers."""
        first, last = self._cut(address), self._cut(address + size)
        for index in range(first, last):
            self._cells[index] = [
                old
                for old in self._cells[index]
                if covered is not None and old.serial > covered.get(old.stream, 0)
            ]
        self._merge(first, last)

    def _cut(self, address: int) -> int:
        index = bisect.bisect_left(self._starts, address)
        if index == len(self._starts) or self._starts[index] != address:
            self._starts.insert(index, address)
            self._cells.insert(index, self._cells[index - 1])
        return index

    def _merge(self, first: int, last: int) -> None:
        """Join equal cells from the one before `first` to `last`."""
        starts, cells = self._starts, self._cells
        end = max(first, 1)
        for index in range(end, last + 1):
            if cells[index] != cells[end - 1]:
                starts[end], cells[end] = starts[index], cells[index]
                end += 1
        if end <= last:
            del starts[end : last + 1], cells[end : last + 1]

    def _forget_older_half(self) -> None:
        """A GPU's queue holds about a thousand launches, so work this old has ended there too."""
        serials = sorted([old.serial for cell in self._cells for old in cell])
        limit = serials[len(serials) // 2]
        self._cells = [[old for old in cell if old.serial > limit] for cell in self._cells]
        self._merge(0, len(self._cells) - 1)

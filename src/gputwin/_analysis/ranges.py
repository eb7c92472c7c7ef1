"""Reserved memory, as ranges of addresses that come and go."""

import bisect
import dataclasses
import sys
from collections.abc import Iterable, Iterator


@dataclasses.dataclass(slots=True)
class Extent:
    """A segment, or some mapped pages of an expandable one, over the rows in which it existed."""

    address: int
    size: int
    stream: int
    pool: int
    expandable: bool
    born: int = 0
    died: int = sys.maxsize

    @property
    def end(self) -> int:
        return self.address + self.size


class Extents:
    def __init__(self) -> None:
        self.total = 0
        self.ever: list[Extent] = []
        self._starts: list[int] = []
        self._live: dict[int, Extent] = {}

    def __iter__(self) -> Iterator[Extent]:
        return (self._live[start] for start in self._starts)

    def at(self, address: int) -> Extent | None:
        index = bisect.bisect_right(self._starts, address)
        extent = self._live[self._starts[index - 1]] if index else None
        return extent if extent and address < extent.end else None

    def add(self, extent: Extent) -> None:
        if extent.size:
            self.remove(extent.address, extent.size, extent.born)
            bisect.insort(self._starts, extent.address)
            self._live[extent.address] = extent
            self.ever.append(extent)
            self.total += extent.size

    def remove(self, address: int, size: int, moment: int = 0) -> None:
        """What sticks out of the range on either side lives on as a new extent."""
        end, leftovers = address + size, []
        index = bisect.bisect_left(self._starts, end)
        while index and (old := self._live[self._starts[index - 1]]).end > address:
            index -= 1
            del self._live[self._starts.pop(index)]
            self.total -= old.size
            for start, stop in (old.address, address), (end, old.end):
                if start < stop:
                    leftovers.append(
                        dataclasses.replace(old, address=start, size=stop - start, born=moment)
                    )
            old.died = moment
        for leftover in leftovers:
            self.add(leftover)


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """In order, with neighbouring pages of an expandable segment as one."""
    result: list[Extent] = []
    for extent in sorted(extents, key=lambda extent: extent.address):
        last = result[-1] if result else None
        if (
            last
            and last.expandable
            and (extent.address, extent.stream, extent.expandable) == (last.end, last.stream, True)
        ):
            last.size += extent.size
        else:
            result.append(dataclasses.replace(extent))
    return result

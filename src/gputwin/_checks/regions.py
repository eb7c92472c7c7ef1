"""The bytes of a strided view, and whether two views share any."""

import operator
from collections.abc import Callable
from typing import Final

Repeats = list[tuple[int, int]]  # A stride in bytes and a count, the outermost last.

_MOST_STEPS: Final = 100_000  # Past this, two views are taken to be apart.
# mypyc's own product of large numbers aborts the process if a signal's handler raises in it.
_times: Final[Callable[[int, int], int]] = operator.mul


class Region:
    """A run of bytes, repeated. `base` is the address of its allocation, or 0."""

    def __init__(self, base: int, address: int, run: int, repeats: Repeats | None = None) -> None:
        self.base = base
        self.address = address
        self.run = run
        self.repeats: Repeats = repeats or []
        self.spans = [run]  # From the first byte to the last, with so many of the repeats.
        for stride, count in self.repeats:
            self.spans.append(self.spans[-1] + _times(stride, count - 1))
        self.end = address + self.spans[-1]

    def size(self) -> int:
        size = self.run
        for _, count in self.repeats:
            size = _times(size, count)
        return size

    def equals(self, other: "Region") -> bool:
        same_run = self.address == other.address and self.run == other.run
        return same_run and self.repeats == other.repeats

    def overlaps(self, other: "Region") -> bool:
        return _Search(self, other).meets(
            other.address - self.address, len(self.repeats), len(other.repeats)
        )


class _Search:
    def __init__(self, first: Region, second: Region) -> None:
        self._first = first
        self._second = second
        self._steps = 0

    def meets(self, offset: int, i: int, j: int) -> bool:
        """Do the first's inner `i` repeats meet the second's inner `j`, which begin `offset` on?"""
        first, second = self._first, self._second
        self._steps += 1
        if offset >= first.spans[i] or -offset >= second.spans[j]:
            return False
        if not i and not j:
            return True
        mine, my_count = first.repeats[i - 1] if i else (0, 1)
        theirs, their_count = second.repeats[j - 1] if j else (0, 1)
        # With equal strides, only the difference of the two indices matters.
        stride, least, most = max(mine, theirs), 0, 0
        if mine == stride:
            i, least = i - 1, 1 - my_count
        if theirs == stride:
            j, most = j - 1, their_count - 1
        least = max(least, (-second.spans[j] - offset) // stride + 1)
        most = min(most, (first.spans[i] - offset - 1) // stride)
        for shift in range(least, most + 1):
            if self._steps > _MOST_STEPS:
                break
            if self.meets(offset + _times(shift, stride), i, j):
                return True
        return False

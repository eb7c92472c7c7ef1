"""The cards on offer and their facts, read from `cards.tsv`."""

import functools
import os
from typing import NamedTuple

from gputwin import _disk
from gputwin._units import MIB


class Limits(NamedTuple):
    """Of one multiprocessor."""

    threads: int
    shared_kib: int
    block_shared_kib: int  # The most that one block can opt in to.


_LIMITS = {
    (6, 0): Limits(2048, 64, 48),
    (6, 1): Limits(2048, 96, 48),
    (7, 0): Limits(2048, 96, 96),
    (7, 5): Limits(1024, 64, 64),
    (8, 0): Limits(2048, 164, 163),
    (8, 6): Limits(1536, 100, 99),
    (8, 9): Limits(1536, 100, 99),
    (9, 0): Limits(2048, 228, 227),
    (10, 0): Limits(2048, 228, 227),
    (12, 0): Limits(1536, 100, 99),
}
CAPABILITIES = tuple(_LIMITS)


class Card(NamedTuple):
    id: str
    name: str
    memory: int
    capability: tuple[int, int]
    multiprocessors: int
    l2_cache: int
    overhead: int
    clock_mhz: int
    memory_clock_mhz: int
    bus_bits: int
    peer_access: bool
    nvlinks: int
    watts: int
    # These come only from a card file.
    path: str = ""
    base: str = ""  # The id of the listed card that it is like.
    speeds: tuple[tuple[str, float], ...] = ()  # Peak rates and fitted numbers, by their keys.
    is_measured: bool = False

    @property
    def limits(self) -> Limits:
        return _LIMITS[self.capability]

    @property
    def resident_threads(self) -> int:
        return self.limits.threads


@functools.cache
def rows() -> list[dict[str, str]]:
    return _disk.read_tsv(os.path.join(os.path.dirname(__file__), "cards.tsv"))


@functools.cache
def cards() -> dict[str, Card]:
    return {row["id"]: _card(row) for row in rows()}


def _card(row: dict[str, str]) -> Card:
    major, minor = map(int, row["capability"].split("."))
    return Card(
        id=row["id"],
        name=row["name"],
        memory=int(row["total_bytes"]),
        capability=(major, minor),
        multiprocessors=int(row["multiprocessors"]),
        l2_cache=int(float(row["l2_mib"]) * MIB),
        overhead=int(row["overhead_mib"]) * MIB,
        clock_mhz=int(row["clock_mhz"]),
        memory_clock_mhz=int(row["memory_clock_mhz"]),
        bus_bits=int(row["bus_bits"]),
        peer_access=row["peer_access"] == "1",
        nvlinks=int(row["nvlinks"]),
        watts=int(row["watts"]),
    )

"""The cards on offer, and the machine that a user builds from them."""

import functools
import os
from itertools import zip_longest
from typing import Any, NamedTuple

from gputwin._drivers import visibility
from gputwin._drivers.protocol import DeviceProperties
from gputwin._units import GIB, KIB, MIB, format_size, parse_size

DEFAULT_CARD = "a100-80gb"
MAX_GPUS = 64  # PyTorch's own limit.
MAX_MEMORY = 1024 * GIB

# Resident threads and KiB of shared memory per multiprocessor, by compute capability.
_MULTIPROCESSORS = {
    (7, 0): (2048, 96),
    (7, 5): (1024, 64),
    (8, 0): (2048, 164),
    (8, 6): (1536, 100),
    (8, 9): (1536, 100),
    (9, 0): (2048, 228),
    (10, 0): (2048, 228),
    (12, 0): (1536, 100),
}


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

    @property
    def resident_threads(self) -> int:
        return _MULTIPROCESSORS[self.capability][0]


@functools.cache
def cards() -> dict[str, Card]:
    with open(os.path.join(os.path.dirname(__file__), "cards.tsv")) as table:
        rows = [line.rstrip("\n").split("\t") for line in table][1:]
    return {row[0]: _card(*row) for row in rows}


def _card(id: str, name: str, memory: str, capability: str, *numbers: str) -> Card:
    major, minor = map(int, capability.split("."))
    count, l2, overhead, clock, memory_clock, bus, peers = map(int, numbers)
    sizes = l2 * MIB, overhead * MIB
    return Card(
        id, name, int(memory), (major, minor), count, *sizes, clock, memory_clock, bus, bool(peers)
    )


class Machine(NamedTuple):
    """Some identical cards."""

    card: Card
    gpus: int

    @classmethod
    def build(
        cls,
        gpu: str | None = None,
        gpus: int | str | None = None,
        memory: int | str | None = None,
        overhead: int | str | None = None,
    ) -> "Machine":
        """A machine from a user's words. Raises ValueError, naming the one that is wrong."""
        card = cards().get(DEFAULT_CARD if gpu is None else str(gpu).strip().lower())
        if card is None:
            raise ValueError(f"unknown GPU {gpu!r}: choose one of {', '.join(cards())}")
        count = "1" if gpus is None else str(gpus).strip()
        if not count.isdecimal() or not 1 <= int(count) <= MAX_GPUS:
            raise ValueError(f"the number of GPUs must be from 1 to {MAX_GPUS}, not {gpus!r}")
        if memory is not None:
            card = card._replace(memory=parse_size(memory))
        if overhead is not None:
            card = card._replace(overhead=parse_size(overhead))
        if card.memory > MAX_MEMORY:
            raise ValueError(f"a GPU's memory can be at most 1 TiB, not {format_size(card.memory)}")
        if card.overhead >= card.memory:
            raise ValueError(
                f"the context's overhead of {format_size(card.overhead)} leaves nothing of "
                f"{format_size(card.memory)}: give more memory or less overhead"
            )
        return cls(card, int(count))

    @classmethod
    def from_environment(cls, *overrides: Any) -> "Machine":
        """The machine that the variables describe, with `build`'s arguments laid over it."""
        words = [os.environ.get(name) or None for name in _VARIABLES]
        if overrides and overrides[0] is not None and str(overrides[0]).strip().lower() != words[0]:
            words[2:] = None, None  # They are another card's.
        given = zip_longest(overrides, words)
        return cls.build(*(word if override is None else override for override, word in given))

    def environment(self) -> dict[str, str]:
        """The variables that give another process this machine."""
        values = self.card.id, self.gpus, self.card.memory, self.card.overhead
        return {"GPUTWIN_DRIVER": "virtual"} | dict(zip(_VARIABLES, map(str, values), strict=True))

    def __str__(self) -> str:
        return f"{self.gpus} x {self.card.id} with {format_size(self.card.memory)}"

    def uuid(self, slot: int) -> str:
        return f"{0x67707500 + slot:08x}-7477-696e-0000-{slot:012x}"

    def visible(self, setting: str | None) -> list[int]:
        return visibility.visible(setting, [self.uuid(slot) for slot in range(self.gpus)])

    def properties(self, slot: int) -> DeviceProperties:
        card = self.card
        threads, shared_kib = _MULTIPROCESSORS[card.capability]
        reserved_kib = 1 if card.capability >= (8, 0) else 0
        return DeviceProperties(
            name=card.name,
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=card.memory,
            multi_processor_count=card.multiprocessors,
            uuid=self.uuid(slot),
            pci_bus_id=slot + 1,
            pci_device_id=0,
            pci_domain_id=0,
            L2_cache_size=card.l2_cache,
            clock_rate=card.clock_mhz * 1000,
            memory_clock_rate=card.memory_clock_mhz * 1000,
            memory_bus_width=card.bus_bits,
            max_threads_per_block=1024,
            max_threads_per_multi_processor=threads,
            regs_per_multiprocessor=65536,
            shared_memory_per_block=48 * KIB,
            shared_memory_per_block_optin=(shared_kib - reserved_kib) * KIB,
            shared_memory_per_multiprocessor=shared_kib * KIB,
            warp_size=32,
            is_integrated=0,
            is_multi_gpu_board=0,
        )


_VARIABLES = "GPUTWIN_GPU", "GPUTWIN_GPUS", "GPUTWIN_MEMORY", "GPUTWIN_OVERHEAD"

"""Which cards a program fits, from as few runs of it as will tell."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gputwin._drivers.virtual.machine import MAX_MEMORY, Card

_CLOSE = 0.03  # Of a card's memory. A closer call than this gets a run of its own.


class Outcome(NamedTuple):
    """Of one dry run."""

    peak_allocated: int
    peak_reserved: int
    out_of_memory: bool
    failure: str  # Why it failed, if not for memory.


@dataclasses.dataclass
class Verdict:
    id: str
    name: str
    capacity: int
    overhead: int
    fits: bool
    peak_reserved: int | None  # Where it does not fit, what it reserves when it has the room.
    headroom: int | None
    estimated: bool  # The figure is from a run on a card of the same family.
    failure: str = ""


@dataclasses.dataclass
class Search:
    name: str
    low: int
    high: int
    largest: int | None


@dataclasses.dataclass
class Fit:
    chosen: str
    fits: bool
    cards: list[Verdict]
    search: Search | None = None


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int | None:
    """By bisection, so a larger value is taken never to need less memory."""
    good, bad = low - 1, high + 1
    while bad - good > 1:
        middle = (good + bad + 1) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good if good >= low else None


def _family(card: Card) -> int:
    """The cards of a family get the same attention kernels and cuBLAS workspaces."""
    return {10: 9}.get(card.capability[0], card.capability[0])


def judge(cards: Iterable[Card], chosen: Card, run: Callable[[Card], Outcome]) -> Fit:
    """`run` must remember its answers. The chosen card's verdict is always a run's own."""
    by_id = {card.id: card for card in (*cards, chosen)}
    cards = sorted(by_id.values(), key=lambda card: card.memory)
    whole: dict[int, Outcome] = {}  # For each family, a run that had all the memory it wanted.
    verdicts = {}
    for card in chosen, *(card for card in reversed(cards) if card is not chosen):
        family, verdict = _family(card), None
        if family in whole and not whole[family].failure:
            verdict = _by_kin(card, whole[family])
        if verdict is None:
            own = run(card)
            if family not in whole or whole[family].failure:
                whole[family] = run(card._replace(memory=MAX_MEMORY)) if own.out_of_memory else own
            verdict = _by_run(card, own, whole[family])
        verdicts[card.id] = verdict
    return Fit(chosen.id, verdicts[chosen.id].fits, [verdicts[card.id] for card in cards])


def _verdict(
    card: Card, fits: bool, peak: int | None, estimated: bool, failure: str = ""
) -> Verdict:
    headroom = None if peak is None else card.memory - card.overhead - peak
    return Verdict(
        card.id, card.name, card.memory, card.overhead, fits, peak, headroom, estimated, failure
    )


def _by_run(card: Card, own: Outcome, whole: Outcome) -> Verdict:
    if own.out_of_memory:
        known = not (whole.out_of_memory or whole.failure)
        return _verdict(card, False, whole.peak_reserved if known else None, False)
    return _verdict(
        card, not own.failure, None if own.failure else own.peak_reserved, False, own.failure
    )


def _by_kin(card: Card, whole: Outcome) -> Verdict | None:
    room, margin = card.memory - card.overhead, _CLOSE * card.memory
    if whole.out_of_memory:
        return _verdict(card, False, None, True)
    if whole.peak_reserved < room - margin:
        return _verdict(card, True, whole.peak_reserved, True)
    if whole.peak_allocated > room + margin:
        return _verdict(card, False, whole.peak_reserved, True)
    return None  # Whether the allocator's retries save it, only its own run can tell.

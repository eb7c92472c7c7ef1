"""Which cards a program fits, from as few runs of it as will tell."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gputwin._drivers.virtual.machine import Card
from gputwin._timing.speeds import speeds_of
from gputwin._units import format_size

if TYPE_CHECKING:  # Every command imports this module as it starts.
    from gputwin._analysis.capacity import Replayed

_CLOSE = 0.03  # Of a card's memory. A closer call than this is replayed, or gets its own run.
_SAME = 0.01  # Two runs' peaks may differ by this much, as their batches may.
_NOTABLE = 0.01  # Of the peak, for a workspace.


class CardUse(NamedTuple):
    """The first places, as `train.py:12`, that do more with a fact of the card than print it."""

    uses_memory: str = ""
    uses_capability: str = ""
    uses_name: str = ""
    tests_name: str = ""  # As in `"A100" in name`.


class Outcome(NamedTuple):
    """Of one dry run."""

    peak_allocated: int
    peak_reserved: int
    out_of_memory: bool
    failure: str  # Why it failed, if not for memory.
    recovered: bool = False  # It caught an out-of-memory error, and went on to train.
    use: CardUse = CardUse()
    has_collectives: bool = False
    beside: int = 0  # At the peak: other processes and their contexts, and NCCL's buffers.
    workspace: int = 0  # The largest that cuDNN gave a convolution. With none, it was not asked.
    step_seconds: Callable[[Card], float] | None = None  # Its work's time on any card.
    replay: Callable[[int], "Replayed | None"] | None = None  # With so much room to allocate in.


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
    step_seconds: float | None = None  # Only where it fits.
    basis: str = ""  # Of that time: "measured" or "datasheet".
    error: float | None = None  # The mean error that was measured for that basis.
    cost_per_1000_steps: float | None = None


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
    cheapest: str | None = None  # Of the cards that fit and have a price.

    def add_costs(self, prices: Mapping[str, float], gpus: int) -> None:
        """A price is that of one GPU for an hour."""
        costs = {}
        for card in self.cards:
            if card.id in prices and card.step_seconds is not None:
                hours = 1000 * card.step_seconds / 3600
                costs[card.id] = card.cost_per_1000_steps = hours * gpus * prices[card.id]
        self.cheapest = min(costs, key=costs.__getitem__, default=None)


def largest(low: int, high: int, fits: Callable[[int], bool]) -> int | None:
    """By bisection, so a larger value is taken never to need less memory."""
    good, bad = low - 1, high + 1
    while bad - good > 1:
        middle = (good + bad + 1) // 2
        good, bad = (middle, bad) if fits(middle) else (good, middle)
    return good if good >= low else None


class Runner(Protocol):
    def __call__(self, card: Card, unlimited: bool = False) -> Outcome:
        """It must remember its answers. If `unlimited`, the card gives more than it says it has."""


def judge(cards: Iterable[Card], chosen: Card, run: Runner) -> tuple[Fit, list[str]]:
    """The table, and caveats on it. The chosen card's verdict is always a run's own."""
    by_id = {card.id: card for card in (*cards, chosen)}
    cards = sorted(by_id.values(), key=lambda card: card.memory)
    verdicts, caveats = {}, []
    try:
        families = _Families(cards, chosen, run)
        verdicts = families.judge()
        shared = any(verdict.estimated for verdict in verdicts.values())
        if shared and (workspace := families.largest_workspace()):
            caveats.append(
                "cuDNN picks its workspaces by the card, and figures marked ~ have those of a "
                f"similar one, so they may be higher or lower. The largest in any run was "
                f"{format_size(workspace)}; --gpu gives a card a run of its own"
            )
        if shared and (place := run(chosen).use.uses_name):
            caveats.append(
                f"At {place}, the program reads the card's name. Figures marked ~ assume that the "
                "name makes no difference; --gpu gives a card a run of its own"
            )
    except _SizesItself as reason:
        caveats.append(f"{reason}, so each card got a run of its own")
        verdicts = {card.id: _alone(card, run) for card in cards}
    table = [verdicts[card.id] for card in cards]
    return Fit(chosen.id, verdicts[chosen.id].fits, table), caveats


class _SizesItself(Exception):
    """One card's run says nothing about another's. The message tells how that showed."""


class _Families:
    """Cards that get the same attention kernels and cuBLAS workspaces share a run.

    cuDNN's engines differ with each compute capability, so where they matter, that must match too.
    """

    def __init__(self, cards: list[Card], chosen: Card, run: Runner) -> None:
        self._cards, self._chosen, self._run = cards, chosen, run
        first = run(chosen)
        convolves = first.workspace > _NOTABLE * first.peak_allocated
        self._by_capability = bool(first.use.uses_capability) or convolves
        self._by_links = first.has_collectives  # NCCL's buffers depend on them.
        self._whole: dict[object, Outcome] = {}  # Of a run that had all the memory it wanted.
        self._has_probed = False

    def judge(self) -> dict[str, Verdict]:
        others = [card for card in reversed(self._cards) if card is not self._chosen]
        verdicts = {card.id: self._verdict(card) for card in (self._chosen, *others)}
        too_small = [card for card in others if not verdicts[card.id].fits]
        if too_small and not any(v.out_of_memory for v in self._own_runs(verdicts)):
            # Only a card that is too small shows whether the program would make do with it.
            verdicts[too_small[0].id] = self._by_own_run(too_small[0])
        return verdicts

    def largest_workspace(self) -> int:
        return max(whole.workspace for whole in self._whole.values())

    def _own_runs(self, verdicts: dict[str, Verdict]) -> Iterator[Outcome]:
        return (self._run(card) for card in self._cards if not verdicts[card.id].estimated)

    def _family(self, card: Card) -> object:
        major = card.capability[0]
        kernels = card.capability if self._by_capability else {10: 9}.get(major, major)
        return (kernels, card.peer_access, card.nvlinks) if self._by_links else kernels

    def _verdict(self, card: Card) -> Verdict:
        family = self._family(card)
        if family not in self._whole and self._seems_too_small(card):
            self._keep_whole(card, self._checked(self._run(card, unlimited=True)))
        whole = self._whole.get(family)
        return (whole and not whole.failure and _by_family(card, whole)) or self._by_own_run(card)

    def _seems_too_small(self, card: Card) -> bool:
        """Then a run with the card's own memory would fail before it showed the peak."""
        known = [whole.peak_allocated for whole in self._whole.values() if not whole.failure]
        return min(known, default=0) > card.memory

    def _keep_whole(self, card: Card, whole: Outcome) -> None:
        self._whole[self._family(card)] = whole
        self._probe(card, whole)

    def _by_own_run(self, card: Card) -> Verdict:
        own, family = self._checked(self._run(card)), self._family(card)
        if family not in self._whole or self._whole[family].failure:
            whole = self._checked(self._run(card, unlimited=True)) if own.out_of_memory else own
            self._keep_whole(card, whole)
        return _by_run(card, own, self._whole[family])

    def _checked(self, outcome: Outcome) -> Outcome:
        if len(self._cards) > 1 and outcome.recovered:
            raise _SizesItself("The program tries again when it runs out of memory")
        if len(self._cards) > 1 and outcome.use.tests_name:
            raise _SizesItself(f"At {outcome.use.tests_name}, the program tests the card's name")
        return outcome

    def _probe(self, card: Card, whole: Outcome) -> None:
        """Most programs that read the card's size do nothing by it, so try it with other sizes."""
        if self._has_probed or whole.failure or not whole.use.uses_memory:
            return
        self._has_probed = True
        for size in sorted({self._cards[0].memory, self._cards[-1].memory} - {card.memory}):
            other = self._run(card._replace(memory=size), unlimited=True)
            change = abs(other.peak_allocated - whole.peak_allocated)
            same_end = (other.out_of_memory, other.failure) == (whole.out_of_memory, whole.failure)
            if not same_end or change > _SAME * whole.peak_allocated:
                place = whole.use.uses_memory
                raise _SizesItself(f"At {place}, the program sizes itself by the card's memory")


def _alone(card: Card, run: Runner) -> Verdict:
    """What it would reserve with more room is unknown, since it would then ask for more."""
    return _by_run(card, run(card), run(card))


def _verdict(
    card: Card, fits: bool, basis: Outcome | None, estimated: bool, failure: str = ""
) -> Verdict:
    peak = basis.peak_reserved if basis else None
    headroom = card.memory - card.overhead - basis.beside - basis.peak_reserved if basis else None
    seconds = basis.step_seconds(card) if fits and basis and basis.step_seconds else None
    speeds, facts = speeds_of(card), (card.id, card.name, card.memory, card.overhead)
    return Verdict(
        *facts, fits, peak, headroom, estimated, failure, seconds, speeds.basis, speeds.error
    )


def _by_run(card: Card, own: Outcome, whole: Outcome) -> Verdict:
    if own.out_of_memory:
        known = not (whole.out_of_memory or whole.failure)
        return _verdict(card, False, whole if known else None, False)
    return _verdict(card, not own.failure, None if own.failure else own, False, own.failure)


def _by_family(card: Card, whole: Outcome) -> Verdict | None:
    room, margin = card.memory - card.overhead - whole.beside, _CLOSE * card.memory
    if whole.out_of_memory:
        return _verdict(card, False, None, True)
    if whole.peak_reserved < room - margin:
        return _verdict(card, True, whole, True)
    if whole.peak_allocated - whole.workspace > room + margin:  # A workspace can shrink to fit.
        return _verdict(card, False, whole, True)
    replayed = whole.replay(room) if whole.replay else None  # The allocator's retries may save it.
    if replayed and replayed.fits:
        return _verdict(card, True, whole._replace(peak_reserved=replayed.peak_reserved), True)
    return _verdict(card, False, whole, True) if replayed else None

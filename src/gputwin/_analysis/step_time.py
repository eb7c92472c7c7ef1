"""How long a program's step takes on a card, and why."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from gputwin._analysis.explanation import Line
from gputwin._checks.findings import Location
from gputwin._drivers.virtual.machine import Card
from gputwin._runtime.record_reader import ProcessRecord
from gputwin._timing import clock
from gputwin._timing.clock import Clock, Cost, Played
from gputwin._timing.entries import (
    ENTRY,
    LAUNCH,
    REPLAY,
    SYNCHRONIZE_DEVICE,
    SYNCHRONIZE_EVENT,
    SYNCHRONIZE_STREAM,
)
from gputwin._timing.speeds import speeds_of
from gputwin._timing.step import Step

K = TypeVar("K")

_MOST_ROWS = 20
_WAITS = SYNCHRONIZE_STREAM, SYNCHRONIZE_DEVICE, SYNCHRONIZE_EVENT


@dataclasses.dataclass
class OperatorTime:
    name: str
    seconds: float
    calls: int


@dataclasses.dataclass
class LineTime:
    location: Line
    seconds: float
    calls: int


@dataclasses.dataclass
class Time:
    step_seconds: float
    gpu_seconds: float  # While some kernel or copy runs.
    communication_seconds: float  # While only collectives or copies between GPUs do.
    host_seconds: float  # Launching the work, most of it beside the GPU's time.
    bound: str  # "gpu", "host" or "communication": which helps the most by being twice as fast.
    basis: str
    error: float
    card: str
    covers: str  # Which part of the run the step is.
    operators: list[OperatorTime]
    lines: list[LineTime]
    waits: list[LineTime]  # Where the host waits, with the time that the GPU then stands idle.


def read_steps(records: Iterable[ProcessRecord]) -> list[Step]:
    """Those of the processes that got the furthest. They are taken to have run side by side."""
    steps = []
    for record in records:
        with contextlib.suppress(OSError, ValueError), open(f"{record.prefix}.step", "rb") as file:
            steps.append(Step.from_json(file.read()))
    steps = [step for step in steps if {LAUNCH, REPLAY} & {*step.entries[::ENTRY]}]
    furthest = max((step.number for step in steps), default=0)
    return [step for step in steps if step.number == furthest]


def step_seconds(steps: Sequence[Step], card: Card) -> float:
    return _play(steps, _costs(steps, card)).length / 1e9


def explain(steps: Sequence[Step], card: Card) -> Time:
    speeds, costs = speeds_of(card), _costs(steps, card)
    run = _play(steps, costs, detailed=True)
    # The ranks of a job take equally long, and the one that works the most is the reason.
    rank = max(range(len(steps)), key=lambda n: _busy(_computing(run.played[n], costs[n])))
    step, played, own = steps[rank], run.played[rank], costs[rank]
    launches = [entry for entry in played if entry.kind == LAUNCH]
    computing, working = _busy(_computing(played, own)), _busy(launches)
    saved = run.length - _play(steps, costs, synchronizes=False).length
    by_name = _totals((step.calls[e.value].name, own[e.value].gpu) for e in launches)
    by_line = _totals((step.lines[e.site], own[e.value].gpu) for e in launches)
    waits = _totals((step.lines[site], idle) for site, idle in _stalls(played, saved))
    return Time(
        step_seconds=run.length / 1e9,
        gpu_seconds=min(computing, run.length) / 1e9,
        communication_seconds=(working - computing) / 1e9,
        host_seconds=sum(own[e.value].host for e in launches if not e.in_graph) / 1e9,
        bound=min(_FASTER, key=lambda name: _play(steps, _changed(costs, _FASTER[name])).length),
        basis=speeds.basis,
        error=speeds.error,
        card=card.id,
        covers=_covers(step),
        operators=[OperatorTime(*row) for row in by_name],
        lines=[LineTime(_line(place), time, calls) for place, time, calls in by_line],
        waits=[LineTime(_line(place), time, calls) for place, time, calls in waits],
    )


class _Run(NamedTuple):
    length: int
    played: list[list[Played]]  # For each process.


def _costs(steps: Sequence[Step], card: Card) -> list[list[Cost]]:
    speeds = speeds_of(card)
    known = {call: call.cost(speeds) for call in {c for step in steps for c in step.calls}}
    return [[known[call] for call in step.calls] for step in steps]


def _play(
    steps: Sequence[Step],
    costs: list[list[Cost]],
    detailed: bool = False,
    synchronizes: bool = True,
) -> _Run:
    """A step that repeats is played twice, since the host runs on into the next one."""
    clocks = [Clock(own, step.graphs) for step, own in zip(steps, costs, strict=True)]
    entries, start = [step.entries for step in steps], 0
    for own in clocks:
        own.synchronizes = synchronizes
    if steps[0].number > 1:
        clock.play_together(clocks, entries)
        start = max(own.finish() for own in clocks)
    for own in clocks:
        own.played = [] if detailed else None
    clock.play_together(clocks, entries)
    return _Run(max(own.finish() for own in clocks) - start, [own.played or [] for own in clocks])


def _halved_on_gpu(cost: Cost, on_links: bool) -> Cost:
    gpu = cost.gpu // 2 if (cost.resource == clock.LINKS) == on_links else cost.gpu
    return Cost(cost.host, gpu, cost.resource, cost.blocks_host)


_FASTER: dict[str, Callable[[Cost], Cost]] = {
    "gpu": lambda cost: _halved_on_gpu(cost, False),
    "host": lambda cost: Cost(cost.host // 2, cost.gpu, cost.resource, cost.blocks_host),
    "communication": lambda cost: _halved_on_gpu(cost, True),
}


def _changed(costs: list[list[Cost]], change: Callable[[Cost], Cost]) -> list[list[Cost]]:
    return [list(map(change, own)) for own in costs]


def _computing(played: list[Played], costs: list[Cost]) -> Iterator[Played]:
    for entry in played:
        if entry.kind == LAUNCH and costs[entry.value].resource != clock.LINKS:
            yield entry


def _busy(launches: Iterable[Played]) -> int:
    """For how long at least one of them runs."""
    total = reached = 0
    for start, end in sorted((entry.start, entry.end) for entry in launches):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _stalls(played: list[Played], saved: int) -> Iterator[tuple[int, int]]:
    """Each wait's stack, and its part of `saved` by how long the GPU idles until the next wait."""
    waits = [n for n, entry in enumerate(played) if entry.kind in _WAITS]
    gaps, reached = [], min((entry.start for entry in played), default=0)
    for entry in played:
        is_launch = entry.kind == LAUNCH
        gaps.append(max(entry.start - reached, 0) if is_launch else 0)
        reached = max(reached, entry.end) if is_launch else reached
    # What comes before the first wait follows the last one of the step before.
    ends = [*waits[1:], *(first + len(played) for first in waits[:1])]
    totals = [0, *itertools.accumulate(gaps * 2)]
    idle = [totals[end] - totals[start] + 1 for start, end in zip(waits, ends, strict=True)]
    whole = sum(idle)
    for position, own in zip(waits, idle, strict=True):
        yield played[position].site, max(saved, 0) * own // whole


def _totals(times: Iterable[tuple[K, int]]) -> list[tuple[K, float, int]]:
    """The seconds and the count for each key, the largest first."""
    totals, counts = collections.Counter[K](), collections.Counter[K]()
    for key, time in times:
        totals[key] += time
        counts[key] += 1
    return [(key, time / 1e9, counts[key]) for key, time in totals.most_common(_MOST_ROWS)]


def _line(place: Location) -> Line:
    return Line(place.file if place.line else None, place.line, "", place.code)


def _covers(step: Step) -> str:
    start = " from the first forward pass on" * step.from_forward
    if step.number > 1:
        part = f"optimizer step {step.number}"
    else:
        part = f"the run{start}" + " up to its one optimizer step" * step.number
    return part if step.is_whole else f"only the first million launches of {part}"

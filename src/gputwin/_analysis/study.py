"""All that is worked out about one device: its peak, its failures, and what would help."""

import dataclasses
from collections.abc import Iterable, Sequence

from gputwin._analysis import replay
from gputwin._analysis.explanation import Explainer, Line, Moment
from gputwin._analysis.playback import Playback
from gputwin._analysis.replay import Advance
from gputwin._analysis.trace import parse_settings
from gputwin._analysis.trials import CANDIDATES, SettingsOutcome, try_settings
from gputwin._runtime.allocator.behaviour import TieBreak

MOST_FAILURES = 20
_DEVICE_SETTINGS = (
    "max_split_size",
    "max_non_split_rounding",
    "large_segment_size",
    "divisions",
    "gc_threshold",
    "expandable",
    "fraction",
)


@dataclasses.dataclass
class Failure:
    """Out-of-memory errors of one size on one line. The memory is that at the first of them."""

    location: Line
    requested: int
    available: int  # The most that could have been reserved.
    count: int
    memory: Moment
    fits_with: list[str]  # Settings with which a replay gets past it. "" is the default.


@dataclasses.dataclass
class Trial:
    alloc_conf: str
    peak_reserved: int
    fits: bool  # Never if an allocation failed: what would have followed it is not recorded.
    gets_past: bool  # Allocations failed in the trace, and here they all succeed.
    recorded: bool  # These are the settings that the program ran with.


@dataclasses.dataclass
class Replay:
    placements: int
    reproduced: int
    warm: bool  # Memory was in use before the recording began.
    recorded_alloc_conf: str
    trials: list[Trial]
    best: Trial | None


def ignore(rows: int) -> None:
    """For callers with no progress to show."""


def candidates(playback: Playback) -> list[str]:
    """The recorded settings come first, so that they win a tie."""
    recorded = playback.trace.settings
    return [recorded, *(text for text in CANDIDATES if not _same(text, recorded))]


def failures(
    explainer: Explainer, outcomes: Sequence[SettingsOutcome] | None = None
) -> list[Failure]:
    playback = explainer.playback
    if not playback.failures:
        return []
    if outcomes is None:
        outcomes = [try_settings(playback, text, None, ignore) for text in candidates(playback)]
    found: dict[object, Failure] = {}
    for row in playback.failures:
        _, _, size, _, _, stack, _ = playback.trace.rows[row]
        line = explainer.origin(stack).line
        if (line, size) in found:
            found[line, size].count += 1
        elif len(found) < MOST_FAILURES:
            helpful = [
                o.settings
                for o in outcomes
                if row in o.rescued and o.settings != playback.trace.settings
            ]
            found[line, size] = Failure(
                Line.of(line), size, playback.room_at(row), 1, explainer.moment(row), helpful
            )
    return list(found.values())


def summarize(playback: Playback, outcomes: Iterable[SettingsOutcome], advance: Advance) -> Replay:
    trace = playback.trace
    placements = sum(life.born >= trace.start for life in playback.lives)
    reproduced = 0
    for tie_break in TieBreak:  # A recording does not say which release of torch made it.
        reproduced = max(reproduced, replay.reproduce(playback, tie_break, advance))
        if reproduced == placements:
            break
    trials = [_trial(playback, outcome) for outcome in outcomes]
    best = min(
        (trial for trial in trials if trial.fits or trial.gets_past),
        key=lambda trial: trial.peak_reserved,
        default=None,
    )
    return Replay(placements, reproduced, trace.warm, trace.settings, trials, best)


def _trial(playback: Playback, outcome: SettingsOutcome) -> Trial:
    trace, failed = playback.trace, bool(playback.failures)
    served = outcome.completed and len(outcome.rescued) == len(playback.failures)
    return Trial(
        alloc_conf=outcome.settings,
        peak_reserved=outcome.peak_reserved,
        fits=served and not failed,
        gets_past=served and failed,
        recorded=trace.settings_known and _same(outcome.settings, trace.settings),
    )


def _same(first: str, second: str) -> bool:
    """Settings can be spelt in many ways."""
    one, other = (parse_settings(text) for text in (first, second))
    return all(getattr(one, name) == getattr(other, name) for name in _DEVICE_SETTINGS)

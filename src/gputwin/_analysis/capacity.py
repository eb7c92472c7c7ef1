"""Whether a run would fit a card that differs only in its memory, by replaying its requests."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from gputwin._analysis.playback import Playback
from gputwin._analysis.replay import Replayer, emptying_rows
from gputwin._analysis.trace import Trace
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.errors import OutOfMemoryError

_DOUBT = 0.005  # Some temporaries differ a little with the number of multiprocessors.


class Replayed(NamedTuple):
    fits: bool
    peak_reserved: int


class Capacities:
    def __init__(self, parse: Callable[[], Trace | None], is_complete: bool, repeats_after: int):
        """Unless the run `is_complete`, later steps would repeat those up to `repeats_after`."""
        self._parse, self._is_complete, self._repeats_after = parse, is_complete, repeats_after

    def replay(self, room: int) -> Replayed | None:
        """None where only a run can tell."""
        if not (playback := self._playback):
            return None
        replay = functools.partial(self._replay, playback, emptying_rows(playback))
        less, more = (replay(int(room * (1 + sign * _DOUBT))) for sign in (-1, 1))
        if not (less and more and less.fits == more.fits):
            return None
        own = replay(room) if less.fits else less
        return own if own and own.fits == less.fits else None

    @functools.cached_property
    def _playback(self) -> Playback | None:
        """A replay knows nothing of when streams finish, or of when a graph's pool is given up."""
        if not (trace := self._parse()) or trace.start:
            return None
        playback = Playback(trace)
        is_simple = (not life.pool and life.died == life.released for life in playback.lives)
        return playback if all(is_simple) and not playback.failures else None

    def _replay(self, playback: Playback, emptied: set[int], room: int) -> Replayed | None:
        trace = playback.trace
        is_complete = self._is_complete and not trace.is_excerpt
        replayer = Replayer(playback, trace.settings, room)
        stats, states = replayer.allocator.stats, set()
        held = stats.reserved_bytes, stats.allocated_bytes, stats.inactive_split_bytes
        starts = {mark.step: mark.row for mark in reversed(trace.marks)}
        bounds = sorted([(0, 0), *((row, step) for step, row in starts.items())])
        for (first, step), (end, _) in itertools.pairwise([*bounds, (len(trace.rows), 0)]):
            if not is_complete and step >= self._repeats_after > 0:
                state = tuple(stat.all.current for stat in held)
                if state in states:
                    break  # The allocator has been here before, and so all further steps fit.
                states.add(state)
            if not self._play(replayer, range(first, end), emptied):
                return Replayed(False, 0)
        else:
            if not is_complete:
                return None
        return Replayed(True, stats.reserved_bytes.all.peak)

    def _play(self, replayer: Replayer, rows: range, emptied: set[int]) -> bool:
        try:
            with GATE:
                for index in rows:
                    if not replayer.serve(*replayer.rows[index][:2]) and index in emptied:
                        replayer.allocator.empty_cache()
        except OutOfMemoryError:
            return False
        return True

"""When `fit` may stop a program: once its peak has stopped rising and every optimizer has run."""

import time
import weakref
from typing import Any, NamedTuple

import torch

from gputwin._forkserver import hooks
from gputwin._pytorch.dry_run.ranks import Ranks, let_peers_catch_up
from gputwin._pytorch.dry_run.repeats import Repeats
from gputwin._pytorch.dry_run.stopping import Program
from gputwin._pytorch.options import FIRST_STEPS, OPTIONS, Options
from gputwin._pytorch.patcher import wrap
from gputwin._pytorch.steps import steps_of
from gputwin._runtime.allocator.ledger import ALLOCATED, RESERVED
from gputwin._runtime.runtime import RUNTIME

_LEAST_STEPS = FIRST_STEPS + 1  # One more shows that the peak is steady.
_NOTABLE_RISE = 1.01  # Keeping each step's loss raises the peak for ever, but by next to nothing.
_PATIENCE = 10  # Times the look-ahead, for a peak that keeps rising or a step that does not come.


class _Work(NamedTuple):
    steps: int
    launches: int
    seconds: float


# How far to run on past the last rise, to whichever comes first. The counts make a verdict
# repeatable; the time only bounds a program whose steps are slow on the host.
_LOOK_AHEAD = _Work(steps=1000, launches=100_000, seconds=10)


class Settling:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._ranks = Ranks(alone=bool(OPTIONS.world_size))
        self._repeats = Repeats()
        self._read_options()
        hooks.savers.append(lambda: self._read_options)
        self._created_at: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._first_step: _Work | None = None
        self._last_step = self._last_rise = self._now()
        self._peaks = 0, 0  # Allocated and reserved, at the last rise.
        self._allocated, self._step_of_last_byte = 0, 0  # Likewise, for a rise of any size.
        self._watch_new_optimizers()
        program.on_step.append(self._after_step)
        program.on_launches.append(self._between_steps)

    def _read_options(self) -> None:
        options = Options.from_environment()
        self._least_steps = max(options.settle_after, _LEAST_STEPS)
        self._repeats.known_after = options.repeats_after

    def _watch_new_optimizers(self) -> None:
        @wrap(torch.optim.Optimizer, "__init__")
        def create(initialise: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            initialise(optimizer, *args, **kwargs)
            self._created_at[optimizer] = self._program.line()

    def _after_step(self) -> None:
        self._follow_peak()
        self._last_step, steps = self._now(), self._program.steps
        self._first_step = self._first_step or self._last_step
        self._repeats.note_step(steps)
        if steps < self._least_steps and not self._repeats.is_enough:
            return
        quiet = steps - self._last_rise.steps >= FIRST_STEPS
        settled = quiet and self._since(self._last_rise) >= 1 and not self._unused_optimizers()
        overrun = self._since(self._first_step) / _PATIENCE
        if settled or overrun >= 1 or self._repeats.is_enough or self._ranks.has_voted:
            let_peers_catch_up(_LOOK_AHEAD.seconds)
            last = self._ranks.agree_on_last_step(steps)
            if overrun >= 2 or (last is not None and steps >= last):
                if self._repeats.is_enough:
                    self._program.stop_quietly()
                else:
                    self._stop(
                        "once its peak had settled"
                        if settled
                        else "since it had run for as long as fit allows"
                    )

    def _between_steps(self) -> None:
        """For a program with no optimizer, or one that has gone on to something else."""
        self._follow_peak()
        since = max(self._last_step, self._last_rise)
        if self._program.launches - since.launches < _LOOK_AHEAD.launches / _PATIENCE:
            return  # The time may have gone into a download.
        overrun = self._since(since) / _PATIENCE
        if overrun >= 1 and self._unused_optimizers():
            overrun /= _PATIENCE  # Gradients may still be accumulating.
        if overrun >= 1 and (overrun >= 2 or self._ranks.agree_on_last_step(0) is not None):
            self._stop("once it had run for long with no optimizer step and no new peak")

    def _stop(self, why: str) -> None:
        unseen = [
            f"The optimizer made at {line} had made fewer than two steps, so the figure lacks "
            "its memory"
            for line in sorted(set(self._unused_optimizers()))
        ]
        if self._step_of_last_byte > max(_LEAST_STEPS, 0.9 * self._program.steps):
            unseen.append("The peak was still rising, so a longer run needs more")
        self._program.stop(why, *unseen)

    def _follow_peak(self) -> None:
        allocated, reserved = RUNTIME.record.peak(ALLOCATED), RUNTIME.record.peak(RESERVED)
        if allocated > self._allocated:
            self._allocated, self._step_of_last_byte = allocated, self._program.steps
        if allocated > self._peaks[0] * _NOTABLE_RISE or reserved > self._peaks[1]:
            self._peaks, self._last_rise = (allocated, reserved), self._now()

    def _unused_optimizers(self) -> list[str]:
        """The lines that made those which have yet to step beside their own state."""
        return [
            line
            for optimizer, line in self._created_at.items()
            if steps_of(optimizer) < FIRST_STEPS
            and any(p.is_cuda for group in optimizer.param_groups for p in group["params"])
        ]

    def _now(self) -> _Work:
        return _Work(self._program.steps, self._program.launches, time.monotonic())

    def _since(self, start: _Work) -> float:
        """The work done, as a multiple of the look-ahead."""
        measures = zip(self._now(), start, _LOOK_AHEAD, strict=True)
        return max((now - then) / unit for now, then, unit in measures)

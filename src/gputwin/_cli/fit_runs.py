"""The dry runs of one `fit`. Each is made once, and no longer than earlier ones show it must be."""

import argparse
import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gputwin._analysis.fit import Outcome, Search
from gputwin._cli import fit_outcome, trial
from gputwin._cli.options import UsageError
from gputwin._drivers.virtual.machine import Card, Machine
from gputwin._files.guard import folder_for_copies
from gputwin._files.scratch import scratch_folder
from gputwin._forkserver.launcher import Forks, StaleEnvironment
from gputwin._pytorch.options import FIRST_STEPS
from gputwin._runtime.record import Progress
from gputwin._runtime.record_reader import ProcessRecord


class Failed(Exception):
    """The program fails on the chosen card, and not for lack of memory."""

    def __init__(self, result: trial.Trial, output: str) -> None:
        self.result, self.output = result, output


class Run(NamedTuple):
    value: int  # Of the search.
    card: Card
    unlimited: bool = False
    briefly: bool = False  # It may have ended before all that matters.


class _Ended(NamedTuple):
    result: trial.Trial
    output: str  # The end of what it printed.
    outcome: Outcome


@contextlib.contextmanager
def dry_runs(
    options: argparse.Namespace,
    machine: Machine,
    search: Search | None,
    announce: Callable[[str], None],
) -> Iterator["Runs"]:
    words, name = options.program, f"{{{search.name}}}" if search else None
    searched = [n - len(words) for n, word in enumerate(words) if name and name in word]
    with contextlib.ExitStack() as cleanup:
        path = os.path.join(cleanup.enter_context(scratch_folder()), "output")
        output = cleanup.enter_context(open(path, "w+b", buffering=0))
        folder = cleanup.enter_context(scratch_folder(folder_for_copies()))
        forks = cleanup.enter_context(contextlib.closing(Forks(searched)))
        fitting = trial.Fitting(output, 1, 0, {}, folder, forks)
        yield Runs(options, machine, search, announce, fitting)


class Runs:
    def __init__(
        self,
        options: argparse.Namespace,
        machine: Machine,
        search: Search | None,
        announce: Callable[[str], None],
        fitting: trial.Fitting,
    ) -> None:
        self._options, self._machine, self._search = options, machine, search
        self._announce, self._fitting = announce, fitting
        self._forks = fitting.forks
        self._real_failures: set[str] = set()
        self.trials: dict[Run, trial.Trial] = {}
        self._outcomes: dict[Run, Outcome] = {}
        # No run stops sooner than an earlier one, unless its further steps are known to repeat.
        self._steps = 1
        self._steps_that_matter: dict[int, int] = {}  # By the value.

    def outcome(
        self, value: int, card: Card, unlimited: bool = False, briefly: bool = False
    ) -> Outcome:
        whole, run = Run(value, card, unlimited), Run(value, card, unlimited, briefly)
        if known := self._outcomes.get(whole) or self._outcomes.get(run):
            return known
        is_chosen = card == self._machine.card and not unlimited
        enough = 0 if is_chosen else self._steps_that_matter.get(value, 0)
        result, output, outcome = self._checked(run, FIRST_STEPS if briefly else enough)
        report = result.report
        if is_chosen and outcome.failure:
            raise Failed(result, output)
        if not (report.processes or outcome.failure):
            if is_chosen:
                causes = "".join(f". {notice}" for notice in result.notices)
                raise UsageError(f"the program used no GPU, so there is nothing to fit{causes}")
            outcome = outcome._replace(failure="it used no GPU")
        if not fit_outcome.is_shortened(result.records):
            run = whole
            stopped = [r.progress for r in result.records if Progress.STOPPED_AT in r.progress]
            steps = min((progress.get(Progress.STEPS, 0) for progress in stopped), default=0)
            self._steps = max(self._steps, steps)
            if steps := fit_outcome.steps_that_matter(result, outcome):
                self._steps_that_matter.setdefault(value, steps)
        self.trials[run], self._outcomes[run] = result, outcome
        return outcome

    def start_afresh_if_alike(self) -> bool:
        """If all searched values gave one peak, forking ends and the search must restart.

        The forks may all have seen the first value, for example in /proc/self/cmdline.
        """
        peaks = [outcome.peak_allocated for outcome in self._outcomes.values()]
        if len(set(peaks)) > 1 or len(peaks) < 2 or not self._forks:
            return False
        self._forks = None
        self.trials, self._outcomes, self._steps_that_matter = {}, {}, {}
        return True

    def _checked(self, run: Run, repeats_after: int) -> _Ended:
        """A fork that fails or ends early is tried again afresh. If that differs, forking ends."""
        try:
            ended = self._start(run, repeats_after, self._forks)
        except StaleEnvironment:
            self._forks = None
            return self._start(run, repeats_after, None)
        failure = ended.outcome.failure
        is_odd = failure not in self._real_failures if failure else self._ends_early(run, ended)
        if not (is_odd and self._forks and self._forks.may_differ_from_fresh_run):
            return ended
        afresh = self._start(run, repeats_after, None)
        self._real_failures.add(afresh.outcome.failure)
        if (afresh.outcome.failure, _steps(afresh.result)) != (failure, _steps(ended.result)):
            self._forks = None
        return afresh

    def _ends_early(self, run: Run, ended: _Ended) -> bool:
        """Whether it made fewer steps than earlier runs.

        A program with a time limit does, if it read the clock before the fork.
        """
        if ended.outcome.out_of_memory or ended.result.progress(Progress.STOPPED_AT):
            return False
        earlier = (
            _steps(other) if known.value == run.value else min(_steps(other), FIRST_STEPS + 1)
            for known, other in self.trials.items()
        )
        return _steps(ended.result) < max(earlier, default=0)

    def _may_be_reported(self, run: Run, records: list[ProcessRecord]) -> bool:
        """Of a search, that is the run with the value that is found, or else with the lowest."""
        if run.briefly and self._search:
            is_full = any(device.failures for record in records for device in record.devices)
            is_too_large = is_full and run.value > self._search.low
            return not (is_too_large or fit_outcome.is_shortened(records))
        return run.card == self._machine.card

    def _start(self, run: Run, repeats_after: int, forks: Forks | None) -> _Ended:
        program, task = self._options.program, f"dry run on {run.card.id}"
        if search := self._search:
            program = [word.replace(f"{{{search.name}}}", str(run.value)) for word in program]
            task += f" with {search.name}={run.value}"
        self._announce(task + ", given unlimited memory" * run.unlimited)
        machine = self._machine._replace(card=run.card, unlimited=run.unlimited)
        explains = functools.partial(self._may_be_reported, run)
        fitting = self._fitting._replace(
            least_steps=self._steps, repeats_after=repeats_after, forks=forks, explains=explains
        )
        file = fitting.output
        file.truncate(file.seek(0))
        result = trial.run(self._options, program, machine, bool(self._options.html), fitting)
        if result.interrupted or result.report.signal in (signal.SIGINT.name, signal.SIGTERM.name):
            raise KeyboardInterrupt
        file.seek(max(file.seek(0, os.SEEK_END) - 20_000, 0))
        output = file.read().decode(errors="replace")
        return _Ended(result, output, fit_outcome.of_trial(result, run.card, output))


def _steps(result: trial.Trial) -> int:
    return max(result.progress(Progress.STEPS), default=0)

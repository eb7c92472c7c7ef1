"""Tell which cards a program fits, by dry runs of it."""

import argparse
import re
import signal
import sys
import tempfile
from collections.abc import Callable

from gputwin._analysis import fit
from gputwin._cli import outputs, trial
from gputwin._cli.options import Parser, UsageError, machine_of
from gputwin._drivers.virtual.machine import MAX_MEMORY, Card, Machine, cards

_STEPS = 3  # The second has the optimizer's state, and the third shows that it is steady.
_SEARCH = re.compile(r"\s*(\w+)\s*=\s*(\d{1,18})\s*:\s*(\d{1,18})\s*")


class _Failed(Exception):
    """The program fails on the chosen card, and not for lack of memory."""

    def __init__(self, result: trial.Trial, output: str) -> None:
        self.result, self.output = result, output


def describe(parser: Parser) -> None:
    trial.describe(parser, _STEPS)
    outputs.describe(parser)
    parser.add_argument(
        "--search",
        metavar="NAME=LOW:HIGH",
        help="find the largest value for {NAME} in the arguments that fits the chosen card",
    )
    parser.set_defaults(dry=True, trace=None)
    parser.epilog = "Exits 1 if the program does not fit the card that --gpu chooses."


def execute(options: argparse.Namespace) -> int:
    from gputwin._reports import terminal

    machine, search = machine_of(options), _search(options)
    paths = outputs.checked_paths(options, options.program[0])
    try:
        with terminal.status() as announce:
            result = _Fitter(options, machine, search, announce).find()
    except _Failed as failure:
        result = failure.result
        sys.stderr.write(failure.output)
    written = outputs.write(paths, *result)
    terminal.show(result.report)
    return result.report.exit_code or (0 if written else 2)


def _search(options: argparse.Namespace) -> fit.Search | None:
    if options.search is None:
        return None
    match = _SEARCH.fullmatch(options.search)
    if not match or int(match[2]) > int(match[3]):
        raise UsageError(f"--search takes NAME=LOW:HIGH, as in batch=1:512, not {options.search!r}")
    if not any(f"{{{match[1]}}}" in word for word in options.program[1:]):
        raise UsageError(f"--search needs {{{match[1]}}} among the program's arguments")
    return fit.Search(match[1], int(match[2]), int(match[3]), None)


class _Fitter:
    def __init__(
        self,
        options: argparse.Namespace,
        machine: Machine,
        search: fit.Search | None,
        announce: Callable[[str], None],
    ) -> None:
        self._options, self._machine, self._search = options, machine, search
        self._announce = announce
        self._outcomes: dict[tuple[int, Card], fit.Outcome] = {}
        self._chosen: dict[int, trial.Trial] = {}

    def find(self) -> trial.Trial:
        search, card, value = self._search, self._machine.card, 0
        if search:
            fits = lambda value: not self._run(value, card).out_of_memory  # noqa: E731
            search.largest = fit.largest(search.low, search.high, fits)
            value = search.low if search.largest is None else search.largest
        table = fit.judge(cards().values(), card, lambda other: self._run(value, other))
        report = self._chosen[value].report
        report.fit, table.search = table, search
        report.exit_code = report.exit_code if table.fits else 1
        return self._chosen[value]

    def _run(self, value: int, card: Card) -> fit.Outcome:
        if (value, card) in self._outcomes:
            return self._outcomes[value, card]
        program, task = self._options.program, f"dry run on {card.id}"
        if search := self._search:
            program = [word.replace(f"{{{search.name}}}", str(value)) for word in program]
            task += f" with {search.name}={value}"
        self._announce(task + ("" if card.memory < MAX_MEMORY else ", given unlimited memory"))
        with tempfile.TemporaryFile() as file:
            machine = self._machine._replace(card=card)
            result = trial.run(self._options, program, machine, bool(self._options.html), file)
            file.seek(max(file.seek(0, 2) - 20_000, 0))
            output = file.read().decode(errors="replace")
        report, devices = result.report, result.report.devices
        if report.signal in (signal.SIGINT.name, signal.SIGTERM.name):
            raise KeyboardInterrupt
        full = any(device.out_of_memory for device in devices)
        failed = report.has_failed() and not full
        if card == self._machine.card:
            if failed:
                raise _Failed(result, output)
            if not report.processes:
                raise UsageError("the program used no GPU, so there is nothing to fit")
            self._chosen[value] = result
        last = output.strip().rpartition("\n")[2][:200] or f"exit code {report.exit_code}"
        self._outcomes[value, card] = fit.Outcome(
            max(device.peak_allocated for device in devices),
            max(device.peak_reserved for device in devices),
            full,
            last if failed else "",
        )
        return self._outcomes[value, card]

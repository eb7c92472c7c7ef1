"""Run a Python program on virtual GPUs."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
import time

from gputwin._checks import findings
from gputwin._cli import outputs
from gputwin._cli.launcher import launch
from gputwin._cli.options import Parser, UsageError, machine_of
from gputwin._drivers.virtual.machine import DEFAULT_CARD
from gputwin._pytorch.activation import child_environment

_LONG_JOURNAL = 1_000_000  # Events. A page or a snapshot is worth a longer wait than a summary.


def describe(parser: Parser) -> None:
    parser.add_program()
    parser.add_card(DEFAULT_CARD)
    parser.add_argument("--gpus", metavar="N", help="how many cards (default 1)")
    outputs.describe(parser)
    parser.add_argument(
        "--snapshot", metavar="FILE", help="write a snapshot for PyTorch's memory viewer"
    )
    parser.add_argument("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")
    parser.add_argument(
        "--ignore",
        metavar="KIND[:GLOB]",
        action="append",
        default=[],
        help="drop findings of a kind, or only those in matching files",
    )


def execute(options: argparse.Namespace) -> int:
    from gputwin._reports import of_run, perfetto
    from gputwin._reports.report import FINDINGS_EXIT, Report
    from gputwin._runtime.allocator.journal import LENGTH_VARIABLE
    from gputwin._runtime.record import FOLDER_VARIABLE, TRACE_VARIABLE, read_records

    machine = machine_of(options)
    paths = outputs.checked_paths(options, options.program[0])
    try:
        ignores = findings.ignores(options.ignore, os.getcwd())
    except ValueError as error:
        raise UsageError(str(error)) from None
    detailed = bool(paths.keys() & {"html", "snapshot"})
    with tempfile.TemporaryDirectory(prefix="gputwin-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | child_environment(machine) | {FOLDER_VARIABLE: folder}
        environment[TRACE_VARIABLE] = "1" if "trace" in paths else ""
        if detailed:
            environment.setdefault(LENGTH_VARIABLE, str(_LONG_JOURNAL))
        started = time.monotonic()
        status = launch([sys.executable, *options.program], environment)
        seconds = round(time.monotonic() - started, 3)
        code, killer = (status, None) if status >= 0 else (128 - status, _signal_name(-status))
        report = Report(shlex.join(options.program), code, killer, seconds, [], [], [], [])
        records = list(read_records(folder))
        evidence, timeline = (
            of_run.fill(report, machine, records, ignores),
            perfetto.render(records),
        )
    report.exit_code = code or (FINDINGS_EXIT if report.errors() else 0)

    if detailed and any(e.playback.trace.is_excerpt for e in evidence.values()):
        report.caveats.append(
            "The run was long, so the page and the snapshot show the part with the peak"
        )
    written = outputs.write(paths, report, evidence, timeline)
    # A program that failed before it met a GPU has said all that there is to say.
    if report.processes or report.signal or not report.exit_code:
        from gputwin._reports import terminal

        terminal.show(report)
    return report.exit_code or (0 if written else 2)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

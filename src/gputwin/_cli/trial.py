"""One run of a program on virtual GPUs, from its options to its report."""

import argparse
import importlib
import os
import shlex
import signal
import sys
import tempfile
import time
from typing import IO, TYPE_CHECKING, NamedTuple

from gputwin import _system
from gputwin._checks import findings
from gputwin._cli.launcher import launch
from gputwin._cli.options import Parser, UsageError, count
from gputwin._drivers.virtual.machine import DEFAULT_CARD, Machine
from gputwin._pytorch.activation import child_environment
from gputwin._pytorch.options import Options
from gputwin._units import format_size

if TYPE_CHECKING:
    from gputwin._reports.report import Evidence, Report

_LONG_JOURNAL = 1_000_000  # Events. A page or a replay is worth a longer wait than a summary.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


class Trial(NamedTuple):
    report: "Report"
    evidence: "Evidence"
    timeline: bytes


def describe(parser: Parser, steps: int = 0) -> None:
    parser.add_program()
    parser.add_card(DEFAULT_CARD)
    add = parser.add_argument
    add("--gpus", metavar="N", help="how many cards (default 1)")
    default = f" (default {steps})" if steps else ""
    add(
        "--steps",
        metavar="N",
        type=count,
        default=steps,
        help=f"stop after N optimizer steps{default}",
    )
    add(
        "--world-size",
        metavar="N",
        type=count,
        default=0,
        help="dry-run rank 0 of an N-GPU job alone",
    )
    add(
        "--ignore",
        metavar="KIND[:GLOB]",
        action="append",
        default=[],
        help="drop findings of a kind, or only those in matching files",
    )


def run(
    options: argparse.Namespace,
    program: list[str],
    machine: Machine,
    detailed: bool,
    output: IO[bytes] | None = None,
) -> Trial:
    """With an `output`, the program writes there and reads nothing, and can be run again."""
    from gputwin._runtime.allocator.journal import LENGTH_VARIABLE
    from gputwin._runtime.record import FOLDER_VARIABLE, TRACE_VARIABLE, read_records

    try:
        ignores = findings.ignores(options.ignore, os.getcwd())
    except ValueError as error:
        raise UsageError(str(error)) from None
    size = options.world_size
    environment = os.environ | child_environment(machine)
    environment |= Options(options.dry or bool(size), options.steps, size).environment()
    environment[TRACE_VARIABLE] = "1" if options.trace else ""
    if size:
        environment |= _ALONE | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(machine.gpus)}
    if detailed:
        environment.setdefault(LENGTH_VARIABLE, str(_LONG_JOURNAL))
    with tempfile.TemporaryDirectory(prefix="gputwin-", ignore_cleanup_errors=True) as folder:
        started = time.monotonic()
        environment[FOLDER_VARIABLE] = folder
        status = launch([sys.executable, *program], environment, output, _import_reports)
        seconds = round(time.monotonic() - started, 3)
        from gputwin._reports import of_run, perfetto
        from gputwin._reports.report import FINDINGS_EXIT, Report

        code, killer = (status, None) if status >= 0 else (128 - status, _signal_name(-status))
        report = Report(shlex.join(program), code, killer, seconds, [], [], [], [])
        records = list(read_records(folder))
        evidence = of_run.fill(report, machine, records, ignores)
        timeline = perfetto.render(records)
    report.exit_code = code or (FINDINGS_EXIT if report.errors() else 0)
    reserved, host = sum(device.peak_reserved for device in report.devices), _system.host_memory()
    if killer == signal.SIGKILL.name and reserved > host // 2 and not (options.dry or size):
        report.caveats.append(
            f"This machine's {format_size(host)} holds the GPUs' memory too, and may have run out. "
            "--dry needs almost none"
        )
    if detailed and any(explainer.playback.trace.is_excerpt for explainer in evidence.values()):
        report.caveats.append(
            "The run was long, so only the part with the peak is shown or replayed"
        )
    return Trial(report, evidence, timeline)


def _import_reports() -> None:
    """While the program starts, on another core."""
    for name in "of_run", "perfetto", "terminal":
        importlib.import_module(f"gputwin._reports.{name}")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

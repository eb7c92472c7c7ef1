"""Run a Python program on virtual GPUs."""

import argparse
import os
import signal
import sys
import tempfile
import time

from gputwin import _system
from gputwin._cli.launcher import launch
from gputwin._cli.options import Parser, machine_of, output_path
from gputwin._pytorch.activation import child_environment


def describe(parser: Parser) -> None:
    parser.add_program()
    parser.add_machine()
    parser.add_argument("--json", metavar="FILE", help="write the report to this file")


def execute(options: argparse.Namespace) -> int:
    from gputwin._reports.report import merge
    from gputwin._runtime.record import FOLDER_VARIABLE, read_records

    machine = machine_of(options)
    json_path = output_path("--json", options.json, options.program[0])
    with tempfile.TemporaryDirectory(prefix="gputwin-", ignore_cleanup_errors=True) as folder:
        environment = os.environ | child_environment(machine) | {FOLDER_VARIABLE: folder}
        started = time.monotonic()
        status = launch([sys.executable, *options.program], environment)
        seconds = time.monotonic() - started
        code, killer = (status, None) if status >= 0 else (128 - status, _signal_name(-status))
        report = merge(machine, read_records(folder), code, killer, seconds)

    code = report.exit_code
    if json_path:
        try:
            _system.write_atomically(json_path, report.to_json())
        except OSError as error:
            print(f"gputwin: cannot write {json_path!r}: {error.strerror}", file=sys.stderr)
            code = code or 2
    # A program that failed before it met a GPU has said all that there is to say.
    if report.processes or report.signal or not report.exit_code:
        from gputwin._reports import terminal

        terminal.show(report)
    return code


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

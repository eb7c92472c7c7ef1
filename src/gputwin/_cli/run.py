"""Run a Python program, or any command that starts one, on virtual GPUs."""

import argparse

from gputwin._cli import outputs, trial, trial_options
from gputwin._cli.options import Parser, machine_of


def describe(parser: Parser) -> None:
    trial_options.describe(parser)
    outputs.describe(parser)
    add = parser.add_argument
    add("--dry", action="store_true", help="allocate as usual, but skip the heavy arithmetic")
    add(
        "--time",
        action="store_true",
        help="predict the card's time, for the report, CUDA events, torch.profiler and --trace",
    )
    add("--snapshot", metavar="FILE", help="write a snapshot for PyTorch's memory viewer")
    add("--trace", metavar="FILE", help="write a timeline for ui.perfetto.dev")


def execute(options: argparse.Namespace) -> int:
    machine, paths = machine_of(options), outputs.checked_paths(options, options.program)
    trial_options.check_program(options)
    result = trial.run(options, options.program, machine, bool(paths.keys() & {"html", "snapshot"}))
    report = result.report
    written = outputs.write(paths, report, result.evidence, result.timeline)
    # A program that failed before it met a GPU has said all that there is to say.
    if report.processes or report.signal or result.notices or not report.exit_code:
        from gputwin._reports import terminal

        terminal.show(report)
    return report.exit_code or (0 if written else 2)

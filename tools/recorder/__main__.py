"""Records what PyTorch's CUDA build does. docs/recordings.md describes it."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.recorder.gpu.record import record
from tools.recorder.gpu.selection import Selection
from tools.recorder.oracle.build import oracle
from tools.recorder.oracle.remake import remake, survey
from tools.recorder.target import RecorderError, Target


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tools.recorder", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    data = commands.add_parser("data", help="remake the repository's recordings, on the oracle")
    data.add_argument("--check", action="store_true", help="write nothing, and fail if any differs")
    whole = commands.add_parser("survey", help="record all that the oracle can into a folder")
    ask = commands.add_parser("ask", help="run Python on the oracle")
    ask.add_argument("arguments", nargs="+", help="those of Python, after `--`")
    gpu = commands.add_parser("gpu", help="record a real GPU into a folder")
    gpu.add_argument("--oracle", action="store_true", help="rehearse on the stand-in driver")
    compare = commands.add_parser("compare", help="compare gputwin with a GPU's recording")
    for command in data, whole, ask, gpu:
        command.add_argument("--python", default=sys.executable, help="one with torch's CUDA wheel")
    for command in whole, gpu, compare:
        command.add_argument("folder", type=Path)
    for command in data, whole:
        command.add_argument("--only", nargs="+", default=[], help="files whose name holds these")
    for command in gpu, compare:
        command.add_argument("--only", nargs="+", default=[], metavar="SECTION[/TEXT]")
        command.add_argument("--most", type=int, help="calls of each section")
    return parser


def _run(options: argparse.Namespace, scratch: Path) -> bool:
    if options.command == "compare":
        from tools.recorder.gpu.compare import compare  # Only this needs gputwin installed.

        return compare(options.folder, Selection(options.only, options.most))
    # The workers run in the repository's root. Resolving a link would leave the environment.
    python = str(Path(options.python).absolute()) if "/" in options.python else options.python
    if options.command == "gpu":
        target = oracle(python, scratch) if options.oracle else Target([python])
        return record(target, options.folder, Selection(options.only, options.most))
    target = oracle(python, scratch)
    if options.command == "data":
        return remake(target, options.only, options.check)
    if options.command == "survey":
        return survey(target, options.only, options.folder)
    return not subprocess.call([python, *options.arguments], env=target.environment())


def main() -> None:
    options = _parser().parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            sys.exit(0 if _run(options, Path(scratch)) else 1)
    except RecorderError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()

"""The files that a command writes when its work is done."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING

from gputwin import _disk
from gputwin._cli.options import Parser, UsageError

if TYPE_CHECKING:
    from gputwin._reports.report import Evidence, Report

# Source and settings, and the checkpoints that a script takes as its first argument.
_PROGRAM_SUFFIXES = (
    *(
        ".py",
        ".pyw",
        ".pyc",
        ".pyz",
        ".ipynb",
        ".sh",
        ".bash",
        ".sbatch",
        ".slurm",
        ".c",
        ".cpp",
        ".cu",
    ),
    *(".yaml", ".yml", ".toml", ".cfg", ".ini", ".pt", ".pth", ".ckpt", ".safetensors"),
)


def describe(parser: Parser) -> None:
    parser.add_argument("--json", metavar="FILE", help="write the report")
    parser.add_argument(
        "--html", metavar="FILE", help="write the report as one page that works offline"
    )


def checked_paths(options: argparse.Namespace, inputs: list[str]) -> dict[str, str]:
    """The files that were asked for, by kind. They are checked before the work, not after it."""
    paths = {
        kind: path
        for kind in ("json", "html", "snapshot", "trace")
        if (path := vars(options).get(kind)) is not None
    }
    for kind, path in paths.items():
        _check(f"--{kind}", path, inputs)
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise UsageError("two of the outputs name the same file")
    return paths


def _check(option: str, path: str, inputs: list[str]) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not path or os.path.isdir(path) or path.endswith(os.sep):
        raise UsageError(f"{option} needs a file's name, and {path!r} is not one")
    if os.path.exists(path) and not os.path.isfile(path):
        return
    if os.path.exists(path):
        names = *inputs, *(word.partition("=")[2] for word in inputs)  # As in --config=FILE.
        if any(os.path.exists(name) and os.path.samefile(path, name) for name in names):
            raise UsageError(f"{option} would overwrite the input {path!r}")
        if _is_program(path):
            raise UsageError(
                f"{option} would overwrite the program {path!r}: give the report a name of its own"
            )
    if not os.path.isdir(folder):
        raise UsageError(f"{option} cannot write {path!r}: there is no folder {folder!r}")
    if not os.access(folder, os.W_OK):
        raise UsageError(f"{option} cannot write {path!r}: its folder is read-only")


def _is_program(path: str) -> bool:
    if any(name.lower().endswith(_PROGRAM_SUFFIXES) for name in (path, os.path.realpath(path))):
        return True
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


def write(
    paths: dict[str, str], report: "Report", evidence: "Evidence", timeline: bytes = b""
) -> bool:
    """Whether all could be written. One that cannot does not stop the others."""
    complete = True
    for kind, path in paths.items():
        try:
            _disk.write_atomically(
                path, timeline if kind == "trace" else _render(kind, report, evidence)
            )
        except OSError as error:
            print(f"gputwin: cannot write {path!r}: {error.strerror}", file=sys.stderr)
            complete = False
    return complete


def _render(kind: str, report: "Report", evidence: "Evidence") -> bytes:
    if kind == "html":
        from gputwin._reports import page

        return page.render(report, evidence).encode()
    if kind == "snapshot":
        from gputwin._analysis import export

        return export.to_pickle(evidence, len(report.devices))
    return report.to_json()

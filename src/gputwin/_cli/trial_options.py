"""The options that `run` and `fit` share."""

import argparse
import sys

from gputwin._cli import program
from gputwin._cli.options import Parser, count
from gputwin._drivers.virtual.machine import DEFAULT_CARD


def describe(parser: Parser) -> None:
    parser.add_program()
    parser.add_card(DEFAULT_CARD)
    add = parser.add_argument
    add("--gpus", metavar="N", help="how many cards (default 1)")
    add("--steps", metavar="N", type=count, default=0, help="stop after N optimizer steps")
    add(
        "--world-size",
        metavar="N",
        type=count,
        default=0,
        help="dry-run rank 0 of an N-GPU job alone",
    )
    add(
        "--writable",
        metavar="PATH",
        type=_path,
        action="append",
        default=[],
        help="let a dry run really change what is under this path",
    )
    add(
        "--ignore",
        metavar="KIND[:GLOB]",
        action="append",
        default=[],
        help="drop findings of a kind, or only those in matching files",
    )


def _path(text: str) -> str:
    if not text:  # An unset variable must not come to mean the working folder.
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def check_program(options: argparse.Namespace) -> None:
    """Before anything is started, refuse what cannot be, and point out a likely slip."""
    program.command_for(options.program)
    if hint := program.misplaced_option(options.program, options.unused):
        print(f"gputwin: hint: {hint}", file=sys.stderr, flush=True)

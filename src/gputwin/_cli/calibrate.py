"""Measure this machine's real GPU, and write a card file that --gpu takes anywhere."""

import argparse
import contextlib
import os

from gputwin import __version__, _disk, _system
from gputwin._cli.options import Parser, UsageError
from gputwin._drivers.virtual.card_names import find_card, find_listed


def describe(parser: Parser) -> None:
    parser.add_argument("file", metavar="CARD.toml", help="the card file to write")
    parser.epilog = (
        "This takes about a minute, on the first GPU that CUDA_VISIBLE_DEVICES leaves. It replaces "
        "an earlier card file, and no other kind of file."
    )


def execute(options: argparse.Namespace) -> int:
    from gputwin._drivers.virtual import card_file
    from gputwin._drivers.virtual.card_file import spell
    from gputwin._pytorch import calibration as gpu
    from gputwin._reports import console
    from gputwin._timing.calibration import calibrate

    path = os.path.expanduser(options.file)
    _check_destination(path)
    facts, remarks = gpu.describe_gpu()
    with contextlib.suppress(ValueError):  # A listed card also tells the power limit and the links.
        facts = {"like": find_listed(str(facts["name"])).id, **facts}
    facts = {**facts, "measured": not gpu.is_virtual()}
    try:
        card = card_file.parse(spell(facts, {}), os.path.basename(path), find_listed)
    except ValueError as error:
        raise _system.SetupError(f"the GPU describes itself oddly: {error}") from None
    with console.status() as announce:
        result = calibrate(card, gpu.measure(announce))
    if gpu.is_virtual():
        remarks.append("This is no measurement: the GPU was virtual, with gputwin's own times.")
    summary = f"The model is within {result.error:.1%} of the kernels that were timed, on average."
    comments = f"Written by gputwin calibrate {__version__}.", summary, *remarks
    _check_destination(path)
    try:
        _disk.write_atomically(path, spell(facts, result.numbers, comments).encode())
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
    print(f"Wrote {path} for {card.name}.", summary, *remarks, sep="\n")
    print(f"Use it with: gputwin fit --gpu {path} train.py")
    return 0


def _check_destination(path: str) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not path.lower().endswith(".toml"):
        raise UsageError(f"a card file's name ends in .toml, and {path!r} does not")
    if not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise UsageError(f"{path} cannot be written: its folder is missing or read-only")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path) or not os.access(path, os.W_OK):
        raise UsageError(f"{path} is read-only or not a plain file, so it stays as it is")
    try:
        if os.path.getsize(path):
            find_card(path)
    except ValueError as error:
        raise UsageError(
            f"{path} exists and is not a card file, so it stays as it is: {error}"
        ) from None

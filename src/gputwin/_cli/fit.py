"""Tell which cards a program fits and how long a step takes on each, by dry runs of it."""

import argparse
import os
import re
import sys

from gputwin._analysis import fit
from gputwin._cli import outputs, prices, trial_options
from gputwin._cli.options import Parser, UsageError, machine_of
from gputwin._drivers.virtual.machine import Card, cards, find_card

_SEARCH = re.compile(r"\s*(\w+)\s*=\s*(\d{1,18})\s*:\s*(\d{1,18})\s*")


def describe(parser: Parser) -> None:
    trial_options.describe(parser)
    outputs.describe(parser)
    parser.add_argument(
        "--search",
        metavar="NAME=LOW:HIGH",
        help="find the largest value for {NAME} in the arguments that fits the chosen card",
    )
    parser.add_argument(
        "--cards",
        metavar="ID,...",
        help="judge only these cards; the largest is the chosen one, unless --gpu names another",
    )
    parser.add_pairs(
        "--price",
        "ID=PER_HOUR",
        "what one such GPU costs you for an hour, to find the cheapest card that fits",
    )
    parser.set_defaults(dry=True, trace=None, time=False)
    parser.epilog = "Exits 1 if the program does not fit the card that --gpu chooses."


def execute(options: argparse.Namespace) -> int:
    from gputwin._cli.fit_runs import Failed, dry_runs
    from gputwin._cli.fit_table import find
    from gputwin._reports import console, terminal

    listed, priced = _listed_cards(options.cards), prices.parse(options.price)
    if listed and options.gpu is None and not os.environ.get("GPUTWIN_GPU"):
        options.gpu = max(listed, key=lambda card: card.memory).id
    machine, paths = machine_of(options), outputs.checked_paths(options, options.program)
    _refuse_shared_ids(machine.card, *listed, *priced)
    trial_options.check_program(options)
    search = _search(options)
    try:
        with console.status() as announce:
            others = *(listed or cards().values()), *priced
            with dry_runs(options, machine, search, announce) as runs:
                result = find(runs, machine.card, search, others)
    except Failed as failure:
        result = failure.result
        sys.stderr.write(failure.output)
    except KeyboardInterrupt:
        print("gputwin: interrupted, so there is no verdict", file=sys.stderr)
        raise
    if result.report.fit:
        by_id = {card.id: price for card, price in priced.items()}
        result.report.fit.add_costs(by_id, options.world_size or machine.gpus)
    written = outputs.write(paths, result.report, result.evidence)
    terminal.show(result.report)
    return result.report.exit_code or (0 if written else 2)


def _listed_cards(text: str | None) -> list[Card]:
    names = [name for name in (text or "").split(",") if name.strip()]
    if text is not None and not names:
        raise UsageError("--cards takes names with commas between them, as in t4,a100,h100")
    try:
        return list(map(find_card, names))
    except ValueError as error:
        raise UsageError(str(error)) from None


def _refuse_shared_ids(*named: Card) -> None:
    paths: dict[str, str] = {}
    for card in named:
        if paths.setdefault(card.id, card.path) != card.path:
            raise UsageError(f"{paths[card.id]} and {card.path} need different names for the table")


def _search(options: argparse.Namespace) -> fit.Search | None:
    if options.search is None:
        return None
    match = _SEARCH.fullmatch(options.search)
    if not match or int(match[2]) > int(match[3]):
        raise UsageError(f"--search takes NAME=LOW:HIGH, as in batch=1:512, not {options.search!r}")
    if not any(f"{{{match[1]}}}" in word for word in options.program[1:]):
        raise UsageError(f"--search needs {{{match[1]}}} among the program's arguments")
    return fit.Search(match[1], int(match[2]), int(match[3]), None)

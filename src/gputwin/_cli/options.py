"""Parsing that commands share."""

import argparse
import os
from typing import Any, NoReturn

from gputwin._drivers.virtual.machine import Machine


class UsageError(Exception):
    """One line that names what is wrong with the command."""


class Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)
        self._takes_program = False

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def add_program(self) -> None:
        self._takes_program = True
        self.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | -c CODE) [ARGS...]"

    def add_card(self, default: str) -> None:
        add = self.add_argument
        add("--gpu", metavar="ID", help=f"a card that `gputwin gpus` lists (default {default})")
        add("--memory", metavar="SIZE", help="its total memory, in bytes or as in 24GiB")
        add("--overhead", metavar="SIZE", help="the share of that which the CUDA context takes")

    def parse_with_program(self, words: list[str]) -> argparse.Namespace:
        """As with `python`, all that follows the program's name is the program's."""
        if not self._takes_program:
            return self.parse_args(words)
        end = 0
        while (
            end < len(words)
            and words[end] != "--"
            and (words[end] == "-h" or words[end].startswith("--"))
        ):
            action = self._option_string_actions.get(words[end])
            end += 2 if action and action.nargs != 0 else 1
        options = self.parse_args(words[:end])
        options.program = _program(
            words[end + 1 :] if words[end : end + 1] == ["--"] else words[end:]
        )
        return options


def _program(words: list[str]) -> list[str]:
    if not words:
        raise UsageError("name a program: a script, -m MODULE or -c CODE")
    first = words[0]
    if first in ("-m", "-c") and len(words) == 1:
        raise UsageError(f"{first} needs {'a module' if first == '-m' else 'some code'} after it")
    if first.startswith("-"):
        if first != "-" and first[1] not in "mc":
            raise UsageError(
                f"unknown option {first}; Python's own can be given as PYTHON* variables"
            )
    elif not os.path.exists(first):
        hint = (
            ": leave out the interpreter" if first.startswith("python") and len(words) > 1 else ""
        )
        raise UsageError(f"there is no script {first!r}{hint}")
    return words


def count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 1 << 31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def machine_of(options: argparse.Namespace) -> Machine:
    try:
        return Machine.from_environment(options.gpu, options.gpus, options.memory, options.overhead)
    except ValueError as error:
        raise UsageError(str(error)) from None

"""What the words after gputwin's options start: a Python program, or any other command."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Container

from gputwin._cli.options import UsageError

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_MOST_SOURCE = 1 << 20  # Bytes of a script that are searched for an option's name.


def search_path() -> str:
    """torchrun and the like are found even if gputwin's environment has not been activated."""
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    own = os.path.dirname(sys.executable)
    return os.pathsep.join(folders if own in folders else [*folders, own])


def command_for(words: list[str]) -> list[str]:
    """Raises UsageError if there is nothing of that name to start."""
    if not words:
        raise UsageError("name a program: a script, -m MODULE, -c CODE or a command")
    first, *rest = words
    if first in ("-m", "-c") and not rest:
        raise UsageError(f"{first} needs {'a module' if first == '-m' else 'some code'} after it")
    if first.startswith("-"):
        if first != "-" and first[1] not in "mc":
            raise UsageError(
                f"unknown option {first}; to give it to Python, put `python` before it"
            )
        return [sys.executable, *words]
    is_folder = os.path.isdir(first)
    if os.path.exists(first) and not is_folder:
        return [*_start_file(first), *rest]
    if _ASSIGNMENT.match(first) and rest:
        return ["env", first, *command_for(rest)]
    has_main = os.path.exists(os.path.join(first, "__main__.py"))
    if not has_main and (found := shutil.which(first, path=search_path())):
        return [found, *rest]
    if is_folder:
        return [sys.executable, *words]
    if " " in first and not rest:
        raise UsageError(
            f"there is no script {first!r}; if that is a command, leave out the quotes"
        )
    raise UsageError(f"there is no script {first!r}, and no command of that name")


def _start_file(path: str) -> list[str]:
    head = _head(path, 256)
    line = os.fsdecode(head.partition(b"\n")[0]).strip()
    if path.endswith(".ipynb"):
        raise UsageError(f"{path} is a notebook: put `%load_ext gputwin` in its first cell")
    if head.startswith(b"\x7fELF"):
        return [os.path.join(os.curdir, path)]
    if path.endswith(".py") or (line.startswith("#!") and "python" in line):
        return [sys.executable, path]
    if line.startswith("#!"):
        return [*line[2:].split(None, 1), path]  # As the kernel would, were the file executable.
    return ["bash" if path.endswith((".sh", ".bash")) else sys.executable, path]


def _head(path: str, size: int) -> bytes:
    if not os.path.isfile(path):  # Reading a pipe would take the bytes from the program.
        return b""
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""


def misplaced_option(words: list[str], options: Container[str]) -> str | None:
    """A hint, if one of gputwin's `options` comes after a script that does not seem to know it."""
    given = [word.partition("=")[0] for word in words[1:]]
    if not (suspects := [name for name in given if name in options]):
        return None
    sources = b"".join(_head(word, _MOST_SOURCE) for word in words if word.endswith((".py", ".sh")))
    for name in suspects:
        if name.encode() not in sources:
            program = shlex.join(words[:2] if words[0] == "-m" else words[:1])
            return (
                f"{name} comes after {program}, so the program gets it. gputwin's options go first"
            )
    return None

"""One device's history, whether from a snapshot or from a journal."""

import dataclasses
import glob
import json
import sys
from collections.abc import Iterator

from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.behaviour import Behaviour
from gputwin._runtime.allocator.events import Row
from gputwin._runtime.allocator.settings import Settings
from gputwin._runtime.allocator.stacks import Frame


@dataclasses.dataclass
class Trace:
    rows: list[Row]
    start: int  # The rows before this one describe what existed when the recording began.
    stacks: list[list[Frame]]  # Number 0 is the unknown stack.
    settings: str
    is_excerpt: bool = False
    warm: bool = False  # A snapshot whose history began with memory in use.
    settings_known: bool = True  # Otherwise `settings` are assumed.
    most_steps: int = sys.maxsize  # Of one replay. See `replay.TooCostly`.


def parse_settings(text: str) -> Settings:
    """Raises ValueError with PyTorch's complaint."""
    settings = Settings(Behaviour(missing_settings=frozenset()))  # It may be of any release.
    try:
        settings.update(text, "CUDA")
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return settings


def read_stacks(path: str) -> list[list[Frame]]:
    try:
        with open(path) as lines:
            stacks = (json.loads(line) for line in lines if line.endswith("\n"))
            return [[], *([tuple(frame) for frame in stack] for stack in stacks)]
    except FileNotFoundError:
        return [[]]


def read_journal(prefix: str, stacks: list[list[Frame]], settings: str) -> Iterator[Trace]:
    """The parts that were kept, in order. The process may have died, or may still be writing."""
    paths = sorted(glob.glob(f"{glob.escape(prefix)}.*.events"))
    for path in paths:
        try:
            with open(path, "rb") as file:
                data = file.read()
        except FileNotFoundError:
            continue
        rows: list[Row] = []
        start = 0
        for row in events.ROW.iter_unpack(data[: len(data) - len(data) % events.ROW.size]):
            if not row[0] or row[5] >= len(stacks):
                break
            if row[0] == events.START:
                start = len(rows)
            else:
                rows.append(row)
        if rows:
            yield Trace(rows, start, stacks, settings, len(paths) > 1)

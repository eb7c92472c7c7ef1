"""One device's history, whether from a snapshot or from a journal."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import NamedTuple

from gputwin._runtime.allocator.behaviour import Behaviour
from gputwin._runtime.allocator.events import Row
from gputwin._runtime.allocator.settings import Settings
from gputwin._runtime.allocator.stacks import Frame
from gputwin._runtime.labels import Activity, Labels


class Mark(NamedTuple):
    """From this row on, the program was in this phase of this step."""

    row: int
    activity: Activity
    step: int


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
    # Only a journal has the rest. There is a context and a serial number for each allocation.
    contexts: Sequence[int] = ()
    serials: Sequence[int] = ()
    failed_contexts: dict[int, int] = dataclasses.field(default_factory=dict)  # By row.
    marks: Sequence[Mark] = ()
    labels: Labels = dataclasses.field(default_factory=Labels)


def parse_settings(text: str) -> Settings:
    """Raises ValueError with PyTorch's complaint."""
    settings = Settings(Behaviour(missing_settings=frozenset()))  # It may be of any release.
    try:
        settings.update(text, "CUDA")
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return settings

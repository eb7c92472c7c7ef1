"""The words for a history's blocks: lines, stacks, modules and tensors, each stored once."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

from gputwin._analysis.explanation import Block, Holder, Line
from gputwin._analysis.origins import Category
from gputwin._checks.findings import source_line
from gputwin._reports import wording
from gputwin._reports.page.packing import Column
from gputwin._runtime.allocator.stacks import Frame
from gputwin._runtime.places import python_frames

_MOST_FRAMES = 40
_MODULE_CALL = "_call_impl", "_wrapped_call_impl"
_TEXTS = "module", "type", "operator"
_Value = TypeVar("_Value", bound=Hashable)
# As they are stacked, with the steadiest at the bottom.
_STEADY = Category.BEFORE_RECORDING, Category.PARAMETERS, Category.OPTIMIZER_STATE
CATEGORIES = list(dict.fromkeys([*_STEADY, *Category]))

# All that blocks can have in common: a description, a stack, and whether they predate a recording.
Kind = tuple[Block, int, bool]


class Numbering(dict[_Value, int]):
    """Gives each new key the next number."""

    def __missing__(self, key: _Value) -> int:
        self[key] = number = len(self)
        return number


def store(
    kinds: Iterable[Kind], stacks: list[list[Frame]], quote_source: bool
) -> tuple[dict[str, object], dict[str, Column]]:
    """Tables of words, and for each field of a kind a column of indexes into one of them."""
    lines: Numbering[tuple[Frame | None, bool]] = Numbering()
    used: Numbering[int] = Numbering()
    texts: dict[str, Numbering[str | None]] = {name: Numbering() for name in _TEXTS}
    fields: dict[str, list[int]] = {name: [] for name in ("category", "line", "stack", *_TEXTS)}
    for block, stack, early in kinds:
        fields["category"].append(CATEGORIES.index(block.category))
        fields["line"].append(lines[block.line, early])
        fields["stack"].append(used[stack])
        typed = None if block.shape is None else f"{block.dtype}{list(block.shape)}"
        for name, text in zip(_TEXTS, (block.module, typed, block.operator), strict=True):
            fields[name].append(texts[name][text])
    frames = [[lines[frame, False] for frame in _worth_showing(stacks[stack])] for stack in used]
    tables: dict[str, object] = {
        "category": [(category, wording.name(category)) for category in CATEGORIES],
        "line": [_line(frame, early, quote_source) for frame, early in lines],
        "stack": frames,
        **{name: [text and wording.printable(text) for text in texts[name]] for name in _TEXTS},
    }
    return tables, {f"kind.{name}": Column(own, deltas=True) for name, own in fields.items()}


def _worth_showing(stack: list[Frame]) -> list[Frame]:
    return [frame for frame in python_frames(stack) if frame[2] not in _MODULE_CALL][:_MOST_FRAMES]


def _line(frame: Frame | None, early: bool, quote_source: bool) -> tuple[str, str]:
    line = Line.of(frame)
    if quote_source and line.file:
        line.code = source_line(line.file, line.line)
    return wording.holder_place(Holder(line, Category.UNKNOWN, 0, 0, early)), wording.detail(line)

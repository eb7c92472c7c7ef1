"""What the numbers in a journal stand for, and what was found to hold each block.

A process appends to one file of JSON lines, and a later line overrides an earlier one. The file is
apart from the journal because a block may be identified long after its part of that has ended.
"""

import contextlib
import dataclasses
import enum
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from gputwin import _disk


class Activity(enum.IntEnum):
    """What the program was doing. `native/python/attribution.h` has the same numbers."""

    NONE = 0
    FORWARD = 1
    BACKWARD = 2
    OPTIMIZER = 3


class Context(NamedTuple):
    """Of one allocation. The numbers are 0 where nothing is known."""

    module: int
    tensor: int
    activity: Activity
    records_graph: bool  # Autograd created a node for the call.

    @classmethod
    def unpack(cls, bits: int) -> "Context":
        return cls(bits >> 24, bits >> 3 & (1 << 21) - 1, Activity(bits & 3), bool(bits & 4))


class Role(enum.IntEnum):
    PARAMETER = 0
    GRADIENT = 1
    OPTIMIZER_STATE = 2


class ModuleLabel(NamedTuple):
    root: int  # The number of its top-level model.
    path: str  # Within that, and so empty for the model itself.
    kind: str  # The name of its class.


class TensorLabel(NamedTuple):
    operator: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None


class BlockLabel(NamedTuple):
    role: Role
    modules: list[int]  # Several for a flat buffer, and none for a tensor outside any module.


@dataclasses.dataclass
class Labels:
    modules: dict[int, ModuleLabel] = dataclasses.field(default_factory=dict)
    tensors: dict[int, TensorLabel] = dataclasses.field(default_factory=dict)
    blocks: dict[int, BlockLabel] = dataclasses.field(default_factory=dict)  # By serial number.


class LabelFile:
    def __init__(self, path: str | None) -> None:
        self._descriptor: int | None = None
        if path is not None:
            with contextlib.suppress(OSError):
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def add_modules(self, modules: dict[int, ModuleLabel]) -> None:
        self._write("modules", list(modules.items()))

    def add_blocks(self, blocks: dict[int, BlockLabel]) -> None:
        self._write("blocks", list(blocks.items()))

    def add_tensor(self, number: int, tensor: TensorLabel) -> None:
        self._write("tensors", [(number, tensor)])

    def name_operator(self, tensor: int, name: str) -> None:
        self._write("operators", [(tensor, name)])

    def _write(self, table: str, entries: Sequence[tuple[int, object]]) -> None:
        if entries and self._descriptor is not None:
            line = json.dumps([table, entries]).encode() + b"\n"
            try:
                whole = os.write(self._descriptor, line) == len(line)
            except OSError:
                whole = False
            if not whole:  # The disk is full, which the launcher reports.
                self._descriptor = None


def read_labels(path: str) -> Labels:
    labels = Labels()
    for table, entries in _disk.read_json_lines(path):
        for number, value in entries:
            if table == "modules":
                labels.modules[number] = ModuleLabel(*value)
            elif table == "blocks":
                # FSDP takes a shard out of its module while that runs, but it still belongs.
                if value[1] or number not in labels.blocks:
                    labels.blocks[number] = BlockLabel(Role(value[0]), value[1])
            elif table == "tensors":
                operator, shape, dtype = value
                shape = None if shape is None else tuple(shape)
                labels.tensors[number] = TensorLabel(operator, shape, dtype)
            else:
                labels.tensors[number] = labels.tensors[number]._replace(operator=value)
    return labels

"""Triton's IR (TTIR), read from MLIR's generic syntax, which is the same for every operation."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

POINTER = "ptr"

_TYPE = re.compile(r"(?:tensor<((?:\d+x)*))?(?:!tt\.ptr<(\w+)[^>]*>|([\w!.]+))>?")
_OPERATION = re.compile(r'(?:(%.*?) = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_ATTRIBUTE = re.compile(r'(\w+) = ("[^"]*"|@"[^"]*"|array<[^>]*>|dense<[^>]*>|[^,} ]+)')
_SIGNATURE = re.compile(r'((?:"[^"]*"|[^"])*?) : \([^()]*\) -> (\([^()]*\)|\S+)(?: loc\((.*)\))?$')
_ARGUMENT = re.compile(r"(%[^\s:]+): (tensor<\S+?>+|!tt\.ptr<[^>]*>|[\w!.]+)")
_PLACE = re.compile(r'"([^"]*)":(\d+):\d+|(#loc\d*)')


class Unsupported(Exception):
    """Names what a kernel uses that cannot be computed on the host."""


class Type(NamedTuple):
    element: str  # As MLIR spells it, such as i1 or bf16, or POINTER.
    shape: tuple[int, ...] = ()
    pointee: str = ""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False)
class Value:
    type: Type


@dataclasses.dataclass(eq=False)
class Block:
    label: str
    arguments: list[Value]
    operations: list["Operation"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Operation:
    name: str
    operands: list[Value]
    successors: list[str]
    attributes: dict[str, str]
    results: list[Value] = dataclasses.field(default_factory=list)
    regions: list[list[Block]] = dataclasses.field(default_factory=list)
    location: str = ""

    def integer(self, name: str) -> int:
        return int(self.attributes[name])

    def integers(self, name: str) -> list[int]:
        return [int(n) for n in re.findall(r"-?\d+", self.attributes[name].partition(":")[2])]

    def text(self, name: str) -> str:
        return _unescape(self.attributes[name].lstrip("@").strip('"'))

    def branches(self) -> list[tuple[str, list[Value]]]:
        """Of `cf.br` and `cf.cond_br`: each successor, with the values that it is passed."""
        if len(self.successors) == 1:
            return [(self.successors[0], self.operands)]
        split = 1 + self.integers("operandSegmentSizes")[1]
        passed = self.operands[1:split], self.operands[split:]
        return list(zip(self.successors, passed, strict=True))

    def walk(self) -> Iterator["Operation"]:
        yield self
        for block in (block for region in self.regions for block in region):
            for operation in block.operations:
                yield from operation.walk()


class Module:
    def __init__(self, text: str) -> None:
        lines = [line.strip() for line in text.splitlines()]
        aliases = (line.partition(" = ") for line in lines if line.startswith("#"))
        self._locations = {name: location for name, _, location in aliases}
        self._lines = iter(line for line in lines if line and not line.startswith("#"))
        self._values: dict[str, Value] = {}
        functions = self._operation(next(self._lines)).regions[0][0].operations
        self.functions = {function.text("sym_name"): function for function in functions}
        self.kernel = next(
            f for f in functions if f.attributes.get("sym_visibility", '"public"') == '"public"'
        )

    def place(self, operation: Operation) -> tuple[str, int]:
        """The file and line of the kernel's own source, rather than of `triton.language`."""
        places = list(self._places(operation.location))
        own = (place for place in places if "/triton/language/" not in place[0])
        return next(own, places[0] if places else ("<unknown>", 0))

    def _places(self, location: str) -> Iterator[tuple[str, int]]:
        for file, line, alias in _PLACE.findall(location):
            if alias:
                yield from self._places(self._locations[alias])
            else:
                yield _unescape(file), int(line)

    def _operation(self, line: str) -> Operation:
        if not (match := _OPERATION.fullmatch(line)):
            raise Unsupported(f"the IR {line[:80]!r}")
        names, name, operands, successors, rest = match.groups("")
        used = [self._values[operand] for operand in _split(operands)]
        operation = Operation(name, used, _split(successors), {})
        head = rest
        while rest.endswith("{"):
            region, rest = self._region()
            operation.regions.append(region)
        if not (signature := _SIGNATURE.match(rest)):
            raise Unsupported(f"the IR {rest[:80]!r}")
        attributes = signature[1] + (head if operation.regions else "")
        operation.attributes = dict(_ATTRIBUTE.findall(attributes))
        operation.results = [Value(_type(match)) for match in _TYPE.finditer(signature[2])]
        operation.location = signature[3] or ""
        self._values.update(zip(_result_names(names), operation.results, strict=True))
        return operation

    def _region(self) -> tuple[list[Block], str]:
        """Its blocks, and the line that closes it."""
        blocks: list[Block] = []
        while not (line := next(self._lines)).startswith("}"):
            if line.startswith("^"):
                named = {name: _parse_value(kind) for name, kind in _ARGUMENT.findall(line)}
                self._values.update(named)
                blocks.append(Block(re.split("[(:]", line)[0], list(named.values())))
            else:
                blocks = blocks or [Block("^bb0", [])]
                blocks[-1].operations.append(self._operation(line))
        return blocks, line


def _split(text: str) -> list[str]:
    return text.split(", ") if text else []


def _result_names(text: str) -> Iterator[str]:
    for name, _, count in (part.partition(":") for part in _split(text)):
        yield from (f"{name}#{n}" for n in range(int(count))) if count else [name]


def _parse_value(kind: str) -> Value:
    return Value(_type(next(_TYPE.finditer(kind))))


def _type(match: re.Match[str]) -> Type:
    shape, pointee, element = match.groups("")
    return Type(element or POINTER, tuple(map(int, shape.split("x")[:-1])), pointee)


def _unescape(text: str) -> str:
    """MLIR writes quotes, control characters and the bytes of UTF-8 as two hex digits."""
    data = re.sub(
        rb"\\(\\|[0-9A-F]{2})",
        lambda code: b"\\" if code[1] == b"\\" else bytes([int(code[1], 16)]),
        text.encode(),
    )
    return data.decode(errors="replace")

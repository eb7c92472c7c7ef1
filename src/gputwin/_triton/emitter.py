"""Writing a C function over block tensors: fusing elementwise work, and laying out the arrays.

Elementwise operations on one shape share a loop, which stays open until something needs one of its
results as an array. Only such results are stored. Broadcasts and other views are never stored: they
change the index at which their source is read.
"""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator

from gputwin._triton import dtypes
from gputwin._triton.ir import Type
from gputwin._units import round_up

Index = tuple[str, ...]
_ARRAY = re.compile(r"\ba\d+\b")
_CACHE_LINE = 64


@dataclasses.dataclass(eq=False)
class _Loop:
    shape: tuple[int, ...]
    body: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return nested_loops(self.shape, "\n".join(self.body), independent=True)


@dataclasses.dataclass(eq=False)
class Variable:
    """A scalar by its `name`, an `array`, an element of a `loop` by its `name`, or a `view`."""

    type: Type
    name: str = ""
    array: str = ""
    loop: _Loop | None = None
    view: Callable[[Index], str] | None = None


def index_of(shape: tuple[int, ...]) -> Index:
    return tuple("0" if size == 1 else f"i{dim}" for dim, size in enumerate(shape))


def offset(shape: tuple[int, ...], index: Index) -> str:
    terms, stride = [], 1
    for size, position in zip(reversed(shape), reversed(index), strict=True):
        if size > 1:
            terms.append(f"({position}) * {stride}")
        stride *= size
    return " + ".join(reversed(terms)) or "0"


def nested_loops(shape: tuple[int, ...], body: str, independent: bool = False) -> str:
    """Over `index_of(shape)`."""
    heads = [f"for (long i{d} = 0; i{d} < {n}; ++i{d})" for d, n in enumerate(shape) if n > 1]
    if heads and independent:
        heads.insert(-1, "INDEPENDENT")
    return f"{' '.join(heads)} {{\n{body}\n}}"


class Emitter:
    def __init__(self) -> None:
        self._statements: list[str | _Loop] = []
        self._open: dict[tuple[int, ...], _Loop] = {}
        self._arrays: dict[str, Type] = {}
        self._repeated: list[range] = []  # Statements that run more than once, inner loops first.
        self._numbers = itertools.count()

    def fresh_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def statement(self, text: str) -> None:
        """It goes before the open loops, which have no effects and so may run later."""
        self._statements.append(text)

    def control(self, text: str) -> None:
        """A jump, a label or a brace, which no loop may be moved across."""
        self.close_loops()
        self.statement(text)

    @contextlib.contextmanager
    def repeating(self, head: str) -> Iterator[None]:
        self.control(head + " {")
        start = len(self._statements) - 1
        yield
        self.control("}")
        self._repeated.append(range(start, len(self._statements)))

    def close_loops(self) -> None:
        self._statements += self._open.values()
        self._open.clear()

    def declare(self, type: Type) -> Variable:
        """With no value yet."""
        if not type.shape:
            self.statement(f"{dtypes.c_type(type.element)} {(name := self.fresh_name('v'))};")
            return Variable(type, name)
        return Variable(type, array=self.new_array(type))

    def new_array(self, type: Type) -> str:
        self._arrays[name := self.fresh_name("a")] = type
        return name

    def compute(self, type: Type, operands: list[Variable], build: Callable[..., str]) -> Variable:
        """An elementwise result. `build` makes its expression of those of the operands."""
        name, index = self.fresh_name("v"), index_of(type.shape)
        for operand in operands:  # A view may close the loop that another operand is in.
            if operand.view:
                operand.view(index)
        elements = [self._element_in_loop(operand, index) for operand in operands]
        text = f"const {dtypes.c_type(type.element)} {name} = {build(*elements)};"
        if not type.shape:
            self.statement(text)
            return Variable(type, name)
        loop = self._open.setdefault(type.shape, _Loop(type.shape))
        loop.body.append(text)
        return Variable(type, name, loop=loop)

    def element(self, variable: Variable, index: Index) -> str:
        """For use outside the variable's own loop."""
        if variable.view:
            return variable.view(index)
        if not variable.type.shape:
            return variable.name
        return f"{self.array(variable)}[{offset(variable.type.shape, index)}]"

    def array(self, variable: Variable) -> str:
        """A pointer to its elements in row-major order, ready for the next statement."""
        shape = variable.type.shape
        if not shape:
            return f"(({dtypes.c_type(variable.type.element)}[]){{{variable.name}}})"
        if variable.view:
            return self.array(self.compute(variable.type, [variable], lambda element: element))
        if loop := variable.loop:
            if not variable.array:
                variable.array = self.new_array(variable.type)
                place = offset(shape, index_of(shape))
                loop.body.append(f"{variable.array}[{place}] = {variable.name};")
            if self._open.get(shape) is loop:
                self._statements.append(self._open.pop(shape))
        return variable.array

    def assign(self, targets: list[Variable], sources: list[Variable]) -> None:
        """All at once, since a source may be one of the targets, or a view of one."""
        pairs = [(t, s) for t, s in zip(targets, sources, strict=True) if t is not s]
        copies = [self.compute(source.type, [source], lambda x: x) for _, source in pairs]
        arrays = [self.array(copy) if copy.type.shape else "" for copy in copies]
        self.close_loops()
        for (target, _), copy, array in zip(pairs, copies, arrays, strict=True):
            if array:
                self.statement(f"memcpy({target.array}, {array}, {_bytes(target.type)});")
            else:
                self.statement(f"{target.name} = {copy.name};")

    def finish(self) -> tuple[str, int]:
        """The function's body, and the bytes of `scratch` that its arrays take."""
        self.close_loops()
        lines = list(map(str, self._statements))
        offsets, size = self._lay_out(lines)
        declarations = [
            f"{dtypes.c_type(self._arrays[name].element)} *const {name} = (void *)(scratch + {at});"
            for name, at in offsets.items()
        ]
        return "\n".join(declarations + lines), size

    def _element_in_loop(self, variable: Variable, index: Index) -> str:
        if variable.loop and self._open.get(variable.type.shape) is variable.loop:
            return variable.name
        return self.element(variable, index)

    def _lay_out(self, lines: list[str]) -> tuple[dict[str, int], int]:
        """Arrays that are not alive together share memory, so that a program stays in the cache."""
        lives: dict[str, list[int]] = {}
        for number, line in enumerate(lines):
            for name in _ARRAY.findall(line):
                lives.setdefault(name, [number, number])[1] = number
        for loop, life in itertools.product(self._repeated, lives.values()):
            if life[0] < loop.start and life[1] in loop:
                life[1] = loop.stop
        offsets: dict[str, int] = {}
        slots: list[tuple[int, int, int]] = []  # Each with its offset, size and last use.
        end = 0
        for name, (first, last) in lives.items():
            size = round_up(_bytes(self._arrays[name]), _CACHE_LINE)
            if free := [slot for slot in slots if slot[1] == size and slot[2] < first]:
                slots.remove(free[-1])
                offsets[name] = free[-1][0]
            else:  # The gap keeps arrays of a power of two from meeting in the cache.
                offsets[name], end = end, end + size + _CACHE_LINE
            slots.append((offsets[name], size, last))
        return offsets, end


def _bytes(type: Type) -> int:
    return type.size * dtypes.bits(dtypes.held_as(type.element)) // 8

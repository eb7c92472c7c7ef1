"""The language of the rules. `native/scratch.h` plays what they write."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.rules import RULES

F = TypeVar("F", bound=Callable[..., None])
_MOST_RESULTS = 10


class Script:
    """Results that a rule does not place come after its last step. Then all is dropped."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, int]] = []
        self._held: list[int] = []
        self._taken = 0

    def take(self, size: int) -> int:
        self.steps.append((BRIDGE.native.Step.TAKE, size))
        self._held.append(self._taken)
        self._taken += 1
        return self._taken - 1

    def take_all(self, *sizes: int) -> list[int]:
        return [self.take(size) for size in sizes]

    def drop(self, *blocks: int) -> None:
        for block in blocks:
            self.steps.append((BRIDGE.native.Step.DROP, block))
            self._held.remove(block)

    def briefly(self, *sizes: int) -> None:
        self.drop(*reversed(self.take_all(*sizes)))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        first = self._taken
        yield
        self.drop(*(block for block in self._held[::-1] if block >= first))

    def contiguous(self, *tensors: object, like: Any = torch.contiguous_format) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not tensor.is_contiguous(memory_format=like):
                self.take(tensor.nbytes)

    def results(self, *indices: int) -> None:
        self.steps += [(BRIDGE.native.Step.RESULT, n) for n in indices or range(_MOST_RESULTS)]

    def on_host(self, *indices: int) -> None:
        self.steps += [(BRIDGE.native.Step.ON_HOST, index) for index in indices]

    def blas(self) -> None:
        self.steps.append((BRIDGE.native.Step.BLAS, 0))


def footprint(*names: str) -> Callable[[F], F]:
    """A rule gets a `Script`, and then the operator's arguments, whose values it must not read."""

    def register(rule: F) -> F:
        def write(*arguments: Any) -> list[tuple[Any, int]]:
            script = Script()
            try:
                with script.scope():
                    rule(script, *arguments)
                    script.results()
            except (IndexError, ValueError, ZeroDivisionError):
                return []  # The call is wrong, which its kernel will say, or it has nothing to do.
            return script.steps

        for name in names:
            RULES[name].footprint = write
        return rule

    return register


def copying(positions: list[int], *names: str, before_results: bool = False) -> None:
    """The rule of kernels that only make these of their arguments contiguous, in this order."""

    @footprint(*names)
    def rule(script: Script, *arguments: object) -> None:
        if not before_results:
            script.results()
        script.contiguous(*(arguments[position] for position in positions))


def accumulator(dtype: torch.dtype) -> int:
    """The bytes in which kernels add up a type."""
    return (
        max(dtype.itemsize, 8 if dtype.is_complex else 4)
        if dtype.is_floating_point or dtype.is_complex
        else 8
    )


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)

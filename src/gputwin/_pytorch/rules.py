"""Where kernels and checks written in Python announce which operators they are for.

A name with an overload, as in "mm.dtype" or "median.default", means that operator alone. A bare
name means all of its overloads. Functions get the operator's arguments by position, `out=` last.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

# The bridge tests these itself, which spares most calls the way into Python.
When = Literal["ALWAYS", "HALF", "DETERMINISTIC", "TF32"]

HALF_TYPES = torch.float16, torch.bfloat16


@dataclasses.dataclass
class Rule:
    kernel: Callable[..., Any] | None = None
    kernel_when: When = "ALWAYS"
    on_device: bool = False
    footprint: Callable[..., Any] | None = None
    checks: list[tuple[When, Callable[..., None]]] = dataclasses.field(default_factory=list)
    widened: list[torch.dtype] = dataclasses.field(default_factory=list)


class Rules(collections.defaultdict[str, Rule]):
    def lookup(self, name: str) -> Rule:
        general = self.get(name.partition(".")[0]) or _NO_RULE
        exact = self.get(name if "." in name else f"{name}.default")
        if exact is None:
            return general
        chosen = exact if exact.kernel else general
        widened = exact.widened if exact.kernel else general.widened + exact.widened
        checks, footprint = general.checks + exact.checks, exact.footprint or general.footprint
        return dataclasses.replace(chosen, checks=checks, widened=widened, footprint=footprint)


RULES = Rules(Rule)
_NO_RULE = Rule()


def kernel(*names: str, when: When = "ALWAYS", on_device: bool = False) -> Callable[[F], F]:
    """Stand in for a CUDA kernel. The function gets host aliases, unless it is `on_device`.

    What it returns is copied to the device, strides and all. Its temporaries stay on the host.
    """

    def register(function: F) -> F:
        for name in names:
            rule = RULES[name]
            rule.kernel, rule.kernel_when, rule.on_device = function, when, on_device
        return function

    return register


def check(*names: str, when: When = "ALWAYS") -> Callable[[F], F]:
    """Look at the device's tensors before the kernel runs, to refuse them or note a caveat."""

    def register(function: F) -> F:
        for name in names:
            RULES[name].checks.append((when, function))
        return function

    return register


def widen(*names: str, dtypes: Iterable[torch.dtype] = HALF_TYPES) -> None:
    """Compute in float32 when the inputs have one of these types, and round the results."""
    for name in names:
        RULES[name].widened = list(dtypes)


def require(holds: object, message: str) -> None:
    if not holds:
        raise RuntimeError(message)

"""Declaring what is known of a family of operators.

Operators are named as in `native_functions.yaml`. "mm.dtype" and "mm.default" are one overload,
"mm" is all of them, and "_foreach_*" is all operators that begin so. A fact declared for one
overload overrides the same fact declared more widely. `binding.py` says how a function gets its
arguments; `rename` maps its parameters to the schema's names where those differ.
"""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.rules import passes
from gputwin._pytorch.ops.rules.binding import ContiguousCopies, Operator, Outs, Unbound
from gputwin._pytorch.ops.rules.dtypes import HALF_TYPES
from gputwin._pytorch.ops.rules.scratch import Scratch
from gputwin._pytorch.ops.rules.target import Target

# `native/dispatch/spec.h` and its neighbours explain these.
Arithmetic = native.Arithmetic
HostAccess = native.HostAccess
Indexing = native.Indexing
Primitive = native.Primitive
Route = native.Route
Touch = native.Touch
When = native.When

F = TypeVar("F", bound=Callable[..., Any])
Rename = Mapping[str, str] | None


class Kernel(NamedTuple):
    function: Unbound
    when: When
    on_device: bool
    traced: bool


class Check(NamedTuple):
    when: When
    condition: Unbound
    # With an action, the condition's result says whether to take it. Else the condition raises.
    action: Callable[[Target], None] | None = None


class DeviceRule(NamedTuple):
    check: Unbound | None
    exempt: Collection[str] | None  # Arguments that may be anywhere. None is all of them.


class Part(NamedTuple):
    argument: str
    how: Indexing
    indices: str | None
    dim: str | None


class Use(NamedTuple):
    argument: str
    flag: str | None
    if_set: Touch
    otherwise: Touch


class Failure(NamedTuple):
    pattern: str  # A regular expression.
    operators: tuple[str, ...]  # Empty for any: a CPU kernel may fail inside another's.
    translate: Callable[[str, str], Exception]  # From the operator's name and the CPU's message.


@dataclasses.dataclass
class Rule:
    """All that is declared for one operator. `Family` has a method for each field."""

    route: Route | None = None
    primitive: Primitive | None = None
    arithmetic: Arithmetic | None = None
    concatenates: bool = False
    unlisted: bool = False
    generic_for_other_layouts: bool = False
    kernel: Kernel | None = None
    autocast: Unbound | None = None
    widened: tuple[torch.dtype, ...] = ()
    checks: tuple[Check, ...] = ()
    devices: DeviceRule | None = None
    launch_limits: Unbound | None = None
    synchronizes: Unbound | None = None
    never_synchronizes: bool = False
    scratch: Unbound | ContiguousCopies | None = None
    cost: Unbound | None = None
    draws: Unbound | None = None
    parts: tuple[Part, ...] = ()
    uses: tuple[Use, ...] = ()
    inspect: Unbound | None = None
    host_access: HostAccess | None = None
    overwrites_self: bool = False
    true_when_skipped: bool = False
    stand_in: Unbound | None = None
    cpu_skippable_from: int | None = None


class Declaration(NamedTuple):
    operator: str
    field: str  # Of `Rule`.
    value: object


def require(condition: object, message: str) -> None:
    """As `TORCH_CHECK`."""
    if not condition:
        raise RuntimeError(message)


class Family:
    def __init__(self) -> None:
        self.declarations: list[Declaration] = []
        self.failures: list[Failure] = []
        self.namespaces: dict[str, str | None] = {}
        self.generic_namespaces: list[str] = []

    def _declare(self, operators: Iterable[str], field: str, value: object) -> None:
        self.declarations += [Declaration(name, field, value) for name in operators]

    def _decorator(
        self, operators: Iterable[str], field: str, make: Callable[[Any], object]
    ) -> Callable[[F], F]:
        def declare(function: F) -> F:
            self._declare(operators, field, make(function))
            return function

        return declare

    # How a call is computed

    def route(self, route: Route, *operators: str) -> None:
        """Use this route, where the usual one is COMPOSITE for structured operators, else HOST."""
        self._declare(operators, "route", route)

    def primitive(self, primitive: Primitive, operator: str) -> None:
        """The kernel is one of those in `native/kernels/primitives.h`."""
        self._declare([operator], "primitive", primitive)

    def arithmetic(self, arithmetic: Arithmetic, operator: str) -> None:
        """On tiny tensors, `native/kernels/arithmetic.h` may stand in for the CPU's kernel."""
        self._declare([operator], "arithmetic", arithmetic)

    def concatenates(self, operator: str) -> None:
        """On small tensors, `native/kernels/concatenation.h` may stand in for the CPU's kernel."""
        self._declare([operator], "concatenates", True)

    def unlisted(self, *operators: str) -> None:
        """These have no CUDA kernel in the dispatcher, but reach one through a function pointer."""
        self._declare(operators, "unlisted", True)

    def generic_for_other_layouts(self, *operators: str) -> None:
        """The kernels for nested and sparse tensors only call dense operators, on any device."""
        self._declare(operators, "generic_for_other_layouts", True)

    def generic_namespace(self, prefix: str) -> None:
        """Its CUDA kernels are faster forms of generic ones, which only call other operators."""
        self.generic_namespaces.append(prefix)

    def namespace(self, prefix: str, refused_as: str | None = None) -> None:
        """Refuse the CUDA kernels outside `aten` whose names begin so, or else leave them alone."""
        self.namespaces[prefix] = refused_as

    def kernel(
        self,
        *operators: str,
        when: When = When.ALWAYS,
        on_device: bool = False,
        traced: bool = False,
        unused: Collection[str] = (),
        rename: Rename = None,
    ) -> Callable[[F], F]:
        """Compute with this function in place of the CPU's kernel.

        It gets CPU aliases of the tensors, or meta tensors when only the results' shapes are
        needed. Its results are copied to the device, strides and all, and its temporaries stay on
        the host. With `on_device`, it gets the CUDA tensors, and calls other operators on them.

        With `traced`, the operators that it calls are recorded, and later calls with the same
        shapes, numbers and target repeat them without Python. So it must depend on nothing else,
        and touch memory only through operators. If it reads a value, as `item` does, it still
        runs every time.
        """
        unused = *unused, "generator"  # See `draws`.
        options = when, on_device, traced
        return self._decorator(
            operators, "kernel", lambda f: Kernel(Unbound(f, rename, unused), *options)
        )

    def contiguous_results(self, *operators: str) -> None:
        """The results are contiguous on CUDA, where the CPU's keep a channels-last layout."""
        self.kernel(*operators)(_on_contiguous_inputs)

    def autocast(self, *operators: str) -> Callable[[F], F]:
        """This function is the kernel for the AutocastCUDA dispatch key."""
        return self._decorator(operators, "autocast", lambda f: Unbound(f, None, ()))

    def widen(self, *operators: str, dtypes: Iterable[torch.dtype] = HALF_TYPES) -> None:
        """Compute in float32 when the inputs have one of these dtypes, and round the results."""
        self._declare(operators, "widened", tuple(dtypes))

    # What CUDA refuses

    def check(
        self, *operators: str, when: When = When.ALWAYS, rename: Rename = None
    ) -> Callable[[F], F]:
        """Look at the CUDA tensors before the kernel runs, to refuse them or to note a caveat."""
        return self._decorator(operators, "checks", lambda f: Check(when, Unbound(f, rename)))

    def launch_limits(self, *operators: str, rename: Rename = None) -> Callable[[F], F]:
        """Refuse shapes that are too large for the kernel. This is asked once for each shape."""
        return self._decorator(operators, "launch_limits", lambda f: Unbound(f, rename))

    def nondeterministic(
        self, kernel: str, *operators: str, where: Callable[..., object] = lambda: True
    ) -> None:
        """The kernel calls `alertNotDeterministic(kernel)` for calls that satisfy `where`."""
        check = Check(When.DETERMINISTIC, Unbound(where), lambda target: _alert(target, kernel))
        self._declare(operators, "checks", check)

    def mixed_devices(
        self,
        *operators: str,
        exempt: Collection[str] | None = (),
        check: Callable[..., None] | None = None,
    ) -> None:
        """The kernel has its own rule for arguments that are on several devices.

        `check` runs first. Then TensorIterator's rule holds for the arguments that are not
        `exempt`. With `exempt=None`, it holds for none.
        """
        self._declare(operators, "devices", DeviceRule(Unbound(check) if check else None, exempt))

    def failure(self, pattern: str, *operators: str) -> Callable[[F], F]:
        """When a CPU kernel's message matches, raise the error that this function returns."""

        def declare(translate: F) -> F:
            self.failures.append(Failure(pattern, operators, translate))
            return translate

        return declare

    def device_assert(self, pattern: str, *operators: str) -> None:
        """The CPU's check with this message reads values, so on CUDA it is a kernel's assertion."""
        self.failure(pattern, *operators)(_device_side_assert)

    # Implicit synchronization

    def synchronizes(self, *operators: str, where: Callable[..., object] = lambda: True) -> None:
        """The kernel reads a value back to the host, though the operator's tags do not say so.

        `where` is asked once for each set of shapes.
        """
        self._declare(operators, "synchronizes", Unbound(where))

    def never_synchronizes(self, *operators: str) -> None:
        """The tags say that the result's shape depends on data, but this kernel does not wait."""
        self._declare(operators, "never_synchronizes", True)

    # Temporary memory

    def scratch(self, *operators: str, rename: Rename = None) -> Callable[[F], F]:
        """Describe what the kernel allocates besides its results, from shapes and dtypes alone."""
        return self._decorator(operators, "scratch", lambda f: Unbound(f, rename))

    def scratch_copies(
        self, arguments: Iterable[str], *operators: str, before_results: bool = False
    ) -> None:
        """The kernel's only temporaries are contiguous copies of these arguments, in this order."""
        self._declare(operators, "scratch", ContiguousCopies(tuple(arguments), before_results))

    def scratch_not_counted(self, kernels: str, *operators: str) -> None:
        """The kernels have sizeable temporaries with no rule. A run that meets one says so."""

        @self.scratch(*operators)
        def rule(scratch: Scratch) -> None:
            scratch.not_counted(kernels)

    # Time

    def cost(self, *operators: str, rename: Rename = None) -> Callable[[F], F]:
        """List the kernels that a call launches, from shapes and dtypes alone.

        It gets the CUDA tensors after the call, with all results as `Outs`. With no rule, or if it
        returns None, a call is one pass over its tensors. An operator that calls others costs what
        they do, unless it has a rule.
        """
        return self._decorator(operators, "cost", lambda f: Unbound(f, rename))

    def cost_of_one_pass(self, kind: str, *operators: str) -> None:
        """The kernel is one pass over its tensors, of this kind of `MemoryBound`."""

        @self.cost(*operators)
        def rule(outs: Outs, **arguments: Any) -> object:
            return passes.one_pass(kind, list(arguments.values()), outs)

    # What the checks, dry runs and graphs need to know

    def draws(self, *operators: str, rename: Rename = None) -> Callable[[F], F]:
        """Give the increment that the kernel passes to `philox_cuda_state`, from shapes alone.

        The generator's offset moves so far, whether the kernel is computed, skipped or replayed. A
        kernel in Python gets no generator: it calls `native.random_state` or `host_generator`.
        """
        return self._decorator(operators, "draws", lambda f: Unbound(f, rename))

    def indexes(
        self,
        how: Indexing,
        *operators: str,
        argument: str = "self",
        index: str | None = "index",
        dim: str | None = None,
    ) -> None:
        """The kernel touches only the part of `argument` that `index` names, along `dim`."""
        self._declare(operators, "parts", Part(argument, how, index, dim))

    def updates(self, arguments: Iterable[str], *operators: str, when: str | None = None) -> None:
        """The kernel writes these, whatever its schema says. Unless `when` is set, it only reads.

        An argument is set if it is true, a number other than 0, or a tensor.
        """
        for argument in arguments:
            self._declare(operators, "uses", Use(argument, when, Touch.WRITE, Touch.READ))

    def ignores(
        self,
        arguments: Iterable[str],
        *operators: str,
        when: str | None = None,
        unless: str | None = None,
    ) -> None:
        """The kernel needs only the shapes of these: always, `when` or `unless` a flag is set."""
        touches = (Touch.READ, Touch.NOTHING) if unless else (Touch.NOTHING, Touch.READ)
        for argument in arguments:
            self._declare(operators, "uses", Use(argument, when or unless, *touches))

    def inspects(self, *operators: str, rename: Rename = None) -> Callable[[F], F]:
        """Look at the CPU aliases after the kernel, unless a dry run has skipped their values."""
        return self._decorator(operators, "inspect", lambda f: Unbound(f, rename))

    def host_access(self, access: HostAccess, *operators: str) -> None:
        """Whether the operator touches a CPU tensor's data, where its schema would mislead."""
        self._declare(operators, "host_access", access)

    def overwrites_self(self, *operators: str) -> None:
        """The kernel does not read `self`, so a dry run knows its values afterwards."""
        self._declare(operators, "overwrites_self", True)

    def true_when_skipped(self, *operators: str) -> None:
        """If a dry run skips the kernel, its result is true, in place of the usual false."""
        self._declare(operators, "true_when_skipped", True)

    def stand_in(self, *operators: str) -> Callable[[F], F]:
        """In a dry run, this function may fill in results that were not computed from real values.

        It gets the CUDA tensors, with all results as `Outs`, and writes to CPU aliases. It returns
        the number of choices that it has spread indices over, or 0.
        """
        return self._decorator(operators, "stand_in", Unbound)

    def skippable_on_cpu(self, elements: int, *operators: str) -> None:
        """These initialise weights, so a dry run may skip them on the CPU from this size on."""
        self._declare(operators, "cpu_skippable_from", elements)


def _on_contiguous_inputs(operator: Operator, outs: Outs, **inputs: Any) -> Any:
    inputs = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in inputs.items()}
    names = [argument.name for argument in operator._schema.arguments if argument.is_out]
    return operator(**inputs, **dict(zip(names, outs, strict=True)))


def _alert(target: Target, kernel: str) -> None:
    """As `at::Context::alertNotDeterministic`."""
    start = (
        f"{kernel} does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True"
    )
    end = (
        "file an issue at https://github.com/pytorch/pytorch/issues to help us prioritize adding "
        "deterministic support for this operation."
    )
    if not target.flags.deterministic_warn_only:
        raise RuntimeError(
            f"{start})'. You can turn off determinism just for this operation, or you can use the "
            "'warn_only=True' option, if that's acceptable for your application. "
            f"You can also {end}"
        )
    warnings.warn(f"{start}, warn_only=True)'. You can {end}", stacklevel=4)


def _device_side_assert(operator: str, message: str) -> Exception:
    caveat(
        "A device-side assertion raises at once and the process can go on; "
        "on a GPU it is reported later and leaves the context unusable"
    )
    return DriverError(Status.ASSERT, f"In {operator}: {message}")

"""Registering a kernel in place of each of CUDA's, as a `Spec` that the compiled module follows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from gputwin._pytorch.catalog import KEYS, Entry
from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import costs
from gputwin._pytorch.ops.mixed_devices import DeviceCheck
from gputwin._pytorch.ops.registry import Registry
from gputwin._pytorch.ops.rules import Route, Scratch, Target, When, not_implemented
from gputwin._pytorch.ops.rules.binding import Arguments, Schema
from gputwin._pytorch.ops.rules.family import Check, Rule

Spec = native.Spec
MissingDtypes = Mapping[str, Mapping[str, str]]
MissingKernels = list[tuple[list[torch.dtype], str]]  # The inputs' dtypes, and the error's text.
ScratchPlan = tuple[list[tuple[native.ScratchStep, int]], list[str]]  # The steps and the caveats.

_BY_OPERANDS = When.UNSAFE_DIVISION, When.HALF_WITH_DEVICE_SCALAR
_GENERIC_KEYS = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
# TensorIterator promotes dtypes over the arguments with these names, numbers included.
_OPERANDS = frozenset({"self", "other", "min", "max", "exponent", "x", "n"})


class Registration:
    def __init__(
        self, registry: Registry, entries: Sequence[Entry], missing_dtypes: MissingDtypes
    ) -> None:
        """This checks each rule against its operator's schema, and changes nothing yet."""
        self._registry = registry
        self._entries = entries
        self._predicts_time = False
        missing = {name: _missing_kernels(row) for name, row in missing_dtypes.items()}
        self._specs = [
            self._dense(entry, missing) if key == "CUDA" else self._other_layout(entry, key)
            for entry in entries
            for key in entry.keys
            if key != "CUDA" or registry.rule(entry.name).primitive is None
        ]
        for name, rule in registry.rules.items():
            if rule.unlisted:
                self._specs.append(_on_host(f"aten::{name}", "CUDA"))
                _apply_rule(rule, self._specs[-1], f"aten::{name}")
            if rule.autocast:
                kernel = rule.autocast.bind(Schema(f"aten::{name}"))
                self._specs.append(_in_python(f"aten::{name}", "AutocastCUDA", kernel))

    def register(self, dry: bool, predicts_time: bool) -> None:
        self._predicts_time = predicts_time
        listed = {(f"aten::{entry.name}", key) for entry in self._entries for key in entry.keys}
        specs, self._specs = self._specs, []
        specs += [self._foreign(*kernel) for kernel in self._compiled_kernels() - listed]
        self._add_costs(specs)
        if dry:
            native.make_dry()
            specs += filter(None, map(self._around_cpu_kernel, self._entries))
        native.register_operators(specs)
        for name, rule in self._registry.rules.items():
            if rule.primitive is not None:
                native.register_primitive(rule.primitive, name)
            if rule.host_access is not None:
                native.declare_host_access(f"aten::{name}", rule.host_access)

    @contextlib.contextmanager
    def replacing_new_kernels(self) -> Iterator[None]:
        """For loading a library with device code. Even its generic kernels may launch that."""
        kernels, operators = self._compiled_kernels(), set(torch._C._dispatch_get_all_op_names())
        yield
        new = self._compiled_kernels() - kernels
        for name in set(torch._C._dispatch_get_all_op_names()) - operators:
            if any(_has_own_kernel(name, key) for key in _GENERIC_KEYS):
                new.add((name, "CUDA"))
        specs = [self._foreign(*kernel) for kernel in new]
        self._add_costs(specs)
        native.register_operators(specs)

    def _add_costs(self, specs: list[Spec]) -> None:
        for spec in specs if self._predicts_time else ():
            spec.plain_pointwise, spec.concatenates = False, None
            rule = self._registry.rule(spec.name.removeprefix("aten::"))
            cost = rule.cost.bind(Schema(spec.name)) if rule.cost and spec.key == "CUDA" else None
            if cost or spec.route == Route.HOST:
                spec.cost = costs.numbering(spec.name, cost, rule.overwrites_self)

    def _dense(self, entry: Entry, missing_kernels: Mapping[str, MissingKernels]) -> Spec:
        name, rule = f"aten::{entry.name}", self._registry.rule(entry.name)
        if rule.kernel and rule.kernel.on_device:
            route = Route.PYTHON
        elif rule.route is not None:
            route = rule.route
        elif entry.delegate:
            route = Route.COMPOSITE
        elif rule.kernel or _runs_on(name, "CPU"):
            route = Route.HOST
        else:
            return _refusal(name, "CUDA", f"the operator {name}")
        spec = Spec(name, "CUDA", route)
        _apply_device_check(spec, entry, "CUDA", route, rule)
        if _synchronizes(entry, rule):
            spec.synchronizes = True
        if entry.delegate:
            spec.delegate = f"aten::{entry.delegate}"
            if entry.pointwise and rule == Rule(arithmetic=rule.arithmetic):
                spec.arithmetic = rule.arithmetic
                _allow_fast_path(spec, name, self._registry.rule(entry.delegate))
            if rule.concatenates:
                spec.concatenates = _tensors_and_dim(Schema(name))
        if missing := missing_kernels.get(entry.signature):
            spec.missing_kernels = missing
            spec.promoting = [n for n, argument in enumerate(entry.inputs) if argument in _OPERANDS]
        if entry.name in self._registry.rules:
            _apply_rule(rule, spec, name)
        return spec

    def _other_layout(self, entry: Entry, key: str) -> Spec:
        """For sparse, nested and quantized tensors. Little of a rule applies to those."""
        name = f"aten::{entry.name}"
        if key == "QuantizedCUDA":
            return _refusal(name, key, "quantized tensors")
        if not _runs_on(name, key.replace("CUDA", "CPU")):
            return _refusal(name, key, f"the operator {name} for {key}")
        if self._registry.rule(entry.name).generic_for_other_layouts:
            return _in_python(name, key, _redispatcher(Schema(name), key.replace("CUDA", "CPU")))
        spec = Spec(name, key, Route.HOST)
        _apply_device_check(spec, entry, key, Route.HOST, self._registry.rule(entry.name))
        return spec

    def _foreign(self, name: str, key: str) -> Spec:
        """For a compiled CUDA kernel that is not in PyTorch's main list. It must never run."""
        for prefix, feature in self._registry.namespaces.items():
            if feature and name.startswith(prefix):
                return _refusal(name, key, feature)
        if name.startswith(self._registry.generic_namespaces):
            return Spec(name, key, Route.COMPOSITE)
        for_cpu = _has_own_kernel(name, key.replace("CUDA", "CPU"))
        if key == "QuantizedCUDA" or not (for_cpu or name.startswith("aten::")):
            return _refusal(name, key, f"{name}, a kernel of a compiled CUDA extension,")
        return _on_host(name, key)

    def _compiled_kernels(self) -> set[tuple[str, str]]:
        left_alone = tuple(p for p, feature in self._registry.namespaces.items() if not feature)
        return {
            (name, key)
            for key in KEYS
            for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
            if f"{name.replace('::', '/')}/{key}" not in torch.library._impls
            and not name.startswith(left_alone)
        }

    def _around_cpu_kernel(self, entry: Entry) -> Spec | None:
        """In a dry run, `native/kernels/cpu_operator.h` wraps each CPU kernel that computes."""
        name, rule = f"aten::{entry.name}", self._registry.rule(entry.name)
        computes = rule.primitive is None and rule.route != Route.DIRECT
        has_kernel = _runs_on(name, "CPU") and _has_own_kernel(name, "CPU")
        if not (rule.cpu_skippable_from or (computes and has_kernel)):
            return None
        spec = Spec(name, "CPU", Route.HOST)
        spec.synchronizes = _synchronizes(entry, rule)
        spec.cpu_skippable_from = rule.cpu_skippable_from
        return spec


def _allow_fast_path(spec: Spec, name: str, delegated: Rule) -> None:
    """`pointwise.h` follows no rule, but it can pass on the operands that need a Python kernel."""
    kernel = delegated.kernel
    if kernel and kernel.when in _BY_OPERANDS and delegated == Rule(kernel=kernel):
        spec.plain_pointwise, spec.kernel_when = True, kernel.when
        spec.operands = _operands(Schema(name))
    else:
        spec.plain_pointwise = delegated == Rule()


def _operands(schema: Schema) -> tuple[int, int]:
    return schema.position("self", torch.Tensor), schema.position("other", torch.Tensor)


def _tensors_and_dim(schema: Schema) -> tuple[int, int]:
    return schema.position("tensors", list[torch.Tensor]), schema.position("dim", int)


def _synchronizes(entry: Entry, rule: Rule) -> bool:
    return entry.depends_on_data and not rule.never_synchronizes


def _missing_kernels(row: Mapping[str, str]) -> MissingKernels:
    kernels = []
    for dtypes, kernel in row.items():
        name, _, dtype = kernel.rpartition(":")
        text = not_implemented(name, dtype)
        kernels.append(([getattr(torch, name) for name in dtypes.split(",")], text))
    return kernels


def _apply_device_check(spec: Spec, entry: Entry, key: str, route: Route, rule: Rule) -> None:
    if entry.same_device or rule.devices:
        spec.allows_cpu_scalars = False
    elif route in (Route.COMPOSITE, Route.DIRECT):
        return  # These get the CUDA tensors, so PyTorch's own checks see them.
    spec.check_devices = DeviceCheck(f"aten::{entry.name}", key, entry, rule.devices)


def _apply_rule(rule: Rule, spec: Spec, name: str) -> None:
    schema = Schema(name)
    if rule.kernel:
        spec.kernel, spec.kernel_when = rule.kernel.function.bind(schema), rule.kernel.when
        spec.traced = rule.kernel.traced
        if rule.kernel.when in _BY_OPERANDS:
            spec.operands = _operands(schema)
    if rule.widened:
        spec.widened = list(rule.widened)
    if rule.checks:
        spec.checks = [(check.when, _bind_check(check, schema)) for check in rule.checks]
    if rule.synchronizes:
        spec.synchronizes_if = rule.synchronizes.bind(schema)
    if rule.launch_limits:
        spec.launch_limits = _bind_launch_limits(rule.launch_limits.bind(schema))
    if rule.inspect:
        spec.inspect = rule.inspect.bind(schema)
    if rule.scratch:
        spec.scratch = scratch_planner(schema, rule.scratch.bind(schema))
    if rule.draws:
        spec.draws = rule.draws.bind(schema)
    _apply_footprint(rule, spec, schema)
    if rule.stand_in:
        stand_in = rule.stand_in.bind(schema)
        spec.stand_in = lambda arguments, target, outs: stand_in(arguments, target, results=outs)
    spec.overwrites_self, spec.true_when_skipped = rule.overwrites_self, rule.true_when_skipped


def _apply_footprint(rule: Rule, spec: Spec, schema: Schema) -> None:
    def position(argument: str | None) -> int | None:
        return None if argument is None else schema.position(argument)

    for use in rule.uses:
        spec.add_use(schema.position(use.argument), position(use.flag), use.if_set, use.otherwise)
    for part in rule.parts:
        argument = schema.position(part.argument, torch.Tensor)
        spec.add_part(argument, part.how, position(part.indices), position(part.dim))


def _bind_check(check: Check, schema: Schema) -> Callable[[Arguments, Target], object]:
    condition, action = check.condition.bind(schema), check.action
    if action is None:
        return condition
    return lambda arguments, target: condition(arguments, target) and action(target)


def _bind_launch_limits(rule: Callable[..., Any]) -> Callable[[Arguments, Target], None]:
    def check(arguments: Arguments, target: Target) -> None:
        with contextlib.suppress(IndexError):  # A dimension is missing, which the kernel reports.
            rule(arguments, target)

    return check


def scratch_planner(
    schema: Schema, rule: Callable[..., Any]
) -> Callable[[Arguments, Target], ScratchPlan]:
    """The function that C++ calls for a bound scratch rule."""

    def plan(arguments: Arguments, target: Target) -> ScratchPlan:
        scratch = Scratch(target, schema.result_names)
        try:
            with scratch.scope():
                rule(arguments, target, scratch)
                scratch.alloc_results()
        except (ArithmeticError, LookupError, ValueError) as error:
            # A rule runs before its kernel has checked the call. If the call is wrong, the kernel
            # raises PyTorch's own error, and this caveat is never noted.
            return [], [
                f"The temporaries of {schema.name} are not counted, so the peak may be too low: "
                f"gputwin's rule for them failed with {error!r}"
            ]
        return scratch.steps, scratch.caveats

    return plan


def _redispatcher(schema: Schema, key: str) -> Callable[[Arguments, Target], object]:
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    return lambda arguments, target: schema.operator().redispatch(
        keys, **dict(zip(schema.positions, arguments, strict=True))
    )


def _on_host(name: str, key: str) -> Spec:
    spec = Spec(name, key, Route.HOST)
    spec.check_devices = DeviceCheck(name, key, None, None)
    return spec


def _refusal(name: str, key: str, feature: str) -> Spec:
    return _in_python(name, key, unsupported(feature))


def _in_python(name: str, key: str, kernel: Callable[..., Any]) -> Spec:
    spec = Spec(name, key, Route.PYTHON)
    spec.kernel = kernel
    return spec


def _has_own_kernel(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, key))


def _runs_on(name: str, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel(name)) and (
        _has_own_kernel(name, key) or _has_own_kernel(name, "CompositeExplicitAutograd")
    )

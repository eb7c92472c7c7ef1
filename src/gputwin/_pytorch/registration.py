"""Deciding how each of CUDA's kernels is stood in for. `native/operator.h` carries that out."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gputwin._pytorch import footprints, kernels, refusals  # noqa: F401  # They fill the rules.
from gputwin._pytorch.bridge import BRIDGE, unsupported
from gputwin._pytorch.catalog import KEYS, Entry
from gputwin._pytorch.options import OPTIONS
from gputwin._pytorch.refusals import devices
from gputwin._pytorch.rules import RULES, Rule

# `native/primitives.h` has these.
_PRIMITIVES = {
    "empty.memory_format",
    "empty_strided",
    "_efficientzerotensor",
    "set_",
    "copy_",
    "record_stream",
}

# The CPU's kernels for these only rearrange metadata, use the storage's own allocator, or call
# other operators. They work on the device's tensors as they are.
_DIRECT = {
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("resize_", "is_set_to", "_nested_view_from_buffer", "relu", "relu_", "zero_", "isnan"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
    "_transformer_encoder_layer_fwd",
}

# CUDA's kernels for these are faster forms of a generic one, which allocates the same results.
_COMPOSITE = "_foreach_", "split_with_sizes_copy.out", "_grouped_mm"

# These generic kernels call a CUDA one through a pointer, where the wheel has it.
_HIDDEN = "ldexp.Tensor", "ldexp.out", "ldexp_"

# Whether these wait for the device is up to `refusals/waits.py`, or to a kernel that they call.
_NEED_NOT_WAIT = "index.", "_ctc_loss", "linalg_lstsq", "repeat_interleave."

# These touch only the part of their first argument that their indices name.
_INDEXING = {
    **dict.fromkeys(("index_select", "index_copy_", "index_add_", "index_fill_"), "SLICES"),
    **dict.fromkeys(("gather", "scatter_", "scatter_add_", "scatter_reduce_"), "ELEMENTS"),
    **dict.fromkeys(("index", "_index_put_impl_"), "LIST"),
}

_GENERIC = "CompositeImplicitAutograd", "CompositeExplicitAutograd"

# These only pass their tensors on to a process group.
_COLLECTIVES = "c10d::", "_c10d_functional", "_dtensor::"


def register(entries: list[Entry]) -> None:
    missing = json.loads(Path(__file__).with_name("missing_dtypes.json").read_bytes())
    specs = [
        _dense(entry, missing.get(entry.signature, {})) if key == "CUDA" else _other(entry, key)
        for entry in entries
        for key in entry.keys
        if key != "CUDA" or entry.name not in _PRIMITIVES
    ]
    for name in _HIDDEN:
        specs.append(_on_host(f"aten::{name}", "CUDA"))
        _apply(RULES.lookup(name), specs[-1])
    specs.append(_in_python("aten::_cudnn_rnn", "AutocastCUDA", kernels.recurrent.under_autocast))
    listed = {(f"aten::{entry.name}", key) for entry in entries for key in entry.keys}
    specs += [_unlisted(*kernel) for kernel in _compiled_kernels() - listed]
    if OPTIONS.dry:
        BRIDGE.native.make_dry()
        specs += _before_the_cpu(entries)
    BRIDGE.native.register_operators(specs)
    BRIDGE.native.register_primitives()


@contextlib.contextmanager
def replacing_new_kernels() -> Iterator[None]:
    """Around the loading of a library, whose operators may launch from a kernel for any device."""
    kernels, operators = _compiled_kernels(), set(torch._C._dispatch_get_all_op_names())
    yield
    new = _compiled_kernels() - kernels
    for name in set(torch._C._dispatch_get_all_op_names()) - operators:
        if any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for key in _GENERIC):
            new.add((name, "CUDA"))
    BRIDGE.native.register_operators([_unlisted(*kernel) for kernel in new])


def _compiled_kernels() -> set[tuple[str, str]]:
    return {
        (name, key)
        for key in KEYS
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(key)
        if f"{name.replace('::', '/')}/{key}" not in torch.library._impls
        and not name.startswith(_COLLECTIVES)
    }


def _before_the_cpu(entries: list[Entry]) -> list[Any]:
    """`native/dry_host.h` stands before each kernel of the CPU that computes."""
    has, specs = torch._C._dispatch_has_kernel_for_dispatch_key, [_on_host("aten::copy_", "CPU")]
    for entry in entries:
        name, computes = f"aten::{entry.name}", entry.name not in _PRIMITIVES | _DIRECT
        if (computes or entry.name == "zero_") and _has_kernel(name, "CPU") and has(name, "CPU"):
            specs.append(_on_host(name, "CPU"))
            specs[-1].waits = _waits(entry)
    return specs


def _waits(entry: Entry) -> bool:
    return entry.waits and not entry.name.startswith(_NEED_NOT_WAIT)


def _dense(entry: Entry, missing: dict[str, list[str]]) -> Any:
    native, rule = BRIDGE.native, RULES.lookup(entry.name)
    name = f"aten::{entry.name}"
    if rule.kernel and rule.on_device:
        route = native.Route.PYTHON
    elif entry.name in _DIRECT:
        route = native.Route.DIRECT
    elif entry.delegate or (entry.name.startswith(_COMPOSITE) and not rule.footprint):
        route = native.Route.COMPOSITE
    elif rule.kernel or _has_kernel(name, "CPU"):
        route = native.Route.HOST
    else:
        return _refusal(name, "CUDA", f"the operator {name}")
    spec = native.Spec(name, "CUDA", route, _mixing(entry, route))
    spec.waits = _waits(entry)
    if indexing := _INDEXING.get(entry.name.partition(".")[0]):
        spec.indexing = getattr(native.Indexing, indexing)
    if entry.delegate:
        spec.delegate = f"aten::{entry.delegate}"
        rules = rule, RULES.lookup(entry.delegate)
        spec.plain_pointwise = entry.pointwise and all(own == Rule() for own in rules)
    if missing:
        spec.missing = [
            ([getattr(torch, dtype) for dtype in dtypes.split(",")], _lack(kernel))
            for kernel, cases in missing.items()
            for dtypes in cases
        ]
    _apply(rule, spec)
    return spec


def _apply(rule: Rule, spec: Any) -> None:
    when = BRIDGE.native.When
    if rule.kernel:
        spec.kernel, spec.kernel_when = rule.kernel, getattr(when, rule.kernel_when)
    if rule.checks:
        spec.checks = [(getattr(when, moment), check) for moment, check in rule.checks]
    if rule.footprint:
        spec.footprint = rule.footprint
    if rule.widened:
        spec.widened = rule.widened


def _lack(kernel: str) -> str:
    name, _, dtype = kernel.rpartition(":")
    return f"\"{name}\" not implemented for '{dtype}'"


def _mixing(entry: Entry, route: Any) -> Any:
    native = BRIDGE.native
    if entry.same_device or devices.has_own_rule(entry.name):
        return native.Mixing.ASK
    # On the device's tensors, PyTorch's own checks are at work.
    unchecked = route in (native.Route.COMPOSITE, native.Route.DIRECT)
    return native.Mixing.ANY if unchecked else native.Mixing.SCALARS


def _other(entry: Entry, key: str) -> Any:
    name = f"aten::{entry.name}"
    if key == "QuantizedCUDA":
        return _refusal(name, key, "quantized tensors")
    if not _has_kernel(name, key.replace("CUDA", "CPU")):
        return _refusal(name, key, f"the operator {name} for {key}")
    route = BRIDGE.native.Route.HOST
    return BRIDGE.native.Spec(name, key, route, _mixing(entry, route))


def _unlisted(name: str, key: str) -> Any:
    """A compiled CUDA kernel from outside the main list. It must never run."""
    if name.startswith("symm_mem"):
        return _refusal(name, key, "symmetric memory")
    for_cpu = torch._C._dispatch_has_kernel_for_dispatch_key(name, key.replace("CUDA", "CPU"))
    if key == "QuantizedCUDA" or not (for_cpu or name.startswith("aten::")):
        return _refusal(name, key, f"{name}, a kernel of a compiled CUDA extension,")
    return _on_host(name, key)


def _on_host(name: str, key: str) -> Any:
    return BRIDGE.native.Spec(name, key, BRIDGE.native.Route.HOST, BRIDGE.native.Mixing.SCALARS)


def _refusal(name: str, key: str, feature: str) -> Any:
    return _in_python(name, key, unsupported(feature))


def _in_python(name: str, key: str, kernel: object) -> Any:
    spec = BRIDGE.native.Spec(name, key, BRIDGE.native.Route.PYTHON, BRIDGE.native.Mixing.ANY)
    spec.kernel = kernel
    return spec


def _has_kernel(name: str, key: str) -> bool:
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(torch._C._dispatch_has_kernel(name)) and (
        has(name, key) or has(name, "CompositeExplicitAutograd")
    )

"""PyTorch's checks of a call whose tensors are on several devices. Only such calls come here."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gputwin._pytorch.catalog import Entry
from gputwin._pytorch.ops.rules import Target, require
from gputwin._pytorch.ops.rules.binding import Arguments, Schema
from gputwin._pytorch.ops.rules.family import DeviceRule


class _Operand(NamedTuple):
    name: str
    tensor: Tensor
    written: bool
    out: bool

    @property
    def is_cpu_scalar(self) -> bool:
        return self.tensor.is_cpu and self.tensor.dim() == 0 and not self.written


class DeviceCheck:
    def __init__(self, name: str, key: str, entry: Entry | None, rule: DeviceRule | None) -> None:
        self._name, self._key, self._entry = name, key, entry
        self._exempt = rule.exempt if rule else ()
        self._own_check = rule.check.bind(Schema(name)) if rule and rule.check else None
        for argument in self._exempt or ():
            Schema(name).position(argument)

    def __call__(self, arguments: Arguments, target: Target) -> None:
        operands = sorted(_operands(Schema(self._name), arguments), key=lambda one: not one.out)
        if self._entry and self._entry.same_device:
            _check_in_wrapper(self._entry, self._key, operands)
            return
        if self._own_check:
            self._own_check(arguments, target)
        if self._exempt is not None:
            _check_in_iterator([one for one in operands if one.name not in self._exempt])


def _operands(schema: Schema, arguments: Arguments) -> Iterator[_Operand]:
    for formal, actual in zip(schema.arguments, arguments, strict=True):
        written = bool(formal.alias_info and formal.alias_info.is_write)
        for value in actual if isinstance(actual, list) else [actual]:
            if isinstance(value, Tensor) and (formal.is_out or not formal.kwarg_only):
                yield _Operand(formal.name, value, written, formal.is_out)


def _check_in_wrapper(entry: Entry, key: str, operands: list[_Operand]) -> None:
    """As `check_and_update_common_device`, which most kernels' generated wrappers call."""
    base, _, overload = entry.name.partition(".")
    suffix = "_out" if operands[0].out else ""
    if entry.structured and key == "CUDA":
        wrapper = f"wrapper_CUDA_{base}{suffix}{'_' if overload else ''}{overload}"
    else:
        wrapper = f"wrapper_{key}_{overload}_{base}{suffix}"
    common = operands[0].tensor.device
    for name, tensor, *_ in operands:
        require(
            tensor.device == common,
            f"Expected all tensors to be on the same device, but got {name} is on {tensor.device}, "
            f"different from other tensors on {common} "
            f"(when checking argument in method {wrapper})",
        )


def _check_in_iterator(operands: list[_Operand]) -> None:
    """As `TensorIteratorBase::compute_types`, which lets 0-dimensional inputs be on the CPU."""
    devices = [operand.tensor.device for operand in operands if not operand.is_cpu_scalar]
    common = next((device for device in devices if device.type != "cpu"), None)
    for device in devices if common else ():
        require(
            device == common,
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{common} and {device}!",
        )

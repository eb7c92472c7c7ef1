"""Operators whose tensors are on several devices. The bridge asks only when it sees a mixture."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.catalog import Entry
from gputwin._pytorch.rules import require


class Operand(NamedTuple):
    name: str
    tensor: Tensor
    written: bool
    out: bool

    @property
    def is_cpu_scalar(self) -> bool:
        return self.tensor.is_cpu and self.tensor.dim() == 0 and not self.written


Operands = list[Operand]


def check(name: str, key: str, entry: Entry | None, arguments: tuple[Any, ...]) -> None:
    base, _, overload = name.partition(".")
    operands = list(_operands(torch._C._get_schema(base, overload), arguments))
    operands.sort(key=lambda operand: not operand.out)
    rule = _OWN_RULES.get(base.removeprefix("aten::"))
    if entry and entry.same_device:
        _check_in_wrapper(entry, key, operands)
    elif rule:
        rule(operands)
    else:
        _check_in_iterator(operands)


def has_own_rule(name: str) -> bool:
    return name.partition(".")[0] in _OWN_RULES


def _operands(schema: Any, arguments: tuple[Any, ...]) -> Iterator[Operand]:
    for formal, actual in zip(schema.arguments, arguments, strict=True):
        written = bool(formal.alias_info and formal.alias_info.is_write)
        for value in actual if isinstance(actual, list) else [actual]:
            if isinstance(value, Tensor) and (formal.is_out or not formal.kwarg_only):
                yield Operand(formal.name, value, written, formal.is_out)


def _check_in_wrapper(entry: Entry, key: str, operands: Operands) -> None:
    """The generated wrapper of most kernels allows no mixture at all."""
    base, _, overload = entry.name.partition(".")
    if entry.structured and key == "CUDA":
        suffix = "_out" if operands[0].out else ""
        wrapper = f"wrapper_CUDA_{base}{suffix}{'_' if overload else ''}{overload}"
    else:
        wrapper = f"wrapper_{key}_{overload}_{base}{'_out' if operands[0].out else ''}"
    common = operands[0].tensor.device
    for name, tensor, *_ in operands:
        require(
            tensor.device == common,
            f"Expected all tensors to be on the same device, but got {name} is on {tensor.device}, "
            f"different from other tensors on {common} "
            f"(when checking argument in method {wrapper})",
        )


def _check_in_iterator(operands: Operands) -> None:
    """Elementwise kernels take inputs with no dimensions from the CPU."""
    devices = [operand.tensor.device for operand in operands if not operand.is_cpu_scalar]
    common = next((device for device in devices if device.type != "cpu"), None)
    for device in devices if common else ():
        require(
            device == common,
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{common} and {device}!",
        )


def _ignoring(*names: str) -> Callable[[Operands], None]:
    """These arguments are read by the host, or moved, wherever they are."""
    return lambda operands: _check_in_iterator([o for o in operands if o.name not in names])


def _named(operands: Operands) -> dict[str, Tensor]:
    return {operand.name: operand.tensor for operand in operands}


def _index_put(operands: Operands) -> None:
    values = [o for o in operands if o.name == "values" and o.tensor.dim()]
    _check_in_iterator([operands[0], *values])


def _index(operands: Operands) -> None:
    device = _named(operands)["self"].device
    require(
        all(o.tensor.is_cpu or o.tensor.device == device for o in operands if o.name == "indices"),
        f"indices should be either on cpu or on the same device as the indexed tensor ({device})",
    )
    _ignoring("indices")(operands)


def _masked_fill(operands: Operands) -> None:
    target, mask = _named(operands)["self"].device, _named(operands)["mask"].device
    require(
        target.type != "cpu" or mask.type != "cpu",
        "masked_fill_: Expected inputs to be on same device",
    )
    require(
        target == mask,
        "expected self and mask to be on the same device, but got "
        f"mask on {mask} and self on {target}",
    )


def _recurrent(operands: Operands) -> None:
    device = operands[0].tensor.device
    for name, tensor, *_ in operands:
        kind = "parameter" if name == "weight" else "hidden"
        require(
            tensor.device == device,
            f"Input and {kind} tensors are not at the same device, found input tensor at {device} "
            f"and {kind} tensor at {tensor.device}",
        )


def _addcmul(operands: Operands) -> None:
    for operand in operands:
        require(
            operand.name == "tensor2" or not operand.is_cpu_scalar,
            f"CPU Scalar support for {operand.name} argument is not supported when calling addcmul "
            "on CUDA tensors.",
        )
    _check_in_iterator(operands)


def _anything(operands: Operands) -> None:
    """Copies, and operators that take sizes or seeds from the CPU."""


_OWN_RULES: dict[str, Callable[[Operands], None]] = {
    "_index_put_impl_": _index_put,
    "index": _index,
    "masked_fill_": _masked_fill,
    "_cudnn_rnn": _recurrent,
    "addcmul": _addcmul,
    "addcmul_": _addcmul,
    "fill_": _ignoring("value"),
    "index_fill_": _ignoring("value"),
    "bernoulli_": _ignoring("p"),
    **dict.fromkeys(
        ("copy_", "copy_sparse_to_sparse_", "_to_copy", "resize_as_sparse_"), _anything
    ),
    **dict.fromkeys(
        ("_nested_from_padded", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"), _anything
    ),
}

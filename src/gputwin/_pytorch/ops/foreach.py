"""Foreach operators and fused optimizers, which work on lists of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import (
    Family,
    Operator,
    Outs,
    Route,
    Scratch,
    accumulator_size,
    ceil_div,
    passes,
)
from gputwin._timing.kernels import Kernel, MultiTensor

family = Family()

_CHUNK = 1 << 16  # Elements.
Lists = Sequence[Sequence[Tensor]]

# CUDA's kernels for these are faster forms of the generic ones, and allocate the same results.
family.route(Route.COMPOSITE, "_foreach_*")

# The fused optimizers store the gradients only after unscaling them.
family.updates(["grads"], "_fused_adam_", "_fused_adamw_", "_fused_sgd_", when="grad_scale")
family.updates(["grads"], "_fused_adagrad_", when="grad_scale")

family.route(Route.HOST, "_foreach_norm.Scalar")


@family.scratch("_foreach_norm.Scalar")
def _foreach_norm(scratch: Scratch, self: list[Tensor]) -> None:
    """`foreach_tensor_norm_cuda` keeps a partial result for each chunk of each tensor."""
    chunks = max(ceil_div(tensor.numel(), _CHUNK) for tensor in self)
    scratch.alloc(len(self) * chunks * accumulator_size(self[0].dtype))


def multi_tensor(reads: Lists, writes: Lists, lists: int) -> list[Kernel]:
    """As `multi_tensor_apply`. `lists` counts once those that are both read and written."""
    counts = [tensor.numel() for tensor in (*reads, *writes)[0]]
    read, written = (sum(t.nbytes for own in part for t in own) for part in (reads, writes))
    if not any(counts):
        return []
    largest = (read + written) * min(max(counts), _CHUNK) // sum(counts)
    chunks = sum(ceil_div(count, _CHUNK) for count in counts)
    return [MultiTensor(read, written, len(counts), lists, chunks, largest)]


def _lists(arguments: dict[str, Any]) -> dict[str, list[Tensor]]:
    return {
        name: value
        for name, value in arguments.items()
        if isinstance(value, list) and value and isinstance(value[0], Tensor)
    }


def _takes_fast_path(lists: Lists, dtypes_may_differ: bool) -> bool:
    """As `check_fast_path_restrictions`."""
    dtype = lists[0][0].dtype
    return all(
        tensor.layout == torch.strided
        and tensor.is_cuda
        and (dtypes_may_differ or tensor.dtype == dtype)
        and tensor.shape == first.shape
        and (
            tensor.stride() == first.stride() or (tensor.is_contiguous() and first.is_contiguous())
        )
        for own in lists
        for tensor, first in zip(own, lists[0], strict=True)
    )


@family.cost("_foreach_*")
def _foreach_cost(operator: Operator, outs: Outs, **arguments: Any) -> list[Kernel]:
    name, lists = operator._schema.name, _lists(arguments)
    results = list(passes.tensors_in(outs)) or lists["self"]
    only_writes = name.endswith(("_copy_", "_zero_"))
    reads = [own for key, own in lists.items() if not (only_writes and key == "self")]
    if _takes_fast_path(list(lists.values()), dtypes_may_differ=only_writes):
        return multi_tensor(reads, [results], len(lists) + bool(outs))
    rows = zip(results, *reads, strict=False)
    return [kernel for out, *inputs in rows for kernel in passes.one_pass("strided", inputs, out)]


@family.cost("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
def _optimizer_cost(**arguments: Any) -> list[Kernel]:
    lists = {name: own for name, own in _lists(arguments).items() if name != "state_steps"}
    writes = [own for name, own in lists.items() if name != "grads"]
    return multi_tensor(list(lists.values()), writes, len(lists)) if lists else []


@family.cost("_amp_foreach_non_finite_check_and_unscale_")
def _unscale_cost(self: list[Tensor]) -> list[Kernel]:
    return multi_tensor([self], [self], 1)

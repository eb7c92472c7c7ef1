"""What the leak check must know of tensors: whether Python holds one, and what its graph holds."""

import collections
import sys
from typing import Any

import torch

from gputwin._runtime.leaks import Leaks

_MOST_NODES = 200_000
_Base = torch._C.TensorBase


def connect(leaks: Leaks) -> None:
    leaks.holders |= dict.fromkeys((torch.Tensor, torch.nn.Parameter), _block_of)
    leaks.reach, leaks.count_reuse = _gradients_blocks, _count_reuse


def _block_of(tensor: Any) -> int:
    """The tensor's address, or 0 if only autograd holds it, which keeps its Python object alive."""
    with torch._C.DisableTorchFunction():
        # Five references are not the program's: the caller's list and loop variable, this
        # argument, that of `getrefcount`, and the one from C++.
        return 0 if tensor._use_count() > 1 and sys.getrefcount(tensor) <= 5 else _start(tensor)


def _start(tensor: Any) -> int:
    if not tensor.is_cuda or tensor.layout != torch.strided or tensor.is_nested:
        return 0
    try:
        return int(_Base.data_ptr(tensor) - tensor.storage_offset() * tensor.element_size())
    except RuntimeError:  # A transform's wrapper has no storage.
        return 0


def _gradients(holders: list[Any]) -> list[Any]:
    leaves = [t for t in holders if isinstance(t, torch.Tensor) and not t._is_view() and t.is_leaf]
    return [leaf.grad for leaf in leaves if leaf.grad is not None]


def _gradients_blocks(holders: list[Any]) -> list[int]:
    with torch._C.DisableTorchFunction():
        return list(map(_start, _gradients(holders)))


def _count_reuse(holders: list[Any]) -> int:
    with torch._C.DisableTorchFunction():
        tensors = [t for t in holders if isinstance(t, torch.Tensor) and not t._is_view()]
        # With `create_graph=True`, a leaf's gradient has a graph too.
        tensors += _gradients(holders)
        seen = {tensor.grad_fn for tensor in tensors}
    seen.discard(None)
    stack, uses = list(seen), collections.Counter[object]()
    while stack and len(seen) < _MOST_NODES:
        for node, _ in stack.pop().next_functions:
            uses[node] += 1
            if node is not None and node not in seen:
                seen.add(node)
                stack.append(node)
    # Under autocast, one cast of a weight serves all uses, so any node may stand for a leaf.
    del uses[None]
    return max(uses.values(), default=0)

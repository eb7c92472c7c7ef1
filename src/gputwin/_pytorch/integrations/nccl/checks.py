"""What `ProcessGroupNCCL` checks of a collective's tensors, with its error types and texts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.distributed import ReduceOp

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.ops.rules import type_name

Tensors = list[Tensor]
_UNSUPPORTED = torch.int16, torch.uint16, torch.uint32, torch.uint64
_BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
GATHERING = (
    "output tensor must have the same type as input tensor",
    "output tensor size must be equal to world_size times input tensor size",
)
SCATTERING = (
    "input tensor must be the same type as the output tensor.",
    "input tensor must be the same size as output size times world size",
)


def require(holds: object, message: str, kind: type[Exception] = ValueError) -> None:
    if not holds:
        raise kind(message)


def checked(tensors: Sequence[Tensor], is_nccl: bool, any_order: bool = False) -> Tensors:
    for tensor in tensors:
        require(tensor.is_cuda and tensor.layout == torch.strided, "Tensors must be CUDA and dense")
        if any_order or not is_nccl:
            what = "Tensors for P2P" if any_order else "On gputwin, gloo's CUDA tensors"
            require(
                torch.ops.aten.is_non_overlapping_and_dense(tensor),
                f"{what} must be non-overlapping and dense",
            )
        else:
            in_order = tensor.is_contiguous(memory_format=suggest_memory_format(tensor))
            require(in_order, "Tensors must be contiguous")
        if tensor.dtype in _UNSUPPORTED and is_nccl:
            name = type_name(tensor.new_empty(0, device="cpu"))
            raise TypeError(
                f"Input tensor data type is not supported for NCCL process group: {name}"
            )
    require(len({t.device for t in tensors}) < 2, "Expecting all tensors on the same device")
    return list(tensors)


def require_reducible(dtype: torch.dtype, op: Any, is_nccl: bool) -> None:
    require(
        op.op not in _BITWISE or not is_nccl,
        f"Cannot use ReduceOp.{op.op.name} with NCCL",
    )
    if dtype.is_floating_point and dtype.itemsize == 1 and BRIDGE.card.capability < (9, 0):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if dtype == torch.bool and op.op == ReduceOp.AVG:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")

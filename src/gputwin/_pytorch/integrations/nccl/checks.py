"""What `ProcessGroupNCCL` checks of a collective's tensors, with its error types and texts."""

import enum
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.integrations.nccl.connections import Backend
from gputwin._pytorch.ops.rules import dtypes, type_name

Tensors = list[Tensor]

# The table `ncclDataType`. NCCL carries the first few as uint8, and so cannot tell them apart.
_FNUZ = torch.float8_e4m3fnuz, torch.float8_e5m2fnuz
_AS_BYTES = torch.bool, torch.uint8, *_FNUZ
_FLOAT8 = torch.float8_e4m3fn, torch.float8_e5m2
_REALS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_SUPPORTED = *_AS_BYTES, *_FLOAT8, *_REALS, torch.int8, torch.int32, torch.int64

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_BITWISE = ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR
GATHERING = (
    "output tensor must have the same type as input tensor",
    "output tensor size must be equal to world_size times input tensor size",
)
SCATTERING = (
    "input tensor must be the same type as the output tensor.",
    "input tensor must be the same size as output size times world size",
)


class Layout(enum.Enum):
    """What a call asks of strides, and the error for others."""

    CONTIGUOUS = "Tensors must be contiguous"
    COALESCED = "Tensors must be non-overlapping and dense"
    P2P = "Tensors for P2P must be non-overlapping and dense"
    GLOO = "On gputwin, gloo's CUDA tensors must be non-overlapping and dense"


def require(holds: object, message: str, kind: type[Exception] = ValueError) -> None:
    if not holds:
        raise kind(message)


def check_tensors(tensors: Sequence[Tensor], backend: Backend, layout: Layout) -> None:
    layout = Layout.GLOO if backend is Backend.GLOO else layout
    require(tensors, "Tensor list must be nonempty")
    for tensor in tensors:
        require(tensor.is_cuda and tensor.layout == torch.strided, "Tensors must be CUDA and dense")
        if layout is Layout.CONTIGUOUS:
            order = _CHANNELS_LAST.get(tensor.dim(), torch.contiguous_format)
            require(
                tensor.is_contiguous() or tensor.is_contiguous(memory_format=order), layout.value
            )
        else:
            require(torch.ops.aten.is_non_overlapping_and_dense(tensor), layout.value)
        if not _is_supported(tensor.dtype, backend):
            name = type_name(tensor.new_empty(0, device="cpu"))
            raise TypeError(
                f"Input tensor data type is not supported for NCCL process group: {name}"
            )
    require(len({t.device for t in tensors}) < 2, "Expecting all tensors on the same device")


def _is_supported(dtype: torch.dtype, backend: Backend) -> bool:
    if dtype == torch.float4_e2m1fn_x2:
        return backend is not Backend.NCCL
    return dtype in _SUPPORTED or backend is Backend.GLOO


def dtype_name(dtype: torch.dtype) -> str:
    """What ranks must agree on."""
    return "uint8" if dtype in _AS_BYTES else dtypes.dtype_name(dtype)


def check_reduction(dtype: torch.dtype, op: Any, backend: Backend) -> None:
    if backend is not Backend.GLOO:
        require(op.op not in _BITWISE, f"Cannot use ReduceOp.{op.op.name} with NCCL")
    if dtype in _FNUZ or (dtype in _FLOAT8 and BRIDGE.card.capability < (9, 0)):
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")
    if dtype == torch.float4_e2m1fn_x2:
        raise RuntimeError("Unsupported Float4 type for NCCL reduction")
    if dtype == torch.bool and op.op == ReduceOp.AVG:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if op.op == ReduceOp.PREMUL_SUM and dtype not in _REALS:
        raise TypeError("PreMulSum Data type must be half, float, bfloat16 or double")


def check_like(tensors: Tensors, model: Tensor, caller: str) -> None:
    """As `assertTypeAndSizesMatch`, for the list that the root of a gather or a scatter has."""
    for index, tensor in enumerate(tensors):
        for what, got, expected in (
            ("type", tensor.dtype, model.dtype),
            ("size", tuple(tensor.shape), tuple(model.shape)),
        ):
            require(
                got == expected,
                f"ProcessGroupNCCL::{caller}: invalid tensor {what} at index {index} "
                f"(expected {expected}, got {got})",
            )


def split_counts(tensor: Tensor, rows: list[int], size: int) -> list[int]:
    """As `checkSplitSizes`. Returns the elements of each rank's part."""
    length = len(tensor)
    if not rows:
        even = "Tensor's dim 0 does not divide equally across group size"
        require(length % size == 0, even, RuntimeError)
    rows = rows or [length // size] * size
    require(len(rows) == size, "Number of tensor splits not equal to group size", RuntimeError)
    fits = sum(rows) == length and min(rows) >= 0
    require(fits, "Split sizes doesn't match total dim 0 size", RuntimeError)
    return [count * tensor.shape[1:].numel() for count in rows]

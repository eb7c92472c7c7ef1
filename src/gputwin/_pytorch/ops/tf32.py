"""TF32: from Ampere on, tensor cores multiply float32 with only ten bits of each mantissa."""

import functools
import os

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.rules import Target


@functools.cache
def is_overridden() -> bool:
    """NVIDIA's libraries obey this variable, whatever PyTorch asks of them. It is read once."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def applies(target: Target, allowed: bool, operand: Tensor) -> bool:
    """For a kernel, given the flag that governs it. A meta tensor has no values to round."""
    return (
        allowed
        and operand.dtype in (torch.float32, torch.complex64)
        and operand.is_cpu
        and target.card.capability >= (8, 0)
        and native.widened_from() is None
        and not is_overridden()
    )


def rounded(tensor: Tensor) -> Tensor:
    """A tensor of another dtype stays as it is, for the kernel to refuse."""
    if tensor.dtype == torch.complex64:
        return torch.view_as_complex(rounded(torch.view_as_real(tensor.resolve_conj())))
    return native.round_to_tf32(tensor.resolve_neg()) if tensor.dtype == torch.float32 else tensor


class Rounded(torch.autograd.Function):  # type: ignore[misc]
    """`rounded`, for a kernel that differentiates. The gradient passes through unchanged."""

    @staticmethod
    def forward(context: object, tensor: Tensor) -> Tensor:
        return rounded(tensor)

    @staticmethod
    def backward(context: object, grad: Tensor) -> Tensor:
        return grad

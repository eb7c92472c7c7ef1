"""How CUDA's kernels treat dtypes."""

import torch
from torch import Tensor

HALF_TYPES = torch.float16, torch.bfloat16


def accumulator_size(dtype: torch.dtype) -> int:
    """The size in bytes of `at::acc_type` on CUDA, the type in which kernels add."""
    if dtype.is_floating_point or dtype.is_complex:
        return int(max(dtype.itemsize, 8 if dtype.is_complex else 4))
    return 8


def type_name(tensor: Tensor) -> str:
    """A tensor's dtype as PyTorch's C++ messages spell it, such as `Half`."""
    return str(tensor.type()).rpartition(".")[2].removesuffix("Tensor")


def not_implemented(kernel: str, dtype: str) -> str:
    """The message of `AT_DISPATCH_*` for a dtype that is spelled as by `type_name`."""
    return f"\"{kernel}\" not implemented for '{dtype}'"


def timed_dtype(dtype: torch.dtype, allow_tf32: bool = False) -> str:
    """The format of `_timing/kernels.py` in which a product of such numbers is computed."""
    name = dtype_name(dtype.to_real() if dtype.is_complex else dtype)
    if name == "float32" and allow_tf32:
        return "tf32"
    if not (dtype.is_floating_point or dtype.is_complex):
        return "int8" if dtype.itemsize == 1 else "float32"
    return name.partition("_")[0]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

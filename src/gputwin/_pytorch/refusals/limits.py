"""Shapes and options that CUDA's kernels, or the chosen card, cannot handle."""

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.rules import check, require


@check("_int_mm")
def _int_mm(left: Tensor, right: Tensor, *out: Tensor) -> None:
    if left.dim() == right.dim() == 2:
        require(len(left) > 16, f"self.size(0) needs to be greater than 16, but got {len(left)}")
        for name, size in ("self", left.shape[1]), ("mat2", right.shape[1]):
            require(
                size and size % 8 == 0,
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}",
            )


@check("_scaled_mm", "_scaled_mm_v2")
def _scaled_mm(left: Tensor, right: Tensor, *rest: object) -> None:
    require(
        BRIDGE.card.capability >= (8, 9),
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, "
        "or ROCm MI300+",
    )
    if left.dim() != 2 or right.dim() != 2:
        return
    (rows, inner), (_, columns) = left.shape, right.shape
    require(
        inner % 16 == 0,
        "Expected trailing dimension of mat1 to be divisible by 16 but got "
        f"mat1 shape: ({rows}x{inner}).",
    )
    require(columns % 16 == 0, f"mat2 shape ({inner}x{columns}) must be divisible by 16")
    require(
        not left.dtype == right.dtype == torch.float8_e5m2,
        "Multiplication of two Float8_e5m2 matrices is not supported",
    )
    require(
        left.stride(1) == right.stride(0) == 1,
        "Only multiplication of row-major and column-major matrices is supported by cuBLASLt",
    )


@check("_fft_r2c", "_fft_c2c", "_fft_c2r", when="HALF")
def _half_fft(
    x: Tensor, dims: list[int], normalization: int, last: int | bool, *out: Tensor
) -> None:
    sizes = [x.shape[dim] for dim in dims]
    if not isinstance(last, bool):
        sizes[-1] = last
    require(
        all(size & (size - 1) == 0 for size in sizes),
        "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
        f"precision, but got a signal size of{sizes}",
    )


@check("linalg_lstsq")
def _least_squares(
    a: Tensor, b: Tensor, cutoff: float | None, driver: str | None, *out: Tensor
) -> None:
    require(
        driver is None or driver.lower() == "gels",
        "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA",
    )

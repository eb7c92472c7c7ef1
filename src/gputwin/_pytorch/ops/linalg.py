"""Linear algebra, which cuSOLVER computes, and Fourier transforms, which cuFFT does."""

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import Family, When, require

family = Family()

family.scratch_not_counted(
    "cuSOLVER's factorisations",
    *("linalg_cholesky_ex", "cholesky", "cholesky_inverse", "_cholesky_solve_helper"),
    *("linalg_lu", "linalg_lu_factor_ex", "linalg_lu_solve", "lu_unpack", "linalg_inv_ex"),
    *("linalg_qr", "geqrf", "ormqr", "linalg_householder_product", "linalg_lstsq"),
    *("_linalg_svd", "_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp"),
    *("_linalg_solve_ex", "linalg_solve_triangular", "triangular_solve"),
    *("_linalg_det", "_linalg_slogdet", "linalg_ldl_factor_ex", "linalg_ldl_solve"),
)
family.synchronizes("linalg_matrix_exp", "linalg_eig", "_linalg_eigvals")
family.never_synchronizes("linalg_lstsq")


@family.check("linalg_eig", "_linalg_eigvals", when=When.HALF)
def _check_eig_dtype(self: Tensor) -> None:
    dtype = {torch.float16: "Half", torch.bfloat16: "BFloat16"}.get(self.dtype, "ComplexHalf")
    raise NotImplementedError(f"\"linalg_eig_cuda\" not implemented for '{dtype}'")


@family.check("linalg_lstsq")
def _check_lstsq_driver(driver: str | None) -> None:
    """As `get_default_lstsq_driver`."""
    require(
        driver is None or driver.lower() == "gels",
        "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA",
    )


family.scratch_not_counted("cuFFT", "_fft_r2c", "_fft_c2r", "_fft_c2c")
family.widen("_fft_r2c", "_fft_c2r", "_fft_c2c")  # cuFFT has half precision, and the CPU has not.


@family.check("_fft_r2c", "_fft_c2c", when=When.HALF)
def _check_half_fft(self: Tensor, dim: list[int]) -> None:
    _require_powers_of_two([self.shape[n] for n in dim])


@family.check("_fft_c2r", when=When.HALF)
def _check_half_inverse_fft(self: Tensor, dim: list[int], last_dim_size: int) -> None:
    _require_powers_of_two([*(self.shape[n] for n in dim[:-1]), last_dim_size])


def _require_powers_of_two(sizes: list[int]) -> None:
    """As `CuFFTConfig`."""
    require(
        all(size & (size - 1) == 0 for size in sizes),
        "cuFFT only supports dimensions whose sizes are powers of two when computing in half "
        f"precision, but got a signal size of{sizes}",
    )

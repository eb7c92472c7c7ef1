"""Linear algebra, which cuSOLVER computes."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import (
    Family,
    Outs,
    Scratch,
    When,
    not_implemented,
    passes,
    require,
    timed_dtype,
)
from gputwin._timing.kernels import Factorization, Kernel

family = Family()

_SOLVER = "cuSOLVER"  # Only a GPU can tell the size of its own workspaces.

family.scratch_not_counted(
    _SOLVER,
    *("linalg_cholesky_ex", "cholesky", "cholesky_inverse", "linalg_lu", "linalg_lu_factor_ex"),
    *("linalg_lu_solve", "lu_unpack", "linalg_qr", "geqrf", "ormqr", "linalg_householder_product"),
    *("_linalg_eigh", "linalg_eig", "_linalg_eigvals", "linalg_matrix_exp", "_linalg_solve_ex"),
    *("linalg_solve_triangular", "triangular_solve", "_linalg_det", "_linalg_slogdet"),
    *("linalg_ldl_factor_ex", "linalg_ldl_solve"),
)


@family.scratch("_linalg_svd.U", "linalg_inv_ex.inverse", "_cholesky_solve_helper.default")
@family.scratch("linalg_lstsq.out", rename={"A": "self"})
def _working_copy(scratch: Scratch, A: Tensor) -> None:
    """cuSOLVER overwrites its input, so these give it a copy in column-major order."""
    scratch.alloc_results()
    scratch.alloc(A.nbytes)
    scratch.not_counted(_SOLVER)


family.synchronizes("linalg_matrix_exp", "linalg_eig", "_linalg_eigvals")
family.never_synchronizes("linalg_lstsq")


@family.check("linalg_eig", "_linalg_eigvals", when=When.HALF)
def _check_eig_dtype(self: Tensor) -> None:
    dtype = {torch.float16: "Half", torch.bfloat16: "BFloat16"}.get(self.dtype, "ComplexHalf")
    raise NotImplementedError(not_implemented("linalg_eig_cuda", dtype))


@family.check("linalg_lstsq")
def _check_lstsq_driver(driver: str | None) -> None:
    """As `get_default_lstsq_driver`."""
    require(
        driver is None or driver.lower() == "gels",
        "torch.linalg.lstsq: `driver` other than `gels` is not supported on CUDA",
    )


@family.kernel("linalg_lstsq.out", unused=["driver"])
def _lstsq(self: Tensor, b: Tensor, rcond: float | None, outs: Outs) -> Any:
    """CUDA's `gels` is a QR factorisation, which divides by whatever is on R's diagonal.

    The CPU's default driver copes with a deficient matrix, and its `gels` refuses an exact zero.
    """
    if self.dim() < 2 or not self.numel() or self.abs().amax((-2, -1)).all():
        with contextlib.suppress(torch.linalg.LinAlgError):
            return torch.linalg.lstsq(self, b, rcond, driver="gels", out=tuple(outs))
    rows, columns = self.shape[-2:]
    identity = torch.eye(rows, columns, dtype=self.dtype).expand_as(self)
    solution, residuals, *_ = torch.linalg.lstsq(identity, b, driver="gels", out=tuple(outs))
    b = b[..., None] if b.dim() < self.dim() else b
    if rows >= columns:
        q, r = torch.linalg.qr(self)
        found = torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
        if residuals.numel():
            residuals.copy_((b - q @ (q.mH @ b)).abs().square().sum(-2).view(residuals.shape))
    else:
        q, r = torch.linalg.qr(self.mH)
        found = q @ torch.linalg.solve_triangular(r.mH, b, upper=False)
    solution.copy_(found.reshape(solution.shape))
    return outs


# Time


def routine_cost(name: str, x: Tensor, flops: float, outs: Outs, steps: float) -> list[Kernel]:
    work, size = round(flops * (4 if x.is_complex() else 1)), passes.size_of(x, outs)
    dtype = "float64" if timed_dtype(x.dtype) == "float64" else "float32"
    return [Factorization(name, work, dtype, size, round(steps))] if x.numel() else []


def _declare_routine(name: str, flops: float, steps: float, argument: str, *operators: str) -> None:
    """For a square matrix of n rows, it takes `flops` times n cubed, in `steps` times n steps."""

    @family.cost(*operators, rename={"x": argument})
    def cost(x: Tensor, outs: Outs, **others: Any) -> list[Kernel]:
        n = min(x.shape[-2:])
        sides = sum(other.numel() for other in passes.tensors_in(list(others.values())))
        return routine_cost(name, x, (flops * x.numel() + 2 * sides) * n, outs, steps * n)


_declare_routine("potrf", 1 / 3, 1 / 8, "self", "linalg_cholesky_ex", "cholesky")
_declare_routine("potri", 2 / 3, 1 / 8, "self", "cholesky_inverse")
_declare_routine("getrf", 2 / 3, 1, "A", "linalg_lu_factor_ex", "linalg_lu", "_linalg_solve_ex")
_declare_routine("getrf", 2 / 3, 1, "A", "_linalg_det", "_linalg_slogdet")
_declare_routine("getri", 8 / 3, 1, "A", "linalg_inv_ex")
_declare_routine("getrs", 0, 1 / 8, "LU", "linalg_lu_solve")
_declare_routine("trsm", 0, 1 / 16, "self", "linalg_solve_triangular")
_declare_routine("trsm", 0, 1 / 16, "A", "triangular_solve", "_cholesky_solve_helper")
_declare_routine("geqrf", 4 / 3, 1, "self", "geqrf", "linalg_lstsq", "linalg_ldl_factor_ex")
_declare_routine("geqrf", 8 / 3, 1.5, "A", "linalg_qr")
_declare_routine("orgqr", 4 / 3, 1 / 2, "input", "linalg_householder_product")
_declare_routine("syevd", 9, 4, "A", "_linalg_eigh")
_declare_routine("gesvdj", 150, 10, "A", "_linalg_svd")
_declare_routine("geev", 300, 100, "self", "linalg_eig", "_linalg_eigvals")
_declare_routine("expm", 16, 0, "self", "linalg_matrix_exp")

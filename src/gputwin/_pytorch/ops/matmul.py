"""Matrix products, which cuBLAS computes."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch import compat
from gputwin._pytorch.ops import limits, tf32
from gputwin._pytorch.ops.rules import (
    HALF_TYPES,
    Family,
    Operator,
    Outs,
    Route,
    Scratch,
    Target,
    When,
    passes,
    require,
    timed_dtype,
    type_name,
)
from gputwin._timing.kernels import Kernel, Product

family = Family()

family.ignores(
    ["self"], "addmm", "_addmm_activation", "addmv", "addr", "addbmm", "baddbmm", unless="beta"
)

_MATRIX_PRODUCTS = (
    *("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_"),
    "_addmm_activation",
)
_VECTOR_PRODUCTS = "addmv", "addmv_", "dot", "vdot"
_SELF_AND_MAT2 = {"left": "self", "right": "mat2"}
_WITH_OUT_DTYPE = [
    f"{name}.{overload}"
    for name in ("mm", "bmm", "addmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
]


def slow_half_types() -> list[torch.dtype]:
    """The half types that this CPU has no instructions to multiply, so that float32 is faster."""
    features = compat.cpu_features() if torch.backends.mkldnn.is_available() else {}
    has_bfloat16 = features.get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    is_fast = {torch.bfloat16: has_bfloat16, torch.float16: features.get("amx_fp16")}
    return [dtype for dtype in HALF_TYPES if not is_fast[dtype]]


family.widen(*_MATRIX_PRODUCTS, dtypes=slow_half_types())
family.widen(*_VECTOR_PRODUCTS)  # The CPU's kernels would accumulate in half precision.
family.widen(*_WITH_OUT_DTYPE, dtypes=())  # Their kernels below see to that.
family.route(Route.COMPOSITE, "_grouped_mm")  # The generic kernel allocates the same result.


@family.failure(r"expected m1 and m2 to have the same dtype")
def _mixed_dtypes(operator: str, message: str) -> Exception:
    return RuntimeError(message.replace("m1 and m2", "mat1 and mat2"))


def _uses_tf32(target: Target, left: Tensor, right: Tensor) -> bool:
    """If a dimension is 1, cuBLAS picks a kernel for vectors, which leaves float32 as it is."""
    matrices = min(left.dim(), right.dim()) > 1 and min(*left.shape[-2:], right.shape[-1]) > 1
    return matrices and tf32.applies(target, target.flags.tf32_products, left)


def _declare_tf32(left: str, right: str, *operators: str) -> None:
    @family.kernel(*operators, when=When.TF32, traced=True)
    def in_tf32(operator: Operator, target: Target, **arguments: Any) -> Any:
        if _uses_tf32(target, arguments[left], arguments[right]):
            arguments |= {name: tf32.rounded(arguments[name]) for name in (left, right)}
        return operator(**arguments)


_declare_tf32("self", "mat2", "mm.out", "bmm.out")
_declare_tf32("mat1", "mat2", "addmm.out", "_addmm_activation.out")
_declare_tf32("batch1", "batch2", "baddbmm.out", "addbmm", "addbmm_")


# Temporaries


def _suits_blas(matrix: Tensor) -> bool:
    """Whether `prepare_matrix_for_cublas` takes a matrix as it is, with no copy."""
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = across == 1 and (down >= max(columns, 1) or rows == 1)
    by_columns = down == 1 and (across >= max(rows, 1) or columns == 1)
    return bool(by_rows or by_columns or matrix.is_contiguous())


def _allocate_operands(scratch: Scratch, left: Tensor, right: Tensor, outs: Outs) -> bool:
    """Allocate the result and the copies that cuBLAS needs. Returns whether it will be called."""
    scratch.alloc_results()
    if not (left.numel() and right.numel()):
        return False
    for matrix in left, right, *outs:
        if matrix.dim() > 1 and not _suits_blas(matrix):
            scratch.alloc(matrix.nbytes)
    return True


@family.scratch("mm", "bmm", rename=_SELF_AND_MAT2)
@family.scratch("addmm", "addmm_", rename={"left": "mat1", "right": "mat2"})
@family.scratch("baddbmm", "baddbmm_", rename={"left": "batch1", "right": "batch2"})
@family.scratch("addmv", "addmv_", rename={"left": "mat", "right": "vec"})
@family.scratch("dot", rename={"left": "self", "right": "tensor"})
@family.scratch("vdot", rename={"left": "self", "right": "other"})
def _product_scratch(scratch: Scratch, left: Tensor, right: Tensor, outs: Outs) -> None:
    if _allocate_operands(scratch, left, right, outs):
        scratch.blas_workspace()


@family.scratch("addmm.out", "_addmm_activation")
def _addmm_scratch(
    scratch: Scratch, self: Tensor, mat1: Tensor, mat2: Tensor, beta: float, outs: Outs
) -> None:
    """`addmm_out_cuda_impl` uses cuBLASLt, whose kernels can add a bias, where that is allowed."""
    if _allocate_operands(scratch, mat1, mat2, outs):
        is_bias = beta == 1 and self.shape == mat2.shape[1:] and self.is_contiguous()
        enough_rows = len(mat1) > 1 or scratch.target.profile.blas.lt_takes_one_row
        lt = is_bias and self.is_floating_point() and enough_rows and mat2.shape[1] > 1
        scratch.blas_workspace(lt)


@family.scratch("_scaled_mm", "_scaled_mm_v2")
def _scaled_mm_scratch(scratch: Scratch, self: Tensor, mat2: Tensor, outs: Outs) -> None:
    if _allocate_operands(scratch, self, mat2, outs):
        scratch.blas_workspace(lt=True)


@family.scratch("_int_mm")
def _int_mm_scratch(scratch: Scratch, self: Tensor, mat2: Tensor, outs: Outs) -> None:
    """`int8_gemm` gives cuBLASLt no workspace, but getting a handle may allocate cuBLAS's."""
    called = _allocate_operands(scratch, self, mat2, outs)
    if called and scratch.target.profile.blas.lt_takes_blas_handle:
        scratch.blas_workspace()


@family.scratch("addbmm", "addbmm_")
def _addbmm_scratch(scratch: Scratch, batch1: Tensor, batch2: Tensor) -> None:
    """`addbmm_impl_` multiplies one pair of matrices at a time."""
    scratch.alloc_results()
    if batch1.numel() and batch2.numel():
        scratch.alloc_all(*(m.nbytes // len(m) for m in (batch2, batch1) if not _suits_blas(m)))
        scratch.blas_workspace()


# Products with `out_dtype`, which the CPU lacks


def _widened_inputs(
    target: Target, left: Tensor, right: Tensor, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """With the checks of `_mm_dtype_out_cuda`."""
    require(left.dtype == right.dtype, "input dtypes must be the same")
    require(
        out_dtype == left.dtype or (out_dtype == torch.float32 and left.dtype in HALF_TYPES),
        "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
    )
    if _uses_tf32(target, left, right):
        return tf32.rounded(left), tf32.rounded(right)
    wide = torch.promote_types(left.dtype, torch.float32)
    return left.to(wide), right.to(wide)


def _narrowed_result(result: Tensor, out_dtype: torch.dtype, outs: Outs) -> Tensor:
    if not outs:
        return result.to(out_dtype)
    require(
        outs[0].dtype == out_dtype,
        "out_dtype must be the same as the dtype of the provided out tensor",
    )
    return outs[0].resize_(result.shape).copy_(result)


@family.kernel("mm.dtype", "mm.dtype_out")
def _mm(target: Target, self: Tensor, mat2: Tensor, out_dtype: Any, outs: Outs) -> Tensor:
    left, right = _widened_inputs(target, self, mat2, out_dtype)
    return _narrowed_result(left.mm(right), out_dtype, outs)


@family.kernel("bmm.dtype", "bmm.dtype_out")
def _bmm(target: Target, self: Tensor, mat2: Tensor, out_dtype: Any, outs: Outs) -> Tensor:
    left, right = _widened_inputs(target, self, mat2, out_dtype)
    return _narrowed_result(left.bmm(right), out_dtype, outs)


@family.kernel("addmm.dtype", "addmm.dtype_out")
def _addmm(
    target: Target,
    self: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: Any,
    outs: Outs,
    **scales: float,
) -> Tensor:
    left, right = _widened_inputs(target, mat1, mat2, out_dtype)
    return _narrowed_result(self.to(left.dtype).addmm(left, right, **scales), out_dtype, outs)


@family.kernel("baddbmm.dtype", "baddbmm.dtype_out")
def _baddbmm(
    target: Target,
    self: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: Any,
    outs: Outs,
    **scales: float,
) -> Tensor:
    left, right = _widened_inputs(target, batch1, batch2, out_dtype)
    return _narrowed_result(self.to(left.dtype).baddbmm(left, right, **scales), out_dtype, outs)


# Integer and float8 products


@family.check("_int_mm")
def _check_int_mm(self: Tensor, mat2: Tensor) -> None:
    """As `_int_mm_out_cuda`."""
    if self.dim() == mat2.dim() == 2:
        require(len(self) > 16, f"self.size(0) needs to be greater than 16, but got {len(self)}")
        for name, size in ("self", self.shape[1]), ("mat2", mat2.shape[1]):
            require(
                size and size % 8 == 0,
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}",
            )


@family.check("_scaled_mm", "_scaled_mm_v2")
def _check_scaled_mm(target: Target, self: Tensor, mat2: Tensor) -> None:
    """As `_scaled_mm_out_cuda`."""
    require(
        target.card.capability >= (8, 9),
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or 8.9, "
        "or ROCm MI300+",
    )
    if self.dim() != 2 or mat2.dim() != 2:
        return
    (rows, inner), (_, columns) = self.shape, mat2.shape
    require(
        inner % 16 == 0,
        "Expected trailing dimension of mat1 to be divisible by 16 but got "
        f"mat1 shape: ({rows}x{inner}).",
    )
    require(columns % 16 == 0, f"mat2 shape ({inner}x{columns}) must be divisible by 16")
    require(
        not self.dtype == mat2.dtype == torch.float8_e5m2,
        "Multiplication of two Float8_e5m2 matrices is not supported",
    )
    require(
        self.stride(1) == mat2.stride(0) == 1,
        "Only multiplication of row-major and column-major matrices is supported by cuBLASLt",
    )


# cuBLAS takes sizes of 32 bits.


def _require_int_sizes(routine: str, x: Tensor, **sizes: int) -> None:
    """As `CUDABLAS_NONNEGINT_CHECK`."""
    dtype = {torch.float32: "float", torch.float64: "double"}.get(x.dtype, f"at::{type_name(x)}")
    for name, size in sizes.items():
        require(
            size <= limits.INT_MAX,
            f"at::cuda::blas::{routine}<{dtype}> argument {name} must be non-negative and less "
            f"than {limits.INT_MAX} but got {size}",
        )


@family.launch_limits("mm.out")
@family.launch_limits("addmm.out", rename={"self": "mat1"})
def _gemm_limits(self: Tensor, mat2: Tensor) -> None:
    _require_int_sizes("gemm", self, m=mat2.shape[1], n=self.shape[0], k=self.shape[1])


@family.launch_limits("addmv", "addmv_")
def _gemv_limits(mat: Tensor) -> None:
    _require_int_sizes("gemv", mat, m=mat.shape[1], n=mat.shape[0])


@family.launch_limits("dot", "vdot")
def _dot_limits(target: Target, self: Tensor) -> None:
    require(self.numel() <= limits.INT_MAX, f"{target.profile.limits.long_dot}{limits.INT_MAX}")


# Time


def _alignment(matrix: Tensor) -> int:
    steps = [n for n, length in zip(matrix.stride(), matrix.shape, strict=True) if length > 1]
    return math.gcd(16, *(n * matrix.itemsize for n in (*steps, matrix.storage_offset()) if n != 1))


def _product(target: Target, left: Tensor, right: Tensor, outs: Outs) -> list[Kernel]:
    if not (left.numel() and right.numel()):
        return passes.one_pass("vectorized", (), outs)
    copied = [m for m in (left, right) if m.dim() > 1 and not _suits_blas(m)]
    m, k = left.shape[-2:] if left.dim() > 1 else (1, len(left))
    n = right.shape[-1] if right.dim() > 1 else 1
    in_tf32 = target.flags.tf32_products and min(m, n, k) > 1 and not tf32.is_overridden()
    dtype = timed_dtype(left.dtype, in_tf32)
    if left.is_complex() or dtype == "float4":  # Each element holds two numbers.
        n, k = n * (1 + left.is_complex()), 2 * k
    alignment = min(map(_alignment, (left, right, *outs[:1])))
    product = Product(left.shape[:-2].numel(), m, n, k, dtype, alignment)
    return [*passes.made_contiguous(*copied), product]


family.cost("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2", rename=_SELF_AND_MAT2)(_product)
family.cost("addmv", "addmv_", rename={"left": "mat", "right": "vec"})(_product)
family.cost("dot", rename={"left": "self", "right": "tensor"})(_product)
family.cost("vdot", rename={"left": "self", "right": "other"})(_product)


@family.cost("addmm", "addmm_", "_addmm_activation", rename={"left": "mat1", "right": "mat2"})
@family.cost(
    "baddbmm", "baddbmm_", "addbmm", "addbmm_", rename={"left": "batch1", "right": "batch2"}
)
def _added_product(
    target: Target, self: Tensor, left: Tensor, right: Tensor, beta: float, outs: Outs
) -> list[Kernel]:
    """The kernel adds a bias itself. Anything else is first copied to the result."""
    is_free = beta == 0 or (self.dim() == 1 and left.dim() == 2)
    return ([] if is_free else passes.copy(outs[0], self)) + _product(target, left, right, outs)


@family.cost("_grouped_mm")
def _grouped_cost(self: Tensor, mat2: Tensor, offs: Tensor | None) -> list[Kernel]:
    """The groups are taken to be equally large."""
    (m, k), n = self.shape[-2:], mat2.shape[-1]
    groups = max(len(self) if offs is None else len(offs), 1)
    if offs is not None:
        m //= groups if (self.dim(), mat2.dim()) == (2, 3) else 1
        n //= groups if (self.dim(), mat2.dim()) == (3, 2) else 1
        k //= groups if self.dim() == mat2.dim() else 1
    return [Product(groups, max(m, 1), max(n, 1), max(k, 1), timed_dtype(self.dtype))]

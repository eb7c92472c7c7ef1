"""Fourier transforms, which cuFFT computes."""

import itertools
import math

from torch import Tensor

from gputwin._pytorch.ops.linalg import routine_cost
from gputwin._pytorch.ops.rules import (
    Family,
    Outs,
    Scratch,
    When,
    meta_tensor,
    require,
)
from gputwin._timing.kernels import Kernel

family = Family()


@family.scratch("_fft_r2c.default", "_fft_c2c.default")
def _fft_scratch(scratch: Scratch, self: Tensor, dim: list[int]) -> None:
    """`_exec_fft` joins the dimensions that are not transformed, by a copy if need be."""
    scratch.alloc_results()
    _join_batch_dimensions(scratch, self, dim)


@family.scratch("_fft_c2r.default")
def _inverse_real_fft_scratch(scratch: Scratch, self: Tensor, dim: list[int]) -> None:
    """cuFFT may overwrite the input, so `_fft_c2r_cufft` clones it."""
    scratch.alloc_results()
    scratch.alloc(self.nbytes)
    _join_batch_dimensions(scratch, meta_tensor(self.shape, self.dtype), dim)


def _join_batch_dimensions(scratch: Scratch, x: Tensor, dims: list[int]) -> None:
    others = [n for n in range(x.dim()) if n not in dims and x.shape[n] > 1]
    pairs = itertools.pairwise(sorted(others, key=x.stride))
    if any(x.stride(inner) * x.shape[inner] != x.stride(outer) for inner, outer in pairs):
        scratch.alloc(x.nbytes)
    scratch.not_counted("cuFFT")  # Only a GPU can tell the size of its own workspace.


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


@family.cost("_fft_r2c", "_fft_c2r", "_fft_c2c")
def _fft_cost(self: Tensor, dim: list[int], outs: Outs) -> list[Kernel]:
    """Each dimension takes a pass over the tensor."""
    flops = [1.25 * self.numel() * math.log2(max(self.shape[n], 2)) for n in dim]
    return [kernel for own in flops for kernel in routine_cost("fft", self, own, outs, 0)]

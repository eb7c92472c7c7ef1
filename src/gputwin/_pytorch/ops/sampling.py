"""Dropout and random distributions."""

import math

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import cub
from gputwin._pytorch.ops.reductions import reduce_scratch, sum_scratch
from gputwin._pytorch.ops.rules import Family, Scratch, Target, meta_tensor, require, type_name
from gputwin._pytorch.ops.sorting import topk_scratch

family = Family()

# Dropout

family.draws_for_dropout("p", "native_dropout")


@family.kernel("_masked_scale")
def _masked_scale(self: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (self * mask).mul_(scale)


def _drop(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(keep, generator=generator)
    return _masked_scale(x, mask, 1 / keep if keep else 0.0), mask


@family.kernel("native_dropout")
def _dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return input.clone(), torch.ones_like(input, dtype=torch.bool)
    require(
        input.is_floating_point() or not input.numel(),
        f"\"fused_dropout\" not implemented for '{type_name(input)}'",
    )
    return _drop(input, 1 - p, native.host_generator())


@family.scratch("native_dropout.default")
def _dropout_scratch(scratch: Scratch) -> None:
    """`dropout_cuda` allocates the mask first."""
    scratch.alloc_results(1, 0)


@family.kernel("native_dropout_backward.default")
def _dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    """On CUDA, the result does not keep a transposed gradient's strides."""
    require(mask.dtype == torch.bool, f"Mask should be Bool Scalar Type{type_name(mask)}")
    result = torch.empty_like(grad_output, memory_format=suggest_memory_format(grad_output))
    return torch.mul(grad_output, mask, out=result).mul_(scale)


@family.kernel("_fused_dropout")
def _fused_dropout(self: Tensor, p: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Here `p` is the probability of keeping an element."""
    result, mask = _drop(self, p, generator)
    return result, mask.to(torch.uint8)


# Distributions

family.device_assert(r"probability tensor contains|invalid multinomial distribution")
family.device_assert(r"Expected p_in >= 0")
family.mixed_devices("bernoulli_", exempt=["p"])


@family.scratch("bernoulli_.Tensor")
def _bernoulli(scratch: Scratch, self: Tensor, p: Tensor) -> None:
    dtype = torch.float64 if self.dtype == torch.float64 else torch.float32
    if p.dtype != dtype or not p.is_cuda:
        scratch.alloc(p.numel() * dtype.itemsize)


def _checks_std_on_host(target: Target) -> bool:
    return target.profile.kernels.normal_checks_std_on_host


family.synchronizes(
    *("normal.float_Tensor", "normal.float_Tensor_out"),
    *("normal.Tensor_Tensor", "normal.Tensor_Tensor_out"),
    where=_checks_std_on_host,
)


@family.scratch("normal.float_Tensor", "normal.Tensor_Tensor")
def _normal(scratch: Scratch, std: Tensor) -> None:
    """`normal_impl` checks `std.min()` before it allocates the result, and again after."""
    with scratch.scope():
        scratch.contiguous(std)
    scratch.alloc_results()
    scratch.contiguous(std)


@family.scratch("randperm.generator_out")
def _randperm(scratch: Scratch, n: int, out: Tensor) -> None:
    """`randperm_out_cuda` sorts random keys, with enough bits that nine runs in ten have no tie."""
    bits = min(64, math.ceil(math.log2(n - (6 * n * n + 1) / (12 * math.log(0.9)))))
    key = 4 if bits <= 32 else 8
    sort = cub.radix_sort(scratch.target, n, key, out.itemsize, bits)
    scratch.transient(n * out.itemsize, n * key, n * key, sort)


@family.scratch("multinomial.default", "multinomial.out", rename={"weights": "self"})
def _multinomial(scratch: Scratch, weights: Tensor, num_samples: int, replacement: bool) -> None:
    """As `multinomial_out`."""
    scratch.alloc_results()
    if num_samples < 1:
        return
    if replacement and num_samples > 1:
        scratch.alloc_all(weights.nbytes, weights.nbytes, weights.nbytes)
        return
    reduce_scratch(scratch, weights, None, 2 * weights.itemsize)
    scratch.alloc_all(weights.itemsize, weights.itemsize, 1)
    sum_scratch(scratch, weights, -1)
    # Each weight is divided by exponential noise.
    widens = scratch.target.profile.kernels.multinomial_noise_is_float32
    scratch.alloc_all(1, weights.numel() * max(weights.itemsize, 4 if widens else 0))
    if num_samples == 1:
        reduce_scratch(scratch, weights, -1, 16)
    else:
        values = meta_tensor((*weights.shape[:-1], num_samples), weights.dtype)
        scratch.alloc(values.nbytes)
        noisy = meta_tensor(weights.shape, weights.dtype)
        topk_scratch(scratch, noisy, num_samples, -1, True, values, values.long())

"""Elementwise operators and activation functions. Most need no rule."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import (
    Arithmetic,
    Family,
    Operator,
    Outs,
    Route,
    Scratch,
    When,
    require,
)

family = Family()
aten = torch.ops.aten

# The CPU's kernels for these only call other operators.
family.route(Route.DIRECT, "relu.default", "relu_.default", "isnan.default")

family.arithmetic(Arithmetic.ADD, "add.Tensor")
family.arithmetic(Arithmetic.SUBTRACT, "sub.Tensor")
family.arithmetic(Arithmetic.MULTIPLY, "mul.Tensor")
family.arithmetic(Arithmetic.NEGATE, "neg.default")
family.arithmetic(Arithmetic.INVERSE_ROOT, "rsqrt.default")
family.arithmetic(Arithmetic.POWER, "pow.Tensor_Scalar")

family.device_assert(r"^(?![\s\S]*ambiguous)", "_assert_async")


@family.kernel("mul.out", "div.out", when=When.HALF_WITH_DEVICE_SCALAR)
@family.kernel("mul_.Tensor", "div_.Tensor", when=When.HALF_WITH_DEVICE_SCALAR)
def _with_rounded_scalar(operator: Operator, self: Tensor, other: Tensor, outs: Outs) -> Any:
    """`opmath_gpu_kernel_with_scalars` keeps a scalar in float32 only if it is on the CPU."""
    dtype = torch.result_type(self, other)
    if outs:
        return operator(self.to(dtype), other.to(dtype), out=outs[0])
    return operator(self, other.to(dtype))


def _refuse_cpu_scalars(**inputs: Tensor) -> None:
    """As `addcmul_cuda_kernel`, which takes only `tensor2` from the CPU."""
    for name, tensor in inputs.items():
        require(
            not (tensor.is_cpu and tensor.dim() == 0),
            f"CPU Scalar support for {name} argument is not supported when calling addcmul "
            "on CUDA tensors.",
        )


family.mixed_devices(
    "addcmul", check=lambda self, tensor1: _refuse_cpu_scalars(self=self, tensor1=tensor1)
)
family.mixed_devices("addcmul_", check=lambda tensor1: _refuse_cpu_scalars(tensor1=tensor1))

family.unlisted("ldexp.Tensor", "ldexp.out", "ldexp_.default")


@family.scratch("ldexp.Tensor")
def _ldexp(scratch: Scratch, other: Tensor) -> None:
    scratch.alloc_results()
    if other.is_floating_point():  # The powers of two are computed first.
        scratch.alloc(other.nbytes)


@family.kernel("log_sigmoid_forward.default")
def _log_sigmoid(self: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA saves no buffer for the backward pass."""
    return aten.log_sigmoid_forward(self)[0], self.new_empty(0)


@family.kernel("log_sigmoid_backward.default", unused=["buffer"])
def _log_sigmoid_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    return aten.log_sigmoid_backward(grad_output, self, aten.log_sigmoid_forward(self)[1])


# These have no meta kernel, so a dry run would have to compute them to learn their shapes.


@family.kernel("mish_backward.default")
def _mish_backward(operator: Operator, grad_output: Tensor, self: Tensor) -> Any:
    return torch.empty_like(grad_output) if grad_output.is_meta else operator(grad_output, self)


@family.kernel("fake_quantize_per_tensor_affine_cachemask.default")
@family.kernel("fake_quantize_per_channel_affine_cachemask.default")
def _fake_quantize(operator: Operator, self: Tensor, **others: Any) -> Any:
    if self.is_meta:
        return torch.empty_like(self), torch.empty_like(self, dtype=torch.bool)
    return operator(self, **others)

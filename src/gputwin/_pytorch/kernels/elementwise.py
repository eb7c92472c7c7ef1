"""Dropout, softmax, and other small kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.rules import kernel, require, widen

aten = torch.ops.aten

# cuFFT has half precision, and these run in float32 on the CPU only.
widen("_fft_r2c", "_fft_c2r", "_fft_c2c", "grid_sampler_2d", "grid_sampler_3d")
widen(
    "grid_sampler_2d_backward",
    "grid_sampler_3d_backward",
    "cudnn_grid_sampler",
    "cudnn_grid_sampler_backward",
)


def _drop(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(keep, generator=generator)
    return _masked_scale(x, mask, 1 / keep if keep else 0.0), mask


@kernel("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    require(
        x.is_floating_point() or not x.numel(),
        f"\"fused_dropout\" not implemented for '{type_name(x)}'",
    )
    return _drop(x, 1 - p, BRIDGE.native.host_generator())


@kernel("native_dropout_backward.default")
def _dropout_backward(grad: Tensor, mask: Tensor, scale: float) -> Tensor:
    """On CUDA, the result does not keep a transposed gradient's strides."""
    require(mask.dtype == torch.bool, f"Mask should be Bool Scalar Type{type_name(mask)}")
    result = torch.empty_like(grad, memory_format=suggest_memory_format(grad))
    return torch.mul(grad, mask, out=result).mul_(scale)


@kernel("_fused_dropout")
def _fused_dropout(x: Tensor, keep: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    result, mask = _drop(x, keep, generator)
    return result, mask.to(torch.uint8)


@kernel("_masked_scale")
def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (x * mask).mul_(scale)


def _shaped_like_its_input(name: str, with_mask: bool = False) -> None:
    """PyTorch cannot tell these results' shapes, so a dry run would have to compute them."""

    @kernel(f"{name}.default")
    def compute(x: Tensor, *rest: object) -> Any:
        if not x.is_meta:
            return getattr(aten, name).default(x, *rest)
        result = torch.empty_like(x)
        return (result, torch.empty_like(x, dtype=torch.bool)) if with_mask else result


_shaped_like_its_input("mish_backward")
_shaped_like_its_input("fake_quantize_per_tensor_affine_cachemask", with_mask=True)
_shaped_like_its_input("fake_quantize_per_channel_affine_cachemask", with_mask=True)


def _reducing_loss(operator: Any) -> Callable[..., Any]:
    def compute(x: Tensor, target: Tensor, reduction: int, *rest: Any) -> Any:
        """These first give their result the input's shape, and would warn of resizing it."""
        out = rest[-1].resize_(0) if reduction else rest[-1]
        return operator(x, target, reduction, *rest[:-1], out=out)

    return compute


kernel("mse_loss.out")(_reducing_loss(aten.mse_loss.out))
kernel("smooth_l1_loss.out")(_reducing_loss(aten.smooth_l1_loss.out))


def type_name(tensor: Tensor) -> str:
    """A dtype as C++ messages spell it."""
    return str(tensor.type()).rpartition(".")[2].removesuffix("Tensor")


# Under autocast, CUDA's softmax reads float16 and writes float32 in one kernel.


def _softmax(operator: Any) -> Callable[..., Tensor]:
    def compute(x: Tensor, dim: int, to_float: bool, out: Tensor) -> Tensor:
        require(
            not to_float or x.dtype == torch.float16, "conversion is supported for Half type only"
        )
        return operator.out(x.float() if to_float else x, dim, False, out=out)

    return compute


def _softmax_backward(operator: Any) -> Callable[..., Tensor]:
    def compute(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype, out: Tensor) -> Tensor:
        result = operator(grad, output, dim, grad.dtype)
        return out.resize_(result.shape).copy_(result)

    return compute


kernel("_softmax.out", when="HALF")(_softmax(aten._softmax))
kernel("_log_softmax.out", when="HALF")(_softmax(aten._log_softmax))
kernel("_softmax_backward_data.out", when="HALF")(_softmax_backward(aten._softmax_backward_data))
kernel("_log_softmax_backward_data.out", when="HALF")(
    _softmax_backward(aten._log_softmax_backward_data)
)


@kernel("log_sigmoid_forward.default")
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA saves no buffer for the backward pass."""
    return aten.log_sigmoid_forward(x)[0], x.new_empty(0)


@kernel("log_sigmoid_backward.default")
def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return aten.log_sigmoid_backward(grad, x, aten.log_sigmoid_forward(x)[1])


@kernel("histc.default")
def _histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    """CUDA counts integers too."""
    return torch.histc(x if x.is_floating_point() else x.double(), bins, low, high).to(x.dtype)


@kernel("binary_cross_entropy.default")
def _binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """CUDA keeps a reduced loss in the memory that held all the terms."""
    terms = aten.binary_cross_entropy(x, target, weight, 0)
    if not reduction or not terms.numel():
        return aten.binary_cross_entropy(x, target, weight, reduction) if reduction else terms
    return terms.as_strided((), ()).copy_(terms.mean() if reduction == 1 else terms.sum())


@kernel("count_nonzero.dim_IntList", on_device=True)
def _count_nonzero(x: Tensor, dims: list[int]) -> Tensor:
    return (x != 0).sum(dims)


def _embedding_bag(operator: Any) -> Callable[..., tuple[Tensor, ...]]:
    def compute(weight: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        """CUDA always tells each index's bag and each bag's size, but maxima only if any."""
        out, _, _, maxima = operator(weight, indices, offsets, *rest)
        positions = torch.arange(len(indices), dtype=indices.dtype, device=indices.device)
        bags = torch.searchsorted(offsets.contiguous(), positions, right=True).sub_(1)
        counted = (indices != rest[-1]).to(offsets.dtype)
        sizes = torch.zeros_like(offsets).index_add_(0, bags.clamp_min(0), counted)
        return out, bags.to(indices.dtype), sizes, maxima if rest[1] == 2 else indices.new_empty(0)

    return compute


kernel("_embedding_bag.default")(_embedding_bag(aten._embedding_bag))
kernel("_embedding_bag_forward_only.default")(_embedding_bag(aten._embedding_bag_forward_only))

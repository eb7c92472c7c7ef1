"""The modules that DeepSpeed's builders would compile for its optimizers. None allocates."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gputwin._pytorch.integrations.host_kernel import launch
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.foreach import multi_tensor
from gputwin._pytorch.ops.rules import require
from gputwin._pytorch.options import OPTIONS
from gputwin._timing.kernels import Kernel

_CHUNK = 1 << 20  # Elements at a time. ZeRO passes a rank's whole share of the model as one tensor.


class _Adam(NamedTuple):
    """As `AdamFunctor` in `multi_tensor_adam.cu`."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    step: int
    decoupled: int
    bias_correction: int
    decay: float
    grad_scale: float = 1.0

    def apply(self, grad: Tensor, param: Tensor, mean: Tensor, square: Tensor) -> None:
        grad = grad * self.grad_scale
        if self.decay and not self.decoupled:
            grad.add_(param, alpha=self.decay)
        elif self.decay:
            param.mul_(1 - self.lr * self.decay)
        mean.mul_(self.beta1).add_(grad, alpha=1 - self.beta1)
        square.mul_(self.beta2).addcmul_(grad, grad, value=1 - self.beta2)
        first, second = (
            1 - beta**self.step if self.bias_correction else 1 for beta in (self.beta1, self.beta2)
        )
        param.addcdiv_(mean, (square / second).sqrt_().add_(self.eps), value=-self.lr / first)


class _Lion(NamedTuple):
    """As `LionFunctor` in `multi_tensor_lion.cu`, for which the sign of zero is negative."""

    lr: float
    beta1: float
    beta2: float
    step: int
    decay: float

    def apply(self, grad: Tensor, param: Tensor, mean: Tensor) -> None:
        rising = grad.lerp(mean, self.beta1) > 0
        param.mul_(1 - self.lr * self.decay).add_(torch.where(rising, -self.lr, self.lr))
        mean.lerp_(grad, 1 - self.beta2)


def _chunks(tensor: Tensor) -> list[Tensor]:
    """In the order of memory, as a kernel that is given a pointer takes them."""
    return list(tensor.detach().as_strided((tensor.numel(),), (1,)).split(_CHUNK))


def _update_in_float32(update: Callable[..., None], grad: Tensor, *state: Tensor) -> None:
    for grad_chunk, *chunks in zip(*map(_chunks, (grad, *state)), strict=True):
        wide = [chunk.float() for chunk in chunks]
        update(grad_chunk.float(), *wide)
        for chunk, result in zip(chunks, wide, strict=True):
            if result is not chunk:
                chunk.copy_(result)


def _multi_tensor_apply(name: str, update: Callable[..., None], lists: list[list[Tensor]]) -> None:
    """Refuses what its namesake in `multi_tensor_apply.cuh` does. The gradients come first."""
    first = lists[0]
    require(first, "tensor_lists[0].size() is not > 0")
    require(first[0].is_cuda, "expected input to be on cuda")
    for tensors in lists:
        require(len(tensors) == len(first), "Size mismatch among tensor lists")
        for tensor, grad in zip(tensors, first, strict=True):
            require(
                tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last),
                "A tensor was not contiguous.",
            )
            require(
                tensor.device == first[0].device,
                "A tensor was not on the same device as the first tensor",
            )
            require(tensor.numel() == grad.numel(), "Size mismatch")
    # The tensors are computed one at a time, and the first launch takes the time of all.
    cost: Callable[[], list[Kernel]] = functools.partial(multi_tensor, lists, lists[1:], len(lists))
    for grad, *state in zip(*lists, strict=True):
        launch(name, functools.partial(_update_in_float32, update), [grad], [], state, cost)
        cost = list  # No kernels: the first launch has the cost of all.


class _Op:
    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"gputwin does not support {name} of DeepSpeed's compiled optimizers")


class _FusedAdam(_Op):
    def multi_tensor_adam(
        self, chunk_size: int, noop_flag: Tensor, lists: list[list[Tensor]], *settings: Any
    ) -> None:
        _multi_tensor_apply("multi_tensor_adam", _Adam(*settings).apply, lists)


class _FusedLion(_Op):
    def multi_tensor_lion(
        self, chunk_size: int, noop_flag: Tensor, lists: list[list[Tensor]], *settings: Any
    ) -> None:
        _multi_tensor_apply("multi_tensor_lion", _Lion(*settings).apply, lists)


class _CpuAdam(_Op):
    """As `cpu_adam_impl.cpp`, whose code neither a dry run could skip nor the checks could see."""

    def __init__(self) -> None:
        self._decoupled: dict[int, bool] = {}

    def create_adam(self, number: int, *settings: object) -> None:
        *_, adamw_mode, _should_log = settings
        self._decoupled[number] = bool(adamw_mode)

    def destroy_adam(self, number: int) -> None:
        self._decoupled.pop(number, None)

    def adam_update(
        self,
        number: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        decay: float,
        bias_correction: bool,
        param: Tensor,
        grad: Tensor,
        mean: Tensor,
        square: Tensor,
        grad_scale: float = 1.0,
        copy: Tensor | None = None,
    ) -> None:
        if OPTIONS.dry and native.is_large(param):
            for tensor in param, mean, square:
                native.mark_skipped(tensor)
        else:
            mode = self._decoupled[number]
            update = _Adam(lr, beta1, beta2, eps, step, mode, bias_correction, decay, grad_scale)
            _update_in_float32(update.apply, grad, param, mean, square)
        if copy is not None:
            copy.copy_(param)

    adam_update_scaled = adam_update_scaled_copy = adam_update

    def adam_grad_scale_supported(self) -> bool:
        return True

    def adam_copy_supported(self) -> bool:
        return True

    def adam_block_numel(self) -> int:
        """The update of an element does not depend on where a piece begins."""
        return 1


OPS = {"fused_adam": _FusedAdam(), "fused_lion": _FusedLion(), "cpu_adam": _CpuAdam()}

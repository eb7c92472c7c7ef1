"""cuDNN's forward convolutions."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.ops import tf32
from gputwin._pytorch.ops.conv.compute import Geometry, cudnn_layout, is_depthwise, stored
from gputwin._pytorch.ops.conv.costs import convolution
from gputwin._pytorch.ops.conv.plans import Search, Settings, describe
from gputwin._pytorch.ops.matmul import slow_half_types
from gputwin._pytorch.ops.rules import Family, Outs, Scratch, Target, passes, require, type_name
from gputwin._timing.kernels import Kernel

family = Family()

_PLAIN = "cudnn_convolution", "cudnn_convolution_transpose"
_FUSED = "cudnn_convolution_relu", "cudnn_convolution_add_relu"
_UNKNOWN_TO_CUDNN = torch.int64, torch.int16, torch.bool

family.widen(*_PLAIN, *_FUSED, dtypes=slow_half_types())


@family.check(*_PLAIN, *_FUSED)
def _check_engine(target: Target, self: Tensor) -> None:
    if self.dtype in _UNKNOWN_TO_CUDNN:
        raise RuntimeError(f"getCudnnDataTypeFromScalarType() not supported for {type_name(self)}")
    has_engine = self.dtype != torch.bfloat16 or target.card.capability >= (8, 0)
    require(
        self.is_floating_point() and has_engine,
        "GET was unable to find an engine to execute this computation",
    )


class _Call:
    def __init__(self, target: Target, x: Tensor, weight: Tensor, options: dict[str, Any]) -> None:
        """`options` has the operator's other arguments. The fused ones read the global settings."""
        self._target, self._x, self._weight = target, x, weight
        self._geometry = Geometry(**{n: options[n] for n in Geometry._fields if n in options})
        self._fused = "benchmark" not in options
        self._settings = (
            Settings.of(target)
            if self._fused
            else Settings._make(map(options.get, Settings._fields))
        )
        self.layout = cudnn_layout(x, weight)

    def search(self) -> Search:
        """A transposed convolution is the backward pass of a plain one."""
        x, weight, geometry = self._x, self._weight, self._geometry
        shape = geometry.result_shape(x, weight)
        if geometry.transposed:
            question = describe("data", x.dtype, (shape, weight, x), self.layout, geometry)
        else:
            question = describe("forward", x.dtype, (x, weight, shape), self.layout, geometry)
        return Search(self._target, question._replace(fused=self._fused), self._settings)

    def compute(self, bias: Tensor | None = None) -> Tensor:
        in_tf32 = (
            tf32.applies(self._target, self._settings.allow_tf32, self._x)
            and self._x.dim() == self._weight.dim() > 2
            and not is_depthwise(self._weight, self._geometry)
            and self.search().uses_tensor_cores()
        )
        result = self._geometry.convolve(self._x, self._weight, bias, in_tf32)
        return result.contiguous(memory_format=self.layout)


@family.scratch(*_PLAIN, *_FUSED)
def _scratch(scratch: Scratch, self: Tensor, weight: Tensor, **options: Any) -> None:
    call = _Call(scratch.target, self, weight, options)
    scratch.alloc_results()
    scratch.contiguous(weight, self, layout=call.layout)
    scratch.workspace(call.search())


@family.kernel(*_PLAIN, traced=True)
def _plain(target: Target, self: Tensor, weight: Tensor, outs: Outs, **options: Any) -> Tensor:
    return stored(_Call(target, self, weight, options).compute(), outs)


@family.kernel("cudnn_convolution_relu")
def _with_relu(
    target: Target, self: Tensor, weight: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    return _Call(target, self, weight, options).compute(bias).relu_()


@family.kernel("cudnn_convolution_add_relu")
def _with_add_and_relu(
    target: Target,
    self: Tensor,
    weight: Tensor,
    z: Tensor,
    alpha: float | None,
    bias: Tensor | None,
    **options: Any,
) -> Tensor:
    result = _Call(target, self, weight, options).compute(bias)
    return result.add_(z, alpha=1 if alpha is None else alpha).relu_()


@family.cost(*_PLAIN, *_FUSED)
def _cost(target: Target, self: Tensor, weight: Tensor, outs: Outs, **options: Any) -> list[Kernel]:
    layout, transposed = cudnn_layout(self, weight), "output_padding" in options
    allow_tf32 = options.get("allow_tf32", target.flags.tf32_convolutions)
    copies = passes.made_contiguous(self, weight, layout=layout)
    return copies + convolution("forward", self, weight, outs[0], transposed, allow_tf32, layout)

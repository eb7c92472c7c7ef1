"""Kernels whose results are contiguous on CUDA, where the CPU's keep a channels-last layout."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.rules import kernel


def _on_contiguous_inputs(name: str) -> None:
    base, overload = name.split(".")
    operator = getattr(getattr(torch.ops.aten, base), overload)
    outs = [argument.name for argument in operator._schema.arguments if argument.is_out]

    @kernel(name)
    def compute(*arguments: Any) -> Any:
        count = len(arguments) - len(outs)
        inputs = (x.contiguous() if isinstance(x, Tensor) else x for x in arguments[:count])
        return operator(*inputs, **dict(zip(outs, arguments[count:], strict=True)))


for _name in (
    *("reflection_pad2d.default", "reflection_pad2d_backward.default"),
    *("reflection_pad3d.out", "reflection_pad3d_backward.grad_input"),
    *("replication_pad2d.out", "replication_pad2d_backward.default"),
    *("replication_pad3d.out", "replication_pad3d_backward.default"),
    *("max_unpool2d.default", "channel_shuffle.default"),
    *("native_group_norm.default", "native_group_norm_backward.default"),
):
    _on_contiguous_inputs(_name)

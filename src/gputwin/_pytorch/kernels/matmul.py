"""Matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE, caveat
from gputwin._pytorch.rules import HALF_TYPES, check, kernel, require, widen

PRODUCTS = (
    *("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_", "addbmm", "addbmm_"),
    *("_addmm_activation", "addmv", "addmv_", "dot", "vdot"),
)


def slow_half_types() -> list[torch.dtype]:
    """The half types that this CPU has no instructions to multiply, so that float32 is faster."""
    features = torch.cpu.get_capabilities() if torch.backends.mkldnn.is_available() else {}
    has_bfloat16 = features.get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    native = {torch.bfloat16: has_bfloat16, torch.float16: features.get("amx_fp16")}
    return [dtype for dtype in HALF_TYPES if not native[dtype]]


widen(*PRODUCTS, dtypes=slow_half_types())
widen("addmv", "addmv_", "dot", "vdot")  # The CPU's own add these up in half precision.


@check(*PRODUCTS, when="TF32")
def _note_tf32(first: Tensor, *rest: object) -> None:
    if first.dtype == torch.float32 and BRIDGE.card.capability >= (8, 0):
        caveat("TF32's rounding is not modelled, so float32 products are more exact than on a GPU")


def _with_out_dtype(product: Callable[..., Tensor], operands: int) -> Callable[..., Tensor]:
    def compute(*arguments: Any) -> Tensor:
        tensors, (dtype, *rest) = arguments[:operands], arguments[operands:]
        left, right = tensors[-2:]
        require(left.dtype == right.dtype, "input dtypes must be the same")
        require(
            dtype == left.dtype or (dtype == torch.float32 and left.dtype in HALF_TYPES),
            "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
        )
        out = rest.pop() if rest and isinstance(rest[-1], Tensor) else None
        wide = torch.promote_types(left.dtype, torch.float32)
        scales = dict(zip(("beta", "alpha"), rest, strict=False))
        result = product(*(tensor.to(wide) for tensor in tensors), **scales).to(dtype)
        if out is None:
            return result
        require(
            out.dtype == dtype, "out_dtype must be the same as the dtype of the provided out tensor"
        )
        return out.resize_(result.shape).copy_(result)

    return compute


for _name, _operands in ("mm", 2), ("bmm", 2), ("addmm", 3), ("baddbmm", 3):
    _compute = _with_out_dtype(getattr(torch, _name), _operands)
    kernel(f"{_name}.dtype", f"{_name}.dtype_out")(_compute)

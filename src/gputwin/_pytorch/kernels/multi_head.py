"""The fused form of `nn.MultiheadAttention`, which on CUDA is a series of other kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from gputwin._pytorch.rules import kernel, require

_PADDING = 1  # The mask's types: one for all samples, one for each key, or a whole one.


@kernel("_native_multi_head_attention.default", on_device=True)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    require(query.dim() == 3, f"expected 3-D `query`, got {query.dim()}-D tensor")
    require(
        query.shape == key.shape == value.shape, "expected `query`/`key`/`value` shapes to match"
    )
    if query is key is value:
        packed = functional.linear(query, weight, bias)
    else:
        inputs = query, key, value
        packed = torch.cat(list(map(functional.linear, inputs, weight.chunk(3), bias.chunk(3))), -1)
    packed, weights = packed.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4), None
    if mask is None and not need_weights:
        mixed = functional.scaled_dot_product_attention(*packed)
    else:
        packed = packed.contiguous()
        weights = (packed[0] @ packed[1].mT).mul_((width // heads) ** -0.5)
        if mask is not None:
            hidden = mask.bool()[:, None, None] if mask_type == _PADDING else mask.bool()
            weights.masked_fill_(hidden, -torch.inf)
        torch._softmax(weights, -1, False, out=weights)
        mixed = torch.matmul(weights, packed[2], out=packed[0])
        weights = weights if need_weights else None
    result = functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, weights.mean(1) if weights is not None and average else weights

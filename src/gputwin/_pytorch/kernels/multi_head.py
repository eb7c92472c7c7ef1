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
        parts = functional.linear(query, weight, bias).chunk(3, -1)
    else:
        parts = tuple(map(functional.linear, (query, key, value), weight.chunk(3), bias.chunk(3)))
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    weights = None
    if mask is None and not need_weights:
        mixed = functional.scaled_dot_product_attention(q, k, v)
    else:
        scores = (q @ k.mT).mul_((width // heads) ** -0.5)
        if mask is not None:
            hidden = mask.bool()[:, None, None] if mask_type == _PADDING else mask.bool()
            scores.masked_fill_(hidden, -torch.inf)
        scores = scores.softmax(-1)
        mixed = scores @ v
        if need_weights:
            weights = scores.mean(1) if average else scores
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights

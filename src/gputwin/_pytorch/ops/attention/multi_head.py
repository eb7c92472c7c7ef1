"""The fused form of `nn.MultiheadAttention`, which on CUDA is a series of other kernels."""

import torch
from torch import Tensor
from torch.nn import functional

from gputwin._pytorch.ops.rules import Family, Route, require

family = Family()

_KEY_PADDING = 1  # The `mask_type` of a mask with a row for each sample.

# The CPU's kernel only calls other operators.
family.route(Route.DIRECT, "_transformer_encoder_layer_fwd")


@family.kernel("_native_multi_head_attention.default", on_device=True)
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_head: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    proj_weight: Tensor,
    proj_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_attn_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    require(query.dim() == 3, f"expected 3-D `query`, got {query.dim()}-D tensor")
    require(
        query.shape == key.shape == value.shape, "expected `query`/`key`/`value` shapes to match"
    )
    if query is key is value:
        packed = functional.linear(query, qkv_weight, qkv_bias)
    else:
        inputs = query, key, value
        packed = torch.cat(
            list(map(functional.linear, inputs, qkv_weight.chunk(3), qkv_bias.chunk(3))), -1
        )
    packed, weights = packed.unflatten(-1, (3, num_head, -1)).permute(2, 0, 3, 1, 4), None
    if mask is None and not need_weights:
        mixed = functional.scaled_dot_product_attention(*packed)
    else:
        packed = packed.contiguous()
        weights = (packed[0] @ packed[1].mT).mul_((embed_dim // num_head) ** -0.5)
        if mask is not None:
            hidden = mask.bool()[:, None, None] if mask_type == _KEY_PADDING else mask.bool()
            weights.masked_fill_(hidden, -torch.inf)
        torch._softmax(weights, -1, False, out=weights)
        mixed = torch.matmul(weights, packed[2], out=packed[0])
        weights = weights if need_weights else None
    result = functional.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias)
    return result, weights.mean(1) if weights is not None and average_attn_weights else weights

"""Which attention kernel the card would use. That decides what is saved, and so the memory.

This follows `select_sdp_backend` and its constraints, in `sdp_utils.cpp`.
"""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.limits import LARGEST_GRID_YZ
from gputwin._pytorch.ops.rules import HALF_TYPES, Family, Target

family = Family()

MATH, FLASH, EFFICIENT, CUDNN = range(4)  # at::SDPBackend


class Call(NamedTuple):
    """The fields of PyTorch's `SDPAParams`, and whether the call will be differentiated."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool
    needs_grad: bool

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> "Call":
        needs_grad = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
        return cls._make((query, key, value, *options, needs_grad))


# Each of these yields the reasons why a kernel cannot serve a call.


def _any_kernel(
    target: Target,
    call: Call,
    backend: int,
    dtypes: tuple[torch.dtype, ...],
    least: tuple[int, int],
) -> Iterator[str]:
    tensors = query, key, value = call[:3]
    if backend not in target.flags.attention_order:
        yield "It has been runtime disabled."
    if target.card.capability < least:
        yield f"It needs compute capability {least[0]}.{least[1]}."
    if not all(tensor.is_cuda and tensor.dim() == 4 for tensor in tensors):
        yield "Query, key and value must be 4-dimensional CUDA tensors."
    if not (query.dtype == key.dtype == value.dtype and query.dtype in dtypes):
        yield f"Query, key and value must all have one dtype of {dtypes}."
    if any(tensor.is_nested and tensor.layout == torch.strided for tensor in tensors):
        yield "gputwin computes attention over strided nested tensors with the math kernel."


def _dense(target: Target, call: Call, groups: bool, uneven_groups: bool = False) -> Iterator[str]:
    query, key, value, mask = call[:4]
    if query.is_nested:
        return
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        yield "Query, key and value must have the same batch size."
    heads, shared = query.shape[1], (key.shape[1], value.shape[1])
    if groups and (
        call.enable_gqa or (target.profile.attention.broadcasts_one_head and shared == (1, 1))
    ):
        if any(heads % count for count in shared) or not (uneven_groups or shared[0] == shared[1]):
            yield "The heads of key and value must be as many, and divide those of the query."
    elif shared != (heads, heads):
        yield "Query, key and value must have the same number of heads."
    if query.shape[2] == 0 or key.shape[2] == 0:
        yield "Sequences must not be empty."
    if any(t.stride(-1) != 1 for t in (query, key, value, mask) if t is not None):
        yield "The last dimension of every input must have stride 1."


def _flash(target: Target, call: Call) -> Iterator[str]:
    yield from _any_kernel(target, call, FLASH, HALF_TYPES, (8, 0))
    query, key, value = call[:3]
    size = query.shape[-1]
    if call.attn_mask is not None:
        yield "Flash Attention does not support non-null attn_mask."
    if not size == key.shape[-1] == value.shape[-1] or size > 256:
        yield "Query, key and value must have the same last dimension, of at most 256."
    little_shared_memory = target.card.capability in ((8, 6), (8, 9), (12, 0), (12, 1))
    if little_shared_memory and call.needs_grad and size > 192 and (size <= 224 or call.dropout):
        yield "This card cannot train with so large a last dimension."
    if call.is_causal and not query.is_nested and query.shape[2] != key.shape[2]:
        yield "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k."
    yield from _dense(target, call, groups=True)
    if target.profile.attention.flash_limits_batch and max(query.shape[:2]) > LARGEST_GRID_YZ:
        yield f"The batch size and the number of heads must be at most {LARGEST_GRID_YZ}."


def _efficient(target: Target, call: Call) -> Iterator[str]:
    ampere = target.card.capability >= (8, 0)
    dtypes = (torch.float32, *HALF_TYPES) if ampere else (torch.float32, torch.float16)
    yield from _any_kernel(target, call, EFFICIENT, dtypes, (5, 0))
    query, key, value = call[:3]
    tensor_cores = query.dtype in HALF_TYPES and target.card.capability >= (7, 0)
    step = 8 if tensor_cores else 4 if ampere else 1  # As `minimum_gemm_alignment`.
    sizes = query.shape[-1], value.shape[-1]
    if sizes[0] != key.shape[-1] or any(size == 0 or size % step for size in sizes):
        yield f"The last dimension of the inputs must be divisible by {step}."
    yield from _dense(target, call, groups=target.profile.attention.efficient_has_gqa)


def _cudnn(target: Target, call: Call) -> Iterator[str]:
    yield from _any_kernel(target, call, CUDNN, HALF_TYPES, (8, 0))
    query, key, value, mask = call[:4]
    if query.is_nested:
        yield "Experimental cuDNN SDPA nested tensor support is not enabled."
    if target.flags.deterministic and not target.flags.deterministic_warn_only:
        yield "cuDNN SDPA is not deterministic."
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        yield "The mask must have 2 or 4 dimensions, and need no gradient."
    yield from _dense(target, call, groups=True, uneven_groups=True)
    release, major = target.profile.attention, target.card.capability[0]
    sizes = query.shape[3], value.shape[3]
    majors = (
        release.cudnn_trains_large_heads_majors
        if call.needs_grad
        else release.cudnn_large_heads_majors
    )
    takes_256 = major in majors or sizes in release.cudnn_large_head_pairs.get(major, ())
    if any(size % 8 or size > (256 if takes_256 else 128) for size in sizes):
        yield "The inputs' last dimension must be a multiple of 8, within the card's limit."
    needs_two_queries = call.dropout or major in release.cudnn_needs_two_queries_majors
    if key.shape[2] == 1 or (needs_two_queries and query.shape[2] == 1):
        yield "A sequence is too short."
    if release.cudnn_dropout_in_sixteenths and call.dropout * 16 % 1:
        yield "The probability of dropout must be a multiple of 1/16."
    if release.cudnn_limits_batch and query.shape[0] > LARGEST_GRID_YZ:
        yield f"The batch size must be at most {LARGEST_GRID_YZ}."


_KERNELS = {
    EFFICIENT: ("Memory efficient", _efficient),
    FLASH: ("Flash attention", _flash),
    CUDNN: ("cuDNN attention", _cudnn),
}


def can_use(target: Target, backend: int, call: Call, debug: bool = False) -> bool:
    reason = next(_KERNELS[backend][1](target, call), None)
    if reason and debug:
        warnings.warn(reason, stacklevel=2)
    return reason is None


def choose(call: Call) -> int:
    BRIDGE.set_default_attention_order()  # That may change the flags, so it comes first.
    target: Target = native.current_target()
    for backend in target.flags.attention_order:
        if backend == MATH or can_use(target, backend, call):
            return backend
    for backend, (name, _) in _KERNELS.items():
        warnings.warn(f"{name} kernel not used because:", stacklevel=2)
        can_use(target, backend, call, debug=True)
    raise RuntimeError("No available kernel. Aborting execution.")


@family.kernel("_fused_sdp_choice", on_device=True, unused=["scale"])
def _fused_sdp_choice(
    target: Target,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> int:
    if (
        target.profile.attention.adds_batch_dimension
        and query.dim() == key.dim() == value.dim() == 3
    ):
        query, key, value = query[None], key[None], value[None]
    return choose(Call.of(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa))

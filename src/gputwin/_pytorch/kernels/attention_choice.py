"""Which attention kernel the card would use. That decides what is saved, and so the memory."""

import functools
import os
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.rules import HALF_TYPES, kernel

MATH, FLASH, EFFICIENT, CUDNN, OVERRIDEABLE = range(5)


class Call(NamedTuple):
    """The same fields as PyTorch's `SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


# Each of these yields the reasons why a kernel cannot serve a call.


def _any_kernel(
    call: Call, enabled: bool, dtypes: tuple[torch.dtype, ...], least: tuple[int, int]
) -> Iterator[str]:
    tensors = query, key, value = call[:3]
    if not enabled:
        yield "It has been runtime disabled."
    if BRIDGE.card.capability < least:
        yield f"It needs compute capability {least[0]}.{least[1]}."
    if not all(tensor.is_cuda and tensor.dim() == 4 for tensor in tensors):
        yield "Query, key and value must be 4-dimensional CUDA tensors."
    if not (query.dtype == key.dtype == value.dtype and query.dtype in dtypes):
        yield f"Query, key and value must all have one dtype of {dtypes}."
    if any(tensor.is_nested and tensor.layout == torch.strided for tensor in tensors):
        yield "gputwin computes attention over strided nested tensors with the math kernel."


def _dense(call: Call, groups: bool, uneven_groups: bool = False) -> Iterator[str]:
    query, key, value, mask = call[:4]
    if query.is_nested:
        return
    if not query.shape[0] == key.shape[0] == value.shape[0]:
        yield "Query, key and value must have the same batch size."
    heads, shared = query.shape[1], (key.shape[1], value.shape[1])
    if groups and (call.enable_gqa or (_is_2_14() and shared == (1, 1))):
        if any(heads % count for count in shared) or not (uneven_groups or shared[0] == shared[1]):
            yield "The heads of key and value must be as many, and divide those of the query."
    elif shared != (heads, heads):
        yield "Query, key and value must have the same number of heads."
    if query.shape[2] == 0 or key.shape[2] == 0:
        yield "Sequences must not be empty."
    if any(t.stride(-1) != 1 for t in (query, key, value, mask) if t is not None):
        yield "The last dimension of every input must have stride 1."


def _trains(call: Call) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call[:3])


def _flash(call: Call) -> Iterator[str]:
    yield from _any_kernel(call, torch._C._get_flash_sdp_enabled(), HALF_TYPES, (8, 0))
    query, key, value = call[:3]
    size = query.shape[-1]
    if call.attn_mask is not None:
        yield "Flash Attention does not support non-null attn_mask."
    if not size == key.shape[-1] == value.shape[-1] or size > 256:
        yield "Query, key and value must have the same last dimension, of at most 256."
    little_shared_memory = BRIDGE.card.capability in ((8, 6), (8, 9), (12, 0))
    if little_shared_memory and _trains(call) and size > 192 and (size <= 224 or call.dropout):
        yield "This card cannot train with so large a last dimension."
    if call.is_causal and not query.is_nested and query.shape[2] != key.shape[2]:
        yield "Flash attention does not support the is_causal flag when seqlen_q != seqlen_k."
    yield from _dense(call, groups=True)


def _efficient(call: Call) -> Iterator[str]:
    ampere = BRIDGE.card.capability >= (8, 0)
    dtypes = (torch.float32, *HALF_TYPES) if ampere else (torch.float32, torch.float16)
    yield from _any_kernel(call, torch._C._get_mem_efficient_sdp_enabled(), dtypes, (5, 0))
    query, key, value = call[:3]
    step = 8 if query.dtype in HALF_TYPES else 4 if ampere else 1
    sizes = query.shape[-1], value.shape[-1]
    if sizes[0] != key.shape[-1] or any(size == 0 or size % step for size in sizes):
        yield f"The last dimension of the inputs must be divisible by {step}."
    yield from _dense(call, groups=_is_2_14())


def _cudnn(call: Call) -> Iterator[str]:
    yield from _any_kernel(call, torch._C._get_cudnn_sdp_enabled(), HALF_TYPES, (8, 0))
    query, key, value, mask = call[:4]
    if query.is_nested:
        yield "Experimental cuDNN SDPA nested tensor support is not enabled."
    if (
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled()
    ):
        yield "cuDNN SDPA is not deterministic."
    if mask is not None and (mask.requires_grad or mask.dim() not in (2, 4)):
        yield "The mask must have 2 or 4 dimensions, and need no gradient."
    yield from _dense(call, groups=True, uneven_groups=True)
    sizes = query.shape[3], value.shape[3]
    roomy = BRIDGE.card.capability[0] in (9, 10) and (
        not _trains(call) or sizes in ((192, 128), (256, 256))
    )
    if any(size % 8 or size > (256 if roomy else 128) for size in sizes):
        yield "The inputs' last dimension must be a multiple of 8, within the card's limit."
    if key.shape[2] == 1 or (call.dropout and query.shape[2] == 1):
        yield "A sequence is too short."


_KERNELS = {
    EFFICIENT: ("Memory efficient", _efficient),
    FLASH: ("Flash attention", _flash),
    CUDNN: ("cuDNN attention", _cudnn),
}


def _is_2_14() -> bool:
    return not torch.__version__.startswith("2.13")


@functools.cache
def _set_default_order() -> None:
    """PyTorch does this at the first choice, so a `sdpa_kernel` priority before it is lost too."""
    if (
        BRIDGE.card.capability[0] in (9, 10)
        and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
    ):
        torch._C._set_sdp_priority_order([CUDNN, FLASH, EFFICIENT, MATH, OVERRIDEABLE])


def can_use(backend: int, call: Call, debug: bool = False) -> bool:
    reason = next(_KERNELS[backend][1](call), None)
    if reason and debug:
        warnings.warn(reason, stacklevel=2)
    return reason is None


def choose(*arguments: object) -> int:
    call = Call._make(arguments)
    _set_default_order()
    for backend in torch._C._get_sdp_priority_order():
        if (
            can_use(backend, call)
            if backend in _KERNELS
            else backend == MATH and torch._C._get_math_sdp_enabled()
        ):
            return int(backend)
    for backend, (name, _) in _KERNELS.items():
        warnings.warn(f"{name} kernel not used because:", stacklevel=2)
        can_use(backend, call, debug=True)
    raise RuntimeError("No available kernel. Aborting execution.")


@kernel("_fused_sdp_choice", on_device=True)
def _choice_operator(*arguments: object) -> int:
    *leading, _scale, grouped = arguments
    return choose(*leading, grouped)

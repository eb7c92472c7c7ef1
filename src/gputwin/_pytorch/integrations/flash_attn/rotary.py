"""`flash_attn.layers.rotary` and its Triton kernel, which allocates nothing but its result."""

from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.integrations.flash_attn.caveats import note_use
from gputwin._pytorch.integrations.flash_attn.compute import Layout, rotated
from gputwin._pytorch.integrations.host_kernel import launch

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    note_use()
    length = x.shape[1] if cu_seqlens is None else max_seqlen
    offsets, shift = (
        (None, seqlen_offsets) if isinstance(seqlen_offsets, int) else (seqlen_offsets, 0)
    )
    assert length is not None, "If cu_seqlens is passed in, then max_seqlen must be passed"
    assert 2 * cos.shape[1] <= x.shape[-1], "rotary_dim must be <= headdim"
    assert x.shape[-1] <= 256, "Only support headdim <= 256"
    assert len(cos) >= shift + length, "seqlen_ro must be >= seqlen"
    out = x if inplace else torch.empty_like(x)

    def kernel(x: Tensor, cos: Tensor, sin: Tensor, offsets: Any, starts: Any, out: Tensor) -> None:
        layout = Layout(starts)
        for index, (rows, target) in enumerate(zip(*map(layout.queries, (x, out)), strict=True)):
            first = shift if offsets is None else int(offsets[index])
            cosines, sines = cos[first : first + len(rows)], sin[first : first + len(rows)]
            known = len(cosines)  # Positions beyond the tables are not turned.
            target[:known] = rotated(
                rows[:known], cosines, -sines if conjugate else sines, interleaved
            )
            target[known:] = rows[known:]

    launch("rotary_kernel", kernel, [x, cos, sin, offsets, cu_seqlens], [out])
    return out


class _Rotation(torch.autograd.Function):  # type: ignore[misc]
    """Turns the part of a tensor that `part` picks, which out of place is all of it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, part: Any, cos: Tensor, sin: Tensor, options: Any) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.part, ctx.options = part, options
        out = apply_rotary(part(x), cos, sin, **options)
        return x if options["inplace"] else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        out = apply_rotary(ctx.part(grad), cos, sin, **ctx.options, conjugate=True)
        return grad if ctx.options["inplace"] else out, None, None, None, None


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    options = {"interleaved": interleaved, "inplace": inplace, "seqlen_offsets": seqlen_offsets}
    packing = {"cu_seqlens": cu_seqlens, "max_seqlen": max_seqlen}
    return _Rotation.apply(x, lambda whole: whole, cos, sin, options | packing)


apply_rotary_emb_func = apply_rotary_emb


def _rotate_in_place(
    x: Tensor, heads: Any, cos: Tensor, sin: Tensor, interleaved: bool, offsets: Tensor | int
) -> Tensor:
    options = {"interleaved": interleaved, "inplace": True, "seqlen_offsets": offsets}
    return _Rotation.apply(x, lambda whole: whole[:, :, heads], cos, sin, options)


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
) -> Tensor:
    return _rotate_in_place(kv, 0, cos, sin, interleaved, seqlen_offsets)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """`qkv` has a dimension of 3 before its heads, or else the heads of all three in a row."""
    parts: tuple[Any, Any] = 0, 1
    if qkv.dim() == 4:
        assert num_heads_q is not None
        parts = slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)
    qkv = _rotate_in_place(qkv, parts[0], cos, sin, interleaved, seqlen_offsets)
    cos, sin = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _rotate_in_place(qkv, parts[1], cos, sin, interleaved, seqlen_offsets)


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Subclasses, such as ModernBERT's, use the private names."""

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        if scale_base is not None:
            unsupported("xPos (scale_base) without the flash_attn package")()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base = self.scale = None
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        exponents = torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim
        return (self.base**exponents).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        old = self._cos_cached
        suits = seqlen <= self._seq_len_cached and (old.device, old.dtype) == (device, dtype)
        if suits and not (self.training and old.is_inference()):
            return
        exact = self.inv_freq.dtype == torch.float32
        rates = self.inv_freq if exact else self._compute_inv_freq(device)
        angles = torch.arange(seqlen, device=device, dtype=torch.float32).outer(rates)
        self._seq_len_cached = seqlen
        self._cos_cached, self._sin_cached = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        tables = self._cos_cached, self._sin_cached
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *tables, None, None, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *tables, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *tables, self.interleaved, seqlen_offset)

"""Products with int4 and int8 weights, as torchao and gpt-fast use them.

The CPU's int4 kernels have another layout, so these follow `int4mm.cu`. It lays weights out for the
tensor cores: a tile has 8 rows, a row has 4 lanes, and a lane's int32 holds 4 of 16 adjacent bytes.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gputwin._pytorch.ops.limits import expect
from gputwin._pytorch.ops.rules import Family, Outs, Scratch, Target, ceil_div, require
from gputwin._timing.kernels import Kernel, Product

family = Family()

_TILE_ROWS, _TILE_COLUMNS = 8, 16
_INNER_TILES, _GROUP_SIZES = (2, 4, 8), (32, 64, 128, 256)


def _require_ampere(target: Target) -> None:
    require(
        target.card.capability >= (8, 0),
        "CUDA error: named symbol not found\nThe int4 kernels need compute capability 8.0",
    )


@family.check("_convert_weight_to_int4pack", rename={"inner": "innerKTiles"})
def _check_packing(target: Target, self: Tensor, inner: int) -> None:
    """As `_convert_weight_to_int4pack_cuda`."""
    expect(
        {
            "in.dim() == 2": self.dim() == 2,
            "in.dtype() == at::kByte": self.dtype == torch.uint8,
            "in.is_contiguous()": self.is_contiguous(),
            "innerKTiles == 2 || innerKTiles == 4 || innerKTiles == 8": inner in _INNER_TILES,
        }
    )
    is_whole = 2 * self.shape[1] % (inner * _TILE_COLUMNS) == 0
    expect({"isEvenDivisor(in.size(1) * 2, innerKTiles * kKTileSize)": is_whole})
    _require_ampere(target)


@family.kernel("_convert_weight_to_int4pack", rename={"inner": "innerKTiles"})
def _pack(self: Tensor, inner: int) -> Tensor:
    """A byte's upper half is the even column. Those fill a word's low 16 bits, in order."""
    tiles, outer = ceil_div(len(self), _TILE_ROWS), 2 * self.shape[1] // (inner * _TILE_COLUMNS)
    padded = F.pad(self, (0, 0, 0, tiles * _TILE_ROWS - len(self)))
    by_word = padded.view(tiles, _TILE_ROWS, outer, inner // 2, 4, 4).permute(0, 2, 1, 5, 3, 4)
    halves = torch.cat([by_word >> 4, by_word & 15], -1)
    words = (halves[..., 0::2] | halves[..., 1::2] << 4).contiguous().view(torch.int32)
    return words.reshape(tiles, outer, 4 * _TILE_ROWS, inner // 2).clone()


def _unpack(packed: Tensor) -> Tensor:
    """The weights from 0 to 15, as a matrix."""
    tiles, outer, _, words = packed.shape
    pairs = packed.view(torch.uint8).view(tiles, outer, _TILE_ROWS, 4, words, 4)
    halves = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).unflatten(-1, (2, 4))
    return halves.permute(0, 2, 1, 4, 6, 3, 5).reshape(tiles * _TILE_ROWS, outer * words * 32)


_NAMES = {"group": "qGroupSize", "scales": "qScaleAndZeros"}


@family.check("_weight_int4pack_mm", rename=_NAMES)
def _check_product(target: Target, self: Tensor, mat2: Tensor, group: int, scales: Tensor) -> None:
    """As `_weight_int4pack_mm_cuda`."""
    columns, inner = self.size(1), 2 * mat2.size(3)
    padded = ceil_div(columns, _TILE_COLUMNS) * _TILE_COLUMNS
    expect({" || ".join(f"B_innerKTiles == {n}" for n in _INNER_TILES): inner in _INNER_TILES})
    expect(
        {
            "A.dtype() == at::kBFloat16": self.dtype == torch.bfloat16,
            "A.is_contiguous()": self.is_contiguous(),
            "A.dim() == 2": self.dim() == 2,
            "B.dtype() == at::kInt": mat2.dtype == torch.int32,
            "B.is_contiguous()": mat2.is_contiguous(),
            "B.dim() == 4": mat2.dim() == 4,
            "B.size(1) == k / (B_innerKTiles * kKTileSize)": (
                mat2.shape[1] == columns // (inner * _TILE_COLUMNS)
            ),
            "B.size(2) == 32": mat2.shape[2] == 32,
            " || ".join(f"qGroupSize == {n}" for n in _GROUP_SIZES): group in _GROUP_SIZES,
            "qScaleAndZeros.dim() == 3": scales.dim() == 3,
        }
    )
    expect(
        {
            "kTiles * kKTileSize >= qGroupSize && isEvenDivisor(kTiles * kKTileSize, qGroupSize)": (
                padded >= group and padded % group == 0
            ),
            "qScaleAndZeros.size(1) == n": scales.shape[1] == len(mat2) * _TILE_ROWS,
            "qScaleAndZeros.size(2) == 2": scales.shape[2] == 2,
        }
    )
    _require_ampere(target)
    is_sound = scales.dtype == torch.bfloat16 and scales.is_contiguous()
    require(
        is_sound and len(scales) * group == columns == mat2.shape[1] * inner * _TILE_COLUMNS,
        "_weight_int4pack_mm needs contiguous bfloat16 scales, one for each group, and whole tiles "
        "of columns. A GPU does not check that, and computes garbage",
    )


@family.kernel("_weight_int4pack_mm", rename=_NAMES)
def _product(self: Tensor, mat2: Tensor, group: int, scales: Tensor) -> Tensor:
    """Each weight is rounded to bfloat16, and the products are added in float32."""
    scale, zero = scales.float().permute(2, 1, 0).unsqueeze(-1)
    steps = _unpack(mat2).float().sub_(8).unflatten(1, (len(scales), group))
    weights = steps.mul_(scale).add_(zero).bfloat16().flatten(1)
    return (self.float() @ weights.float().T).bfloat16()


@family.scratch("_weight_int8pack_mm")
def _int8_scratch(scratch: Scratch, self: Tensor, mat2: Tensor, scales: Tensor) -> None:
    """`_weight_int8pack_mm_cuda` works in float32."""
    scratch.contiguous(mat2)
    if self.dtype != torch.float32:
        scratch.alloc_all(4 * self.numel(), 4 * scales.numel(), 4 * len(self) * len(mat2))


@family.cost("_weight_int4pack_mm")
def _int4_cost(self: Tensor, outs: Outs) -> list[Kernel]:
    m, n = outs[0].shape
    return [Product(1, m, n, self.shape[1], "bfloat16", weight_bits=4)] if m and n else []


@family.cost("_weight_int8pack_mm")
def _int8_cost(self: Tensor, outs: Outs) -> list[Kernel]:
    m, n = outs[0].shape
    return [Product(1, m, n, self.shape[1], "float32", weight_bits=8)] if m and n else []

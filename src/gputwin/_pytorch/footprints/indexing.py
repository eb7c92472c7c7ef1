"""Indexing, embeddings and moving elements. Adding into repeated indices sorts them."""

import math
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, accumulator, ceil_div, copying, footprint
from gputwin._pytorch.footprints.sorting import radix_sort, scan
from gputwin._units import round_up

_FEW_INDICES = 3072
_ROWS_PER_THREAD = 10
_MASKS = torch.bool, torch.uint8
_BYTES_PER_BLOCK = 2048

copying([0], "nonzero_static")
copying([1, 0, 5], "searchsorted.Tensor", "searchsorted.Tensor_out")
copying([0, 1], "bucketize.Tensor", "bucketize.Tensor_out")


@footprint("embedding_dense_backward.default")
def _embedding_backward(
    script: Script, grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> None:
    count, size = indices.numel(), indices.itemsize
    script.contiguous(indices, grad)
    if count <= _FEW_INDICES and not by_frequency:
        return
    script.take_all(count * size, count * size)
    script.briefly(count * size, radix_sort(count, size, size, (rows - 1).bit_length()))
    if by_frequency:
        script.take(count * size)
    script.results()
    segments = min(count, rows)
    parts = segments + count // _ROWS_PER_THREAD
    script.take_all(count * size, 8)
    script.briefly(count * size, scan(count, 4))
    script.take_all(segments * size, segments * size)
    script.briefly(scan(segments, size))
    script.take_all(8, parts * size)
    width, wide = round_up(grad.shape[-1], 32), accumulator(grad.dtype)
    blocks = ceil_div(segments * width, min(width, 1024))
    crowded = 4 * blocks < parts and blocks < 4 * BRIDGE.card.multiprocessors
    if crowded and not torch.are_deterministic_algorithms_enabled():  # It then adds atomically.
        script.take_all(parts * size, rows * grad.shape[-1] * wide * (wide != grad.itemsize))
    else:
        script.take(parts * grad.shape[-1] * wide)


@footprint("_index_put_impl_.default")
def _put(
    script: Script,
    x: Tensor,
    indices: list[Tensor | None],
    values: object,
    add: bool,
    *rest: object,
) -> None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if not (add or torch.are_deterministic_algorithms_enabled()) or any(
        i.dtype in _MASKS for i in given.values()
    ):
        return
    script.contiguous(x)
    count = math.prod(torch.broadcast_shapes(*(index.shape for index in given.values())))
    for position in range(len(given)):
        wrapped, scaled = script.take_all(8 * count, 8 * count)
        script.drop(*((wrapped, scaled) if position else (wrapped,)))
    places = math.prod(x.shape[dim] for dim in given)
    filled = count * (x.numel() // places)
    if isinstance(values, Tensor) and not (values.numel() == filled and values.is_contiguous()):
        script.take(filled * x.itemsize)
    if max(given) - min(given) >= len(given):  # Dimensions that lie apart are moved to the front.
        script.take(x.nbytes)
    script.take_all(8 * count, 8 * count)
    script.briefly(8 * count, radix_sort(count, 8, 8, (places - 1).bit_length()))


@footprint("nonzero")
def _nonzero(script: Script, x: Tensor, *out: Tensor) -> None:
    script.contiguous(x)
    script.take_all(4, scan(x.numel(), 4))


@footprint("roll.default")
def _roll(script: Script, x: Tensor, shifts: list[int], dims: list[int]) -> None:
    """One dimension at a time, and each step's result is kept until the last has ended."""
    copies = script.take_all(*[x.nbytes] * (not x.is_contiguous()))
    for _ in dims[1:]:
        script.take(x.nbytes)
        script.drop(*copies)
        copies = []


@footprint("scatter_reduce.two_out", "scatter_reduce_.two")
def _scatter_mean(script: Script, x: Tensor, dim: int, index: Tensor, *rest: Any) -> None:
    """A mean scatters ones too, to count, and then looks for counts of 0."""
    if rest[1] == "mean":
        script.take_all(rest[0].nbytes, x.nbytes, x.numel())


@footprint("index_reduce.out", "index_reduce_")
def _index_mean(script: Script, x: Tensor, dim: int, index: Tensor, *rest: Any) -> None:
    if rest[1] == "mean":
        script.take(x.nbytes)
        script.briefly(rest[0].nbytes)
        script.take(x.numel())


@footprint("_chunk_cat")
def _chunks(script: Script, tensors: list[Tensor], dim: int, chunks: int, *out: Tensor) -> None:
    """One kernel pads and joins, from a table with a row for each tensor and for each block."""
    itemsize = (out or tensors)[0].itemsize
    sizes = [ceil_div(t.shape[dim], chunks) * math.prod(t.shape[dim:][1:]) for t in tensors]
    if all(tensor.is_contiguous() for tensor in tensors):
        blocks = sum(ceil_div(size * itemsize, _BYTES_PER_BLOCK) for size in sizes)
        script.results()
        script.take(8 * (6 * len(tensors) + 2 + blocks))
    else:  # Each is padded by itself.
        rows = math.prod(tensors[0].shape[:dim]) * chunks
        script.take_all(*(rows * size * tensors[0].itemsize for size in sizes))

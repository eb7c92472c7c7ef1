"""Indexing and embeddings. Adding into repeated indices is done by sorting them."""

import math

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, accumulator, ceil_div, footprint
from gputwin._pytorch.footprints.sorting import radix_sort, scan
from gputwin._pytorch.rules import check
from gputwin._units import round_up

_FEW_INDICES = 3072
_ROWS_PER_THREAD = 10
_MASKS = torch.bool, torch.uint8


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


@check("_index_put_impl_")
def _count_the_mask(
    x: Tensor, indices: list[Tensor | None], values: object, add: bool, *rest: object
) -> None:
    """A mask becomes indices, which makes the host wait, unless one number is filled in."""
    given = [index for index in indices if index is not None]
    fills = (
        not add
        and len(given) == 1
        and (not isinstance(values, Tensor) or (values.is_cpu and values.numel() == 1))
    )
    if not fills and any(index.is_cuda and index.dtype in _MASKS for index in given):
        session = BRIDGE.session()
        session.wait_for(session.current_stream(session.current_device()))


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
    for position, index in enumerate(given.values()):
        wrapped, scaled = script.take_all(8 * index.numel(), 8 * index.numel())
        script.drop(*((wrapped, scaled) if position else (wrapped,)))
    places = math.prod(x.shape[dim] for dim in given)
    filled = count * (x.numel() // places)
    if isinstance(values, Tensor) and not (values.numel() == filled and values.is_contiguous()):
        script.take(filled * x.itemsize)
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

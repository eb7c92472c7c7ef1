"""`torch.cuda.comm`, on which DataParallel stands: copies between one process's devices."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.cuda import nccl

from gputwin._pytorch.patches.patcher import Patcher
from gputwin._pytorch.rules import require


def apply(patcher: Patcher) -> None:
    patcher.replace(nccl, "is_available", lambda tensors: False)  # Sums are then made by copying.
    patcher.provide(
        _broadcast=_broadcast,
        _broadcast_out=lambda tensor, outs: [out.copy_(tensor, non_blocking=True) for out in outs],
        _broadcast_coalesced=_broadcast_coalesced,
        _scatter=_scatter,
        _scatter_out=_scatter_out,
        _gather=_gather,
        _gather_out=lambda tensors, out, dim: out.copy_(_gather(tensors, dim, out.get_device())),
    )


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device, non_blocking=True) for device in devices]


def _broadcast_coalesced(
    tensors: Sequence[Tensor], devices: Sequence[int], _: int
) -> list[list[Tensor]]:
    require(
        all(t.get_device() == devices[0] for t in tensors),
        f"All tensors must be on devices[0]: {devices[0]}",
    )
    return [[tensor.to(device, non_blocking=True) for tensor in tensors] for device in devices]


def _scatter(
    tensor: Tensor, devices: Sequence[int], sizes: Sequence[int] | None, dim: int, streams: Any
) -> list[Tensor]:
    chunks = tensor.split(list(sizes), dim) if sizes else tensor.chunk(len(devices), dim)
    parts = []
    for chunk, device, stream in zip(
        chunks, devices, streams or [None] * len(devices), strict=False
    ):
        with torch.cuda.stream(stream):
            parts.append(chunk.to(device, non_blocking=True))
    return parts


def _scatter_out(
    tensor: Tensor, outs: Sequence[Tensor], dim: int, streams: Any
) -> Sequence[Tensor]:
    chunks = tensor.split([out.shape[dim] for out in outs], dim)
    for chunk, out, stream in zip(chunks, outs, streams or [None] * len(outs), strict=True):
        with torch.cuda.stream(stream):
            out.copy_(chunk, non_blocking=True)
    return outs


def _gather(tensors: Sequence[Tensor], dim: int, destination: int) -> Tensor:
    shape, sizes = list(tensors[0].shape), [tensor.shape[dim] for tensor in tensors]
    shape[dim] = sum(sizes)
    result = tensors[0].new_empty(shape, device="cpu" if destination < 0 else destination)
    for part, tensor in zip(result.split(sizes, dim), tensors, strict=True):
        require(
            part.shape == tensor.shape,
            f"Input tensor has invalid shape {list(tensor.shape)}, but expected {list(part.shape)}",
        )
        part.copy_(tensor, non_blocking=result.is_cuda)
    return result

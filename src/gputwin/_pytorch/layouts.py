"""Small facts about a tensor's layout."""

from torch import Tensor


def last_offset(tensor: Tensor) -> int:
    """How many elements lie between its first element and its last."""
    return sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def all_but_channels(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.dim())]


def last_dim_contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()

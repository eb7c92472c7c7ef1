"""The parts of `gputwin.multiprocessing.reductions` that handle PyTorch's own objects."""

import functools
from typing import Any

import torch
from torch.multiprocessing import reductions

from gputwin._runtime.sharing import Ticket

reduce_natively = reductions.reduce_tensor


def untyped() -> Any:
    return torch.UntypedStorage


def event_class() -> Any:
    return torch.cuda.Event


def shares_by_name() -> bool:
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_system")


def is_plain(tensor: Any) -> bool:
    """False for tensors that PyTorch must handle, such as a non-leaf, which it refuses."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_meta)
    return dense and (tensor.is_leaf or not tensor.requires_grad)


def class_for(dtype: Any) -> Any:
    """Newer dtypes have no storage class of their own, so this stands for one."""
    return functools.partial(torch.TypedStorage, dtype=dtype, _internal=True)


def class_of(storage: Any) -> Any:
    return class_for(storage.dtype) if isinstance(storage, torch.TypedStorage) else type(storage)


def wrapped(kind: Any, storage: Any) -> Any:
    return storage if kind is torch.UntypedStorage else kind(wrap_storage=storage)


def tensor_over(kind: type, storage: Any, offset: int, size: Any, stride: Any, grad: bool) -> Any:
    tensor = torch._utils._rebuild_tensor(storage, offset, size, stride)
    return (
        torch.nn.Parameter(tensor, grad)
        if kind is torch.nn.Parameter
        else tensor.requires_grad_(grad)
    )


def receive(ticket: Ticket) -> Any:
    """Through PyTorch's own cache, so that memory sent either way has one storage."""
    layout = (0,), (1,), 0, torch.TypedStorage, torch.uint8
    if ticket.size:
        return reductions.rebuild_cuda_tensor(
            torch.Tensor, *layout, *ticket[:4], False, *ticket[4:]
        ).untyped_storage()
    return torch.UntypedStorage(0, device=torch.device("cuda", ticket.device))

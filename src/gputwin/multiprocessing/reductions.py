"""How storages, tensors and events are pickled for another process: as handles, not as values.

A `reduce_*` function gives a `rebuild_*` function and its arguments. What concerns PyTorch's own
objects imports it when called.
"""

import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.sharing import Received, Sharing, Ticket
from gputwin.cuda._storage import ByteStorage, Storage
from gputwin.cuda._streams import Event
from gputwin.multiprocessing._cache import SharedCache, StorageWeakRef, shared_cache

__all__ = [
    "SharedCache",
    "StorageWeakRef",
    "fd_id",
    "init_reductions",
    "rebuild_cuda_tensor",
    "rebuild_event",
    "rebuild_storage_empty",
    "rebuild_storage_fd",
    "rebuild_storage_filename",
    "rebuild_tensor",
    "reduce_event",
    "reduce_storage",
    "reduce_tensor",
    "shared_cache",
    "storage_from_cache",
]

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]


def init_reductions() -> None:
    """Register gputwin's storages and events. PyTorch registers its own types."""
    for kind in Storage._kinds.values():
        ForkingPickler.register(kind, reduce_storage)
    ForkingPickler.register(Event, reduce_event)


def fd_id(fd: int) -> tuple[int, int]:
    """What identifies the file behind a descriptor, in every process."""
    status = os.fstat(fd)
    return status.st_ino, status.st_dev


def storage_from_cache(cls: Any, key: object) -> Any:
    """The live storage under a key, or None."""
    reference = shared_cache.get(key)
    return None if reference is None else reference._get()


def reduce_event(event: Any) -> _Reduced:
    handle = event.ipc_handle()
    return rebuild_event, (event.device, handle)


def rebuild_event(device: Any, handle: bytes) -> Any:
    """The event is PyTorch's if the device is."""
    kind = Event if isinstance(device, str | int) else _torch().event_class()
    return kind.from_ipc_handle(device, handle)


def reduce_storage(storage: Any) -> _Reduced:
    """For one of gputwin's device storages, or one of PyTorch's on the host."""
    if isinstance(storage, Storage):
        return _reduce_on_device(storage)
    if storage.is_cuda:
        raise RuntimeError("Cannot pickle CUDA storage; try pickling a CUDA tensor instead")
    kind, untyped = _torch().class_of(storage), storage.untyped()
    if not untyped.nbytes():
        return rebuild_storage_empty, (kind,)
    if _torch().shares_by_name():
        manager, name, size = untyped._share_filename_cpu_()
        untyped._shared_incref()  # The file must outlive this process's own use of it.
        shared_cache[name] = StorageWeakRef(untyped)
        return rebuild_storage_filename, (kind, manager, name, size)
    descriptor, size = untyped._share_fd_cpu_()
    shared_cache[fd_id(descriptor)] = StorageWeakRef(untyped)
    return rebuild_storage_fd, (kind, DupFd(descriptor), size)


def rebuild_storage_empty(cls: Any) -> Any:
    return cls()


def rebuild_storage_fd(cls: Any, df: Any, size: int) -> Any:
    descriptor = df.detach()
    try:
        make = lambda: _torch().untyped()._new_shared_fd_cpu(descriptor, size)  # noqa: E731
        return _torch().wrapped(cls, _once(fd_id(descriptor), make))
    finally:
        os.close(descriptor)


def rebuild_storage_filename(cls: Any, manager: bytes, handle: bytes, size: int) -> Any:
    storage = _once(
        handle, lambda: _torch().untyped()._new_shared_filename_cpu(manager, handle, size)
    )
    return _torch().wrapped(cls, storage._shared_decref())


def reduce_tensor(tensor: Any) -> _Reduced:
    """For one of PyTorch's tensors. Those that are not dense are left to PyTorch."""
    if not _torch().is_plain(tensor):
        return _torch().reduce_natively(tensor)  # type: ignore[no-any-return]
    storage, kind = tensor.untyped_storage(), _torch().class_for(tensor.dtype)
    layout = tensor.size(), tensor.stride(), tensor.storage_offset()
    if not tensor.is_cuda:
        metadata = layout[2], *layout[:2], tensor.requires_grad
        return rebuild_tensor, (type(tensor), _torch().wrapped(kind, storage), metadata)
    ticket = storage._share_cuda_()
    return rebuild_cuda_tensor, (
        type(tensor),
        *layout,
        kind,
        *ticket[:4],
        tensor.requires_grad,
        *ticket[4:],
    )


def rebuild_tensor(cls: type, storage: Any, metadata: tuple[Any, ...]) -> Any:
    """`metadata` is the offset, the size, the stride and whether it requires a gradient."""
    return _torch().tensor_over(cls, storage, *metadata)


def rebuild_cuda_tensor(
    tensor_cls: Any,
    tensor_size: Any,
    tensor_stride: Any,
    tensor_offset: int,
    storage_cls: Any,
    storage_device: int,
    storage_handle: Any,
    storage_size_bytes: int,
    storage_offset_bytes: int,
    requires_grad: bool,
    ref_counter_handle: Any,
    ref_counter_offset: int,
    event_handle: Any,
    event_sync_required: bool,
) -> Any:
    """One of PyTorch's tensors, or if `tensor_cls` is one of gputwin's storages, such a one."""
    ticket = Ticket(
        *(storage_device, storage_handle, storage_size_bytes, storage_offset_bytes),
        *(ref_counter_handle, ref_counter_offset, event_handle, event_sync_required),
    )
    if not issubclass(tensor_cls, Storage):
        storage = _torch().wrapped(storage_cls, _torch().receive(ticket))
        return rebuild_tensor(
            tensor_cls, storage, (tensor_offset, tensor_size, tensor_stride, requires_grad)
        )
    if not storage_size_bytes:
        return tensor_cls(device=storage_device)
    memory = RUNTIME.session().sharing.receive(ticket)
    whole = _once(
        (Storage, storage_handle, storage_offset_bytes),
        lambda: ByteStorage._over(storage_device, memory.address, storage_size_bytes, memory),
    )
    return tensor_cls._over(storage_device, memory.address + tensor_offset, tensor_size[0], whole)


def _reduce_on_device(storage: Storage) -> _Reduced:
    """All of its allocation is sent, so that slices share a mapping. Offsets are in bytes."""
    if isinstance(getattr(storage._owner, "_owner", None), Received):
        raise RuntimeError(Sharing.RESENT)
    session, kind, base = RUNTIME.session(), type(storage), storage._base()
    ticket: tuple[Any, ...] = storage.get_device(), None, 0, 0, None, 0, None, False
    if len(storage):
        block = session.allocator.block_at(base)
        ticket = session.sharing.send(
            storage.get_device(), base, block.requested if block else storage.nbytes()
        )
    layout = (len(storage),), (1,), storage.data_ptr() - base
    return rebuild_cuda_tensor, (kind, *layout, kind, *ticket[:4], False, *ticket[4:])


def _once(key: object, make: Callable[[], Any]) -> Any:
    storage = storage_from_cache(None, key)
    if storage is None:
        storage = make()
        shared_cache[key] = StorageWeakRef(storage)
    return storage


def _torch() -> Any:
    from gputwin._pytorch import forwarding

    return forwarding.reductions()

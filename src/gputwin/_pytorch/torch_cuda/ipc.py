"""How `torch.multiprocessing` sends CUDA storages, as in `StorageSharing.cpp`."""

from typing import Any

import torch

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import Patcher, override
from gputwin._runtime.sharing import Ticket
from gputwin.cuda._devices import ipc_collect


def apply(patcher: Patcher) -> None:
    storage = torch.UntypedStorage
    override(storage, "_share_cuda_", _share)
    override(storage, "_new_shared_cuda", staticmethod(_receive))
    override(storage, "_release_ipc_counter_cuda", staticmethod(_decline))
    patcher.provide_functions(ipc_collect=ipc_collect)


@with_torch_errors
def _share(storage: Any) -> tuple[Any, ...]:
    if not storage.is_cuda:
        raise RuntimeError("_share_cuda_: only available on CUDA")
    device, size = storage.device.index, storage.nbytes()
    if native.was_received(storage):
        raise RuntimeError(BRIDGE.session().sharing.RESENT)
    if not size:
        return device, None, 0, 0, None, 0, None, False
    native.forbid_resizing(storage)
    return tuple(BRIDGE.session().sharing.send(device, storage.data_ptr(), size))


@with_torch_errors
def _receive(*fields: Any) -> Any:
    ticket = Ticket(*fields)
    memory = BRIDGE.session().sharing.receive(ticket)
    return native.received_storage(ticket.device, memory.address, ticket.size, memory)


def _decline(ledger: bytes, slot: int) -> None:
    BRIDGE.session().sharing.decline(ledger, slot)

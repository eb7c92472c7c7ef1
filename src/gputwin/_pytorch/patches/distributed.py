"""Giving `torch.distributed` an NCCL, and `torch.multiprocessing` a way to send CUDA tensors."""

from typing import Any

import torch

from gputwin import cuda
from gputwin._pytorch.bridge import BRIDGE, with_torch_errors
from gputwin._pytorch.patches.patcher import Patcher
from gputwin._runtime.sharing import Ticket

_NCCL_VERSION = 2 << 32 | 28 << 16 | 9


def apply(patcher: Patcher) -> None:
    storage = torch.UntypedStorage
    storage._share_cuda_ = _share
    storage._new_shared_cuda = staticmethod(_receive)
    storage._release_ipc_counter_cuda = staticmethod(_decline)
    patcher.provide_functions(ipc_collect=cuda.ipc_collect)
    patcher.provide(_nccl_version=lambda: _NCCL_VERSION, _nccl_version_suffix=lambda: b"")
    if torch.distributed.is_available():
        _provide_nccl(patcher)


def _provide_nccl(patcher: Patcher) -> None:
    from gputwin._pytorch.nccl import group

    dist, c10d = torch.distributed, torch.distributed.distributed_c10d
    for module in torch._C._distributed_c10d, c10d, dist:
        patcher.replace(module, "ProcessGroupNCCL", group.ProcessGroupNCCL)
    for module in c10d, dist.constants:
        module.default_pg_nccl_timeout = group.TIMEOUT
    c10d._NCCL_AVAILABLE = True
    group.carry_gloo_too()


@with_torch_errors
def _share(storage: Any) -> tuple[Any, ...]:
    if not storage.is_cuda:
        raise RuntimeError("_share_cuda_: only available on CUDA")
    device, size = storage.device.index, storage.nbytes()
    if BRIDGE.native.was_received(storage):
        raise RuntimeError(BRIDGE.session().sharing.RESENT)
    if not size:
        return device, None, 0, 0, None, 0, None, False
    BRIDGE.native.forbid_resizing(storage)
    return tuple(BRIDGE.session().sharing.send(device, storage.data_ptr(), size))


@with_torch_errors
def _receive(*fields: Any) -> Any:
    ticket = Ticket(*fields)
    memory = BRIDGE.session().sharing.receive(ticket)
    return BRIDGE.native.received_storage(ticket.device, memory.address, ticket.size, memory)


def _decline(ledger: bytes, slot: int) -> None:
    BRIDGE.session().sharing.decline(ledger, slot)

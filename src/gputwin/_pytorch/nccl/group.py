"""`torch.distributed.ProcessGroupNCCL`."""

import datetime
import types
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.nccl.communicator import Communicator
from gputwin._pytorch.nccl.transport import Transport
from gputwin._pytorch.options import OPTIONS

TIMEOUT = datetime.timedelta(minutes=10)
BRIDGE.native.define_collectives(BRIDGE.native)


class _Options(c10d.Backend.Options):
    """These tune a real NCCL, and change nothing here."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__("nccl", TIMEOUT)
        self.is_high_priority_stream = is_high_priority_stream
        self.config = types.SimpleNamespace()

    def __deepcopy__(self, memo: object) -> "_Options":
        copy = _Options(self.is_high_priority_stream)
        copy._timeout = self._timeout
        return copy


class ProcessGroupNCCL(BRIDGE.native.Collectives):  # type: ignore[name-defined,misc]
    Options = _Options
    NCCLConfig = types.SimpleNamespace
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)

    def __init__(self, store: Any, rank: int, size: int, options: Any = None) -> None:
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        self._options = options if isinstance(options, _Options) else _Options()
        if isinstance(options, datetime.timedelta):
            self._options._timeout = options
        carrier: Any
        if OPTIONS.world_size:
            carrier = c10d.FakeProcessGroup._create_internal(rank, size)
        else:
            carrier = c10d.ProcessGroupGloo(store, rank, size, self._options._timeout)
        communicator = Communicator(Transport(carrier, rank, size))
        super().__init__(rank, size, communicator, "nccl")
        self._communicator = communicator
        _ALIVE.append(self)

    @property
    def options(self) -> _Options:
        return self._options

    def perform_nocolor_split(self, device: object) -> None:
        """A rank outside a new group has nothing to do for it here."""

    def _set_default_timeout(self, timeout: datetime.timedelta) -> None:
        self._options._timeout = timeout
        self._communicator.set_timeout(timeout)

    def _is_initialized(self) -> bool:
        return True

    def _group_start(self) -> None:
        pass

    _group_end = _group_start


# PyTorch keeps only the C++ half of a backend, and later asks for the Python half again.
_ALIVE: list[ProcessGroupNCCL] = []


def carry_gloo_too() -> None:
    """gloo's own way with CUDA tensors is partly missing from the CPU wheel, where it crashes."""
    register = c10d.ProcessGroup._register_backend

    def register_backend(group: Any, device: Any, kind: Any, backend: Any = None) -> None:
        register(group, device, kind, backend)
        if device.type == "cuda" and isinstance(backend, c10d.ProcessGroupGloo):
            rank, size = backend.rank(), backend.size()
            communicator = Communicator(Transport(backend, rank, size), is_nccl=False)
            stand_in = BRIDGE.native.Collectives(rank, size, communicator, "gloo")
            register(group, device, c10d.ProcessGroup.BackendType.CUSTOM, stand_in)

    c10d.ProcessGroup._register_backend = register_backend  # type: ignore[method-assign,assignment]


def split(store: Any, rank: int, ranks: list[int], name: str, timeout: datetime.timedelta) -> Any:
    own_store = c10d.PrefixStore(f"{name}/{ranks}", store)
    return ProcessGroupNCCL(own_store, ranks.index(rank), len(ranks), timeout)

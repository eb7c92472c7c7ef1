"""`torch.distributed.ProcessGroupNCCL`."""

import datetime
import types
from typing import Any, ClassVar

import torch
from torch._C import _distributed_c10d as c10d

from gputwin._pytorch.integrations.nccl.communicator import Communicator
from gputwin._pytorch.integrations.nccl.transport import Transport
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.options import OPTIONS
from gputwin._pytorch.patcher import wrap

TIMEOUT = datetime.timedelta(minutes=10)
native.define_collectives(native)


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


class ProcessGroupNCCL(native.Collectives):
    # PyTorch keeps only the C++ half of a backend, and later asks for the Python half again.
    _instances: ClassVar[list["ProcessGroupNCCL"]] = []

    Options = _Options  # type: ignore[assignment]
    NCCLConfig = types.SimpleNamespace
    NCCL_CTA_POLICY_DEFAULT, NCCL_CTA_POLICY_EFFICIENCY, NCCL_CTA_POLICY_ZERO = range(3)

    def __init__(
        self, store: Any, rank: int, size: int, options: Any = None, device: Any = None
    ) -> None:
        """`ProcessGroupNCCL2` takes a `device`. Here, each collective's tensors tell it."""
        if not torch.cuda.is_available():
            raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
        self._options = options if isinstance(options, _Options) else _Options()
        if isinstance(options, datetime.timedelta):
            self._options._timeout = options
        group: Any
        if OPTIONS.world_size:
            group = c10d.FakeProcessGroup._create_internal(rank, size)
        else:
            group = c10d.ProcessGroupGloo(store, rank, size, self._options._timeout)
        communicator = _Communicator(Transport(group, rank, size))
        super().__init__(rank, size, communicator, "nccl")
        self._communicator = communicator
        self._instances.append(self)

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


class _Communicator(Communicator):
    def split(
        self, store: Any, ranks: list[int], name: str, timeout: datetime.timedelta
    ) -> ProcessGroupNCCL:
        own_store = c10d.PrefixStore(f"{name}/{ranks}", store)
        return ProcessGroupNCCL(own_store, ranks.index(self._rank), len(ranks), timeout)


def serve_cuda_tensors_for_gloo() -> None:
    """gloo's own code for CUDA tensors is partly missing from the CPU wheel, where it crashes."""

    @wrap(c10d.ProcessGroup, "_register_backend")
    def register_backend(
        register: Any, group: Any, device: Any, kind: Any, backend: Any = None
    ) -> None:
        register(group, device, kind, backend)
        if device.type == "cuda" and isinstance(backend, c10d.ProcessGroupGloo):
            rank, size = backend.rank(), backend.size()
            communicator = _Communicator(Transport(backend, rank, size), is_nccl=False)
            stand_in = native.Collectives(rank, size, communicator, "gloo")
            register(group, device, c10d.ProcessGroup.BackendType.CUSTOM, stand_in)

"""Initialisation and devices."""

import types
from typing import Any

import torch

from gputwin._drivers.protocol import DeviceProperties
from gputwin._pytorch.backend import Backend
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import Patcher, lookup, override
from gputwin._runtime.runtime import RUNTIME, Session
from gputwin.cuda import _devices, _streams, memory


def apply(patcher: Patcher, backend: Backend) -> None:
    patcher.provide(_has_cuda=True, _CudaDeviceProperties=DeviceProperties)
    patcher.provide_functions(
        init=_init,
        isInBadFork=lambda: RUNTIME.in_bad_fork,
        getDeviceCount=backend.count_devices,
        getDevice=lambda: _initialized().current_device(),
        setDevice=_set_device,
        exchangeDevice=_enter_device,
        maybeExchangeDevice=_exchange,
        synchronize=_devices.synchronize,
        canDeviceAccessPeer=_devices.can_device_access_peer,
        hasPrimaryContext=backend.has_context,
        getArchFlags=lambda: " ".join(f"sm_{number}" for number in BRIDGE.toolkit.architectures),
        getCompiledVersion=backend.cuda_version,
        get_sync_debug_mode=_streams.get_sync_debug_mode,
        set_sync_debug_mode=_streams.set_sync_debug_mode,
    )
    if torch.version.cuda is None:
        BRIDGE.for_each_card(_set_cuda_version)
    for name, new in {
        "_is_in_bad_fork": torch._C._cuda_isInBadFork,
        "_exchange_device": torch._C._cuda_exchangeDevice,
        "_maybe_exchange_device": torch._C._cuda_maybeExchangeDevice,
        "_CudaDeviceProperties": DeviceProperties,
        # These would ask NVML.
        "_device_count_nvml": _devices.device_count,
        "list_gpu_processes": memory.list_gpu_processes,
        "device_memory_used": _memory_used,
        "utilization": with_torch_errors(_devices.utilization),
        "memory_usage": with_torch_errors(_devices.memory_usage),
    }.items():
        patcher.replace(torch.cuda, name, new)
    # The CUDA wheel defines this one only when CUDA is initialised.
    torch.cuda._get_device_properties = _devices.get_device_properties
    override(torch.cuda, "_cached_device_count", None)
    engine = lookup(torch.autograd.Variable, "_execution_engine")
    methods = {name: getattr(engine, name) for name in dir(engine) if not name.startswith("__")}
    methods["run_backward"] = native.wrap_run_backward(engine.run_backward)
    override(torch.autograd.Variable, "_execution_engine", types.SimpleNamespace(**methods))


def _set_cuda_version() -> None:
    torch.version.cuda = "{}.{}".format(*BRIDGE.planned_toolkit.cuda)


def _init() -> None:
    count = BRIDGE.session().device_count
    native.init_aten()
    torch.cuda.default_generators = tuple(map(native.default_generator, range(count)))


def _initialized() -> Session:
    torch.cuda._lazy_init()
    return BRIDGE.session()


def _set_device(device: int) -> None:
    """From CUDA 12 on, `cudaSetDevice` makes the device's context."""
    session = _initialized()
    session.set_device(device)
    session.note_choice(device)
    session.driver.mem_info(device)


def _enter_device(device: int) -> int:
    if (previous := _exchange(device)) not in (device, -1):
        BRIDGE.session().note_choice(device)
    return previous


def _exchange(device: int) -> int:
    if device < 0:
        return -1
    session = _initialized()
    previous = session.current_device()
    session.set_device(device)
    return previous


def _memory_used(device: Any = None) -> int:
    free, total = torch.cuda.mem_get_info(device)
    return int(total - free)

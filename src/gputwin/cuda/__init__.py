"""The `torch.cuda` API without PyTorch. Under `gputwin run`, both share one runtime."""

from typing import Any

from gputwin._drivers.protocol import DriverError as AcceleratorError
from gputwin._runtime.errors import DeferredCudaCallError, OutOfMemoryError
from gputwin._runtime.generators import Generator
from gputwin._runtime.runtime import RUNTIME as _RUNTIME
from gputwin.cuda import amp, graphs, memory, nvtx, profiler, sparse
from gputwin.cuda._cudart import CudaError, check_error, cudart, cudaStatus
from gputwin.cuda._devices import _get_device_index as _get_device_index
from gputwin.cuda._devices import _is_in_bad_fork as _is_in_bad_fork
from gputwin.cuda._devices import _lazy_call as _lazy_call
from gputwin.cuda._devices import _lazy_init as _lazy_init
from gputwin.cuda._devices import (
    can_device_access_peer,
    current_blas_handle,
    current_device,
    device,
    device_count,
    device_of,
    get_arch_list,
    get_device_capability,
    get_device_name,
    get_device_properties,
    get_driver_name,
    get_gencode_flags,
    init,
    ipc_collect,
    is_available,
    is_bf16_supported,
    is_initialized,
    memory_usage,
    set_device,
    synchronize,
    utilization,
)
from gputwin.cuda._exchange import from_dlpack, launch, pinned_empty, use_for_cupy
from gputwin.cuda._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from gputwin.cuda._storage import (
    BFloat16Storage,
    BoolStorage,
    ByteStorage,
    CharStorage,
    ComplexDoubleStorage,
    ComplexFloatStorage,
    DoubleStorage,
    FloatStorage,
    HalfStorage,
    IntStorage,
    LongStorage,
    ShortStorage,
)
from gputwin.cuda._streams import (
    Event,
    ExternalStream,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    get_sync_debug_mode,
    set_stream,
    set_sync_debug_mode,
    stream,
)
from gputwin.cuda._streams import _sleep as _sleep
from gputwin.cuda.graphs import *  # noqa: F403
from gputwin.cuda.memory import *  # noqa: F403

has_half = True
has_magma = False

__all__ = [
    "AcceleratorError",
    "BFloat16Storage",
    "BoolStorage",
    "ByteStorage",
    "CharStorage",
    "ComplexDoubleStorage",
    "ComplexFloatStorage",
    "CudaError",
    "DeferredCudaCallError",
    "DoubleStorage",
    "Event",
    "ExternalStream",
    "FloatStorage",
    "Generator",
    "HalfStorage",
    "IntStorage",
    "LongStorage",
    "OutOfMemoryError",
    "ShortStorage",
    "Stream",
    "StreamContext",
    "amp",
    "can_device_access_peer",
    "check_error",
    "cudaStatus",
    "cudart",
    "current_blas_handle",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "from_dlpack",
    "get_arch_list",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_driver_name",
    "get_gencode_flags",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "graphs",
    "has_half",
    "has_magma",
    "init",
    "initial_seed",
    "ipc_collect",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "launch",
    "manual_seed",
    "manual_seed_all",
    "memory",
    "memory_usage",
    "nvtx",
    "pinned_empty",
    "profiler",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "sparse",
    "stream",
    "synchronize",
    "use_for_cupy",
    "utilization",
]
__all__ += graphs.__all__
__all__ += memory.__all__


def __getattr__(name: str) -> Any:
    if name == "default_generators":  # As in PyTorch, there are none before initialisation.
        return _RUNTIME.session().generators if _RUNTIME.initialized else ()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

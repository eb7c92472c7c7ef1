"""The `torch.cuda` API without PyTorch. Under `gputwin run`, both share one runtime."""

from typing import Any

from gputwin._drivers.protocol import DriverError as AcceleratorError
from gputwin._runtime.errors import DeferredCudaCallError, OutOfMemoryError
from gputwin._runtime.generators import Generator
from gputwin._runtime.runtime import RUNTIME as _RUNTIME
from gputwin.cuda import memory
from gputwin.cuda._devices import _get_device_index as _get_device_index
from gputwin.cuda._devices import _is_in_bad_fork as _is_in_bad_fork
from gputwin.cuda._devices import _lazy_call as _lazy_call
from gputwin.cuda._devices import _lazy_init as _lazy_init
from gputwin.cuda._devices import (
    can_device_access_peer,
    current_device,
    device,
    device_count,
    device_of,
    get_device_capability,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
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
from gputwin.cuda.memory import *  # noqa: F403

__all__ = [
    "AcceleratorError",
    "DeferredCudaCallError",
    "Event",
    "ExternalStream",
    "Generator",
    "OutOfMemoryError",
    "Stream",
    "StreamContext",
    "can_device_access_peer",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "memory",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "synchronize",
]
__all__ += memory.__all__


def __getattr__(name: str) -> Any:
    if name == "default_generators":  # As in PyTorch, there are none before initialisation.
        return _RUNTIME.session().generators if _RUNTIME.initialized else ()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Which driver a process gets."""

import ctypes
import os

from gputwin._drivers.protocol import Driver
from gputwin._system import SetupError, require_linux

_LIBRARY = "libcuda.so.1"
_WAY_OUT = "or set GPUTWIN_DRIVER=virtual"


def choose_driver() -> Driver:
    """NVIDIA's where its library is installed. A broken one is an error, not a fallback."""
    require_linux()
    name = os.environ.get("GPUTWIN_DRIVER", "").strip().lower()
    if name not in ("", "nvidia", "virtual"):
        raise SetupError(f"GPUTWIN_DRIVER must be 'nvidia' or 'virtual', not {name!r}")
    if name != "virtual" and _has_library():
        try:
            from gputwin._drivers.nvidia.driver import NvidiaDriver
        except ImportError as error:
            raise SetupError(
                f"NVIDIA's driver is installed, but its Python bindings are not ({error}): "
                f"install gputwin with the `nvidia` extra, {_WAY_OUT}"
            ) from error
        return NvidiaDriver()
    if name == "nvidia":
        raise SetupError(f"GPUTWIN_DRIVER is 'nvidia', but {_LIBRARY} is not installed")

    from gputwin._drivers.virtual.driver import VirtualDriver
    from gputwin._drivers.virtual.machine import Machine

    return VirtualDriver(Machine.from_environment())


def _has_library() -> bool:
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError as error:
        if str(error).startswith(f"{_LIBRARY}: cannot open shared object file: No such file"):
            return False
        raise SetupError(
            f"NVIDIA's driver does not load ({error}): repair it, {_WAY_OUT}"
        ) from error
    return True

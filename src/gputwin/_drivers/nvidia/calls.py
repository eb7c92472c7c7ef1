"""Calling the driver: every status is checked, and every call finds its context."""

import threading
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from gputwin._drivers.protocol import DriverError, Status


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """What a function returns after its status: nothing, one value, or a list of several."""
    status, *values = function(*arguments)
    if status != Status.SUCCESS:
        found, text = cu.cuGetErrorString(status)
        detail = (
            ""
            if status == Status.INVALID_DEVICE
            else f"{function.__name__} returned {int(status)}."
        )
        raise DriverError(
            int(status), detail, text.decode() if found == Status.SUCCESS and text else ""
        )
    return values[0] if len(values) == 1 else values or None


class Contexts:
    """Each device's primary context: the one that CuPy, Numba and PyTorch use too.

    They are never released, since that would destroy other libraries' memory at exit.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._retained: dict[int, Any] = {}

    def __getitem__(self, device: int) -> Any:
        if device not in self._retained:
            with self._lock:
                if device not in self._retained:
                    handle = call(cu.cuDeviceGet, device)
                    self._retained[device] = call(cu.cuDevicePrimaryCtxRetain, handle)
        return self._retained[device]

    def within(self, device: int, action: Callable[[], Any]) -> Any:
        """The thread's own context, if it has one, is current again afterwards."""
        call(cu.cuCtxPushCurrent, self[device])
        try:
            return action()
        finally:
            call(cu.cuCtxPopCurrent)

    def call(self, device: int, function: Callable[..., Any], *arguments: object) -> Any:
        return self.within(device, lambda: call(function, *arguments))

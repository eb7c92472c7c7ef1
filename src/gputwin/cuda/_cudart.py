"""The few calls of CUDA's runtime API that PyTorch exposes. They return a status."""

import ctypes
from collections.abc import Callable

from gputwin._drivers.protocol import Driver, DriverError, error_string
from gputwin._runtime.runtime import RUNTIME
from gputwin.cuda.memory import mem_get_info


class cudaStatus:
    SUCCESS = 0
    ERROR_NOT_READY = 34  # As in PyTorch, although CUDA has used 600 since version 10.1.


class CudaError(RuntimeError):
    __module__ = "gputwin.cuda"

    def __init__(self, code: int) -> None:
        super().__init__(code)

    def __str__(self) -> str:
        return f"{error_string(self.args[0])} ({int(self.args[0])})"


def check_error(res: int) -> None:
    """Raise `CudaError` unless a status from `cudart()` is success."""
    if res:
        raise CudaError(res)


class _Error(int):
    success: "_Error"

    @property
    def value(self) -> int:
        return int(self)


_Error.success = _Error(0)


def _status(action: Callable[[Driver, int], object]) -> _Error:
    session = RUNTIME.session()
    try:
        action(session.driver, session.current_device())
    except DriverError as error:
        return _Error(error.error_code)
    return _Error.success


class Cudart:
    cudaError = _Error
    cudaGetErrorString = staticmethod(error_string)
    cudaMemGetInfo = staticmethod(mem_get_info)

    def cudaHostRegister(self, address: int, size: int, flags: int) -> _Error:
        """The memory is registered for all devices, whatever the flags."""
        return _status(lambda driver, device: driver.host_register(device, address, size))

    def cudaHostUnregister(self, address: int) -> _Error:
        return _status(lambda driver, device: driver.host_unregister(device, address))

    def cudaStreamCreate(self, slot: int) -> _Error:
        """Store a new stream's handle at the address `slot`."""

        def create(driver: Driver, device: int) -> None:
            handle = driver.stream_create(device, 0, blocking=True)
            RUNTIME.session().monitor.make_blocking(RUNTIME.session().stream(device, handle).key)
            ctypes.c_void_p.from_address(slot).value = handle

        return _status(create)

    def cudaStreamDestroy(self, stream: int) -> _Error:
        return _status(lambda driver, device: driver.stream_destroy(device, stream))

    def cudaProfilerStart(self) -> _Error:
        return _status(lambda driver, device: RUNTIME.session().profiler.start(device))

    def cudaProfilerStop(self) -> _Error:
        return _status(lambda driver, device: RUNTIME.session().profiler.stop(device))


def cudart() -> Cudart:
    RUNTIME.session()
    return Cudart()

"""cuBLAS handles, where the library is installed."""

import ctypes
import functools

from gputwin._system import SetupError


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError as error:
        raise SetupError(
            "cuBLAS is not installed: install the CUDA toolkit, or `pip install nvidia-cublas`"
        ) from error


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"cuBLAS error: {name} returned {status}")


def create() -> int:
    """A handle for the current context."""
    handle = ctypes.c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    return handle.value or 0


def set_stream(handle: int, stream: int) -> None:
    _call("cublasSetStream_v2", ctypes.c_void_p(handle), ctypes.c_void_p(stream))

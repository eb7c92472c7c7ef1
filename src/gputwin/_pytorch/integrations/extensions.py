"""Compiled CUDA extensions. With no driver their launches fail, and many never check for that.

So a library with device code in it may load, but may not be given the virtual GPU's memory.
"""

import ctypes
import functools
import importlib.machinery
import importlib.util
import os
import struct
import types
from collections.abc import Callable
from typing import Any

import torch

from gputwin._pytorch.ops.registration import Registration
from gputwin._runtime.runtime import RUNTIME


@functools.cache
def _own_folders() -> tuple[str, ...]:
    """Those of torch and of NVIDIA's wheels, whose libraries the bridge stands in for."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = *torch.__path__, *((nvidia and nvidia.submodule_search_locations) or ())
    return tuple(os.path.realpath(folder) + os.sep for folder in folders)


def has_device_code(path: object) -> bool:
    """Whether an ELF file has the section in which nvcc puts its kernels."""
    if not isinstance(path, str | os.PathLike) or os.path.realpath(path).startswith(_own_folders()):
        return False
    try:
        with open(path, "rb") as file:
            table, size, names = struct.unpack("<40xQ10xH2xH", file.read(64))
            start, length = struct.unpack(
                "<24xQQ", os.pread(file.fileno(), 40, table + size * names)
            )
            return b".nv_fatbin\0" in os.pread(file.fileno(), min(length, 1 << 20), start)
    except (OSError, OverflowError, struct.error):
        return False


def _is_on_device(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.is_cuda)
    if isinstance(value, list | tuple):
        return any(map(_is_on_device, value))
    address = value.value if isinstance(value, ctypes.c_void_p) else value
    if not isinstance(address, int) or not RUNTIME.initialized:
        return False
    return RUNTIME.driver.pointer_device(address) is not None


def _refuse(name: str, path: str, *arguments: object) -> None:
    if _is_on_device(arguments):
        raise NotImplementedError(
            f"{name} is in a compiled CUDA extension ({os.path.basename(path)}), "
            "which cannot run on gputwin's virtual GPUs"
        )


def _guarded(function: Callable[..., Any], path: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        _refuse(function.__name__, path, *args, *kwargs.values())
        return function(*args, **kwargs)

    return guarded


def _guard_members(owner: Any, path: str, seen: set[int]) -> None:
    seen.add(id(owner))
    for name, member in list(vars(owner).items()):
        if isinstance(member, types.BuiltinFunctionType) and not isinstance(owner, type):
            setattr(owner, name, _guarded(member, path))
        elif type(member).__name__ == "instancemethod" and name != "__init__":  # pybind11's.
            setattr(owner, name, _guarded(member.__func__, path))
        elif isinstance(member, type | types.ModuleType) and id(member) not in seen:
            home = member.__module__ if isinstance(member, type) else member.__name__
            if home.startswith(getattr(owner, "__name__", "?")):
                _guard_members(member, path, seen)


def apply(registration: Registration) -> None:
    loader: Any = importlib.machinery.ExtensionFileLoader
    create, execute, open_library = loader.create_module, loader.exec_module, ctypes.CDLL.__init__

    def create_module(self: Any, spec: Any) -> Any:
        if not has_device_code(self.path):
            return create(self, spec)
        with registration.replacing_new_kernels():
            return create(self, spec)

    def exec_module(self: Any, module: Any) -> None:
        execute(self, module)
        if has_device_code(self.path):
            _guard_members(module, self.path, set())

    def init(self: Any, name: Any, *args: Any, **kwargs: Any) -> None:
        if not has_device_code(name):
            return open_library(self, name, *args, **kwargs)
        with registration.replacing_new_kernels():
            open_library(self, name, *args, **kwargs)
        plain = self._FuncPtr

        def call(function: Any, *arguments: object) -> Any:
            _refuse(function.__name__, os.fspath(name), *arguments)
            return plain.__call__(function, *arguments)

        members = {"__call__": call, "_flags_": plain._flags_, "_restype_": plain._restype_}
        self._FuncPtr = type(plain)("_FuncPtr", (plain,), members)
        return None

    loader.create_module, loader.exec_module = create_module, exec_module
    ctypes.CDLL.__init__ = init  # type: ignore[method-assign]

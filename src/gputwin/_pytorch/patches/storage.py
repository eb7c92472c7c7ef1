"""Storages and the legacy tensor types, whose CUDA branches are compiled into torch."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from gputwin._checks.regions import Region
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.patches.patcher import Patcher
from gputwin._runtime.runtime import RUNTIME

_Base = torch._C.StorageBase


def apply(patcher: Patcher) -> None:
    torch.UntypedStorage.__new__ = staticmethod(_new)
    torch.UntypedStorage.resize_ = _resize
    torch.serialization.location_tag = _noting_reads(torch.serialization.location_tag)
    if not torch._C._has_cuda:
        for legacy in [kind for kind in torch._tensor_classes if kind.is_cuda]:
            BRIDGE.native.enable_legacy_type(legacy)


def _noting_reads(location_tag: Callable[[Any], str]) -> Callable[[Any], str]:
    """`torch.save` asks this of each storage, whose bytes it then reads with no operator."""

    @functools.wraps(location_tag)
    def tag(storage: Any) -> str:
        if RUNTIME.initialized and (plain := storage.untyped()).device.type == "cpu":
            region = Region(0, plain.data_ptr(), plain.nbytes())
            BRIDGE.session().monitor.touch_pinned(region, write=False)
        return location_tag(storage)

    return tag


def _new(cls: type, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device")
    if device is None or torch.device(device).type != "cuda":
        return _Base.__new__(cls, *args, **kwargs)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if len(args) > 1 or "allocator" in kwargs:
            raise TypeError("a CUDA storage takes a size or a sequence of bytes, and a device")
        given = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
        if hasattr(given, "__index__"):
            return torch.empty(given, dtype=torch.uint8, device=device).untyped_storage()
        return torch.tensor(list(given), dtype=torch.uint8, device=device).untyped_storage()


def _resize(self: Any, size: int) -> Any:
    if self.device.type != "cuda":
        return _Base.resize_(self, size)
    if size < 0:
        raise RuntimeError(f"Requested storage size ({size}) cannot be represented as a size_t")
    BRIDGE.native.resize_storage(self, size)
    return self

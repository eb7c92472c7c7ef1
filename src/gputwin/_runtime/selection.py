"""Each thread's current device, and its current stream on each device."""

import threading
from typing import Protocol


class Selection(Protocol):
    """Plain storage. The PyTorch bridge swaps in its own, which its kernels can read from C++."""

    def device(self) -> int: ...

    def set_device(self, device: int, /) -> None: ...

    def stream_id(self, device: int, /) -> int: ...

    def set_stream_id(self, device: int, id: int, /) -> None: ...


class ThreadSelection(threading.local):
    def __init__(self) -> None:
        self._device = 0
        self._streams: dict[int, int] = {}

    def device(self) -> int:
        return self._device

    def set_device(self, device: int) -> None:
        self._device = device

    def stream_id(self, device: int) -> int:
        return self._streams.get(device, 0)

    def set_stream_id(self, device: int, id: int) -> None:
        self._streams[device] = id

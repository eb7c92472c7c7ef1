"""NCCL's buffers, estimated from its defaults: their memory, and the sends that they hold."""

import collections
import os
from typing import cast

import torch

from gputwin._drivers.protocol import DriverError, Status
from gputwin._drivers.virtual.driver import VirtualDriver
from gputwin._drivers.virtual.memory import GRAIN
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._runtime.runtime import RUNTIME
from gputwin._units import KIB, MIB, ceil_div, round_up

_LOW_LATENCY_BUFFERS = 512 * KIB + 4800 * KIB  # Of the protocols LL and LL128.
_MOST_CHANNELS, _PCIE_CHANNELS = 32, 2
_STEPS, _STEP_SIZE = 8, 128 * KIB  # NCCL_STEPS, and the smallest default of a P2P chunk.


def _setting(name: str, default: int) -> int:
    """NCCL ignores a value that is no number."""
    text = os.environ.get(name, "").strip()
    return int(text) if text.isdecimal() else default


def _driver() -> VirtualDriver:
    return cast(VirtualDriver, RUNTIME.driver)


def connection_size(point_to_point: bool) -> int:
    """The bytes for sending to one rank and receiving from one, on all channels."""
    card = BRIDGE.card
    if not card.peer_access:  # The buffers are then in the host's shared memory.
        return 0
    over_nvlink = _MOST_CHANNELS if point_to_point else min(2 * card.nvlinks, _MOST_CHANNELS)
    channels = over_nvlink if card.nvlinks else _PCIE_CHANNELS
    channels = min(channels, _setting("NCCL_MAX_NCHANNELS", channels))
    receiving = round_up(_setting("NCCL_BUFFSIZE", 4 * MIB) + _LOW_LATENCY_BUFFERS, GRAIN)
    return channels * (receiving + GRAIN)


class Buffers:
    """Those of one communicator. NCCL connects two ranks when they first need it."""

    def __init__(self) -> None:
        self._blocks: dict[tuple[int, int | None], int] = {}

    def connect(self, device: int, peer: int | None = None) -> None:
        """With a peer, for sends and receives. Otherwise for the ring of the collectives."""
        if (device, peer) in self._blocks or not (size := connection_size(peer is not None)):
            return
        caveat(
            "NCCL's buffers, outside PyTorch's allocator, are an estimate from its default sizes. "
            "Trees, NVLS and network links take more"
        )
        try:
            self._blocks[device, peer] = _driver().mem_alloc_vital(device, size)
        except DriverError as error:
            if error.error_code != Status.OUT_OF_MEMORY:
                raise
            raise torch.distributed.DistBackendError(
                "NCCL error: unhandled cuda error\nncclUnhandledCudaError: Call to CUDA function "
                "failed.\nLast error:\nCuda failure 2 'out of memory'"
            ) from None

    def release(self) -> None:
        while self._blocks and not RUNTIME.in_bad_fork:
            (device, _), address = self._blocks.popitem()
            _driver().mem_free_vital(device, address)


class SendBuffer:
    """That of one connection. A send that fits in it finishes before its receive has begun."""

    def __init__(self) -> None:
        self._steps: collections.deque[int] = collections.deque()

    def add(self, size: int) -> int:
        """Returns how many of the latest sends, with this one, fit at once."""
        self._steps.append(max(1, ceil_div(size, _STEP_SIZE)))
        while sum(self._steps) > _STEPS:
            self._steps.popleft()
        return len(self._steps)

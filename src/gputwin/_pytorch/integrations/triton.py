"""Triton's kernels, through its own interpreter. It gets a driver that describes the card."""

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.patcher import lookup, wrap


class _Driver:
    def __init__(self, target: Any) -> None:
        self._target = target
        self.utils = types.SimpleNamespace(get_device_properties=_properties)
        self.get_current_device = torch.cuda.current_device
        self.set_current_device = torch.cuda.set_device
        self.get_device_capability = torch.cuda.get_device_capability

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"gputwin runs Triton through its interpreter, which has no driver's {name}"
        )

    def get_current_stream(self, device: int | None = None) -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def get_current_target(self) -> Any:
        major, minor = torch.cuda.get_device_capability()
        return self._target("cuda", 10 * major + minor, 32)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", torch.cuda.current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_empty_cache_for_benchmark(self) -> Any:
        return torch.empty(0, device="cuda")

    def clear_cache(self, cache: Any) -> None:
        """The host's times say nothing of a GPU's cache."""

    def get_benchmarker(self) -> Callable[..., Any]:
        """An autotuner finds all its configurations equal, and takes the first."""

        def time(call: object, quantiles: Sequence[float] | None = None, **rest: object) -> Any:
            return [0.0] * len(quantiles) if quantiles else 0.0

        return time


def _properties(device: int) -> dict[str, int]:
    card = torch.cuda.get_device_properties(device)
    return {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": card.regs_per_multiprocessor,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
        "sm_clock_rate": card.clock_rate,
        "mem_clock_rate": card.memory_clock_rate,
        "mem_bus_width": card.memory_bus_width,
    }


def apply() -> None:
    when_imported("triton", _give_driver)
    when_imported("triton.runtime.interpreter", _note_launches)


def _give_driver() -> None:
    triton: Any = sys.modules["triton"]
    lookup(triton.runtime.driver, "set_active")(_Driver(triton.backends.compiler.GPUTarget))


def _note_launches() -> None:
    @wrap(lookup(sys.modules["triton.runtime.interpreter"], "GridExecutor"), "__call__")
    def launch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        caveat("Triton's interpreter waits for the stream, and is not checked for races", "call")
        return original(*args, **kwargs)

"""What Triton asks of a GPU's driver, after `CudaDriver` in its `backends/nvidia/driver.py`."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import torch
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaDriver

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.integrations.triton.launcher import Launcher
from gputwin._units import MIB, round_up

_TRIAL_RUNS = 3  # A real tuner makes hundreds. One would hide a kernel that adds to its output.
_REGISTERS_PER_BLOCK, _THREADS_PER_BLOCK, _WARP = 65536, 1024, 32


class Driver(CudaDriver):  # type: ignore[misc]
    def __init__(self) -> None:
        self.utils, self.launcher_cls = _Utilities(), Launcher
        self.get_device_capability = torch.cuda.get_device_capability
        self.get_current_device = torch.cuda.current_device
        self.set_current_device = torch.cuda.set_device

    def get_current_stream(self, device: int) -> int:
        return BRIDGE.session().current_stream(device).handle

    def get_current_target(self) -> Any:
        major, minor = BRIDGE.card.capability
        return GPUTarget("cuda", 10 * major + minor, _WARP)

    def clear_cache(self, cache: object) -> None:
        """Writing the benchmark's 256 MiB would only take the host's time and memory."""


def repeat_untimed(call: Callable[[], object], quantiles: Sequence[float], **rest: object) -> Any:
    """In place of `triton.testing.do_bench`. The tuner finds all equal, and takes the first."""
    caveat("Triton's autotuner ran each configuration, and took the first that works, untimed")
    call()
    torch.cuda.synchronize()
    cache = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")  # It would flush L2 with this.
    for _ in range(_TRIAL_RUNS - 1):
        call()
    torch.cuda.synchronize()
    del cache
    return [1.0] * len(quantiles)


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        card = torch.cuda.get_device_properties(device)
        return {
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": _REGISTERS_PER_BLOCK,
            "multiprocessor_count": card.multi_processor_count,
            "warpSize": card.warp_size,
            "sm_clock_rate": card.clock_rate,
            "mem_clock_rate": card.memory_clock_rate,
            "mem_bus_width": card.memory_bus_width,
        }

    def load_binary(self, name: str, cubin: bytes, shared: int, device: int) -> tuple[int, ...]:
        """Handles of a module and a function, then registers, spills and the most threads."""
        registers, spilled_bytes = _resource_usage(cubin) if cubin else (16, 0)
        warps = _REGISTERS_PER_BLOCK // round_up(registers * _WARP, 256) // 4 * 4
        return 1, 1, registers, spilled_bytes // 4, min(warps * _WARP, _THREADS_PER_BLOCK)

    def unload_module(self, module: int) -> None:
        """Nothing was loaded."""

    def set_printf_fifo_size(self, size: int) -> None:
        """Nothing that a kernel prints is dropped."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"gputwin's virtual GPUs do not support {name} of Triton's driver")


def _resource_usage(cubin: bytes) -> tuple[int, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = (int(re.findall(rf"\b{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    return max(registers, 1), stack

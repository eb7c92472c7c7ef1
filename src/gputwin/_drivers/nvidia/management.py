"""What only NVML knows. It works without starting CUDA, and numbers devices in its own way."""

from collections.abc import Callable
from typing import Any, TypeVar

from gputwin._system import SetupError

T = TypeVar("T")


def _ask(question: Callable[[Any], T]) -> T:
    try:
        import pynvml
    except ImportError as error:
        raise SetupError(
            "this needs nvidia-ml-py: install gputwin with the `nvidia` extra"
        ) from error
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise SetupError(f"NVML failed: {error}") from error


def uuids() -> list[str]:
    def question(nvml: Any) -> list[str]:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        return [nvml.nvmlDeviceGetUUID(handle).removeprefix("GPU-") for handle in handles]

    return _ask(question)


def _handle(nvml: Any, uuid: str) -> Any:
    try:
        return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
    except nvml.NVMLError_NotFound:  # CUDA gives a MIG instance's own UUID.
        return nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")


def utilization(uuid: str) -> tuple[int, int]:
    rates = _ask(lambda nvml: nvml.nvmlDeviceGetUtilizationRates(_handle(nvml, uuid)))
    return rates.gpu, rates.memory


def process_memory(uuid: str) -> dict[int, int]:
    processes = _ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(_handle(nvml, uuid)))
    return {process.pid: process.usedGpuMemory or 0 for process in processes}

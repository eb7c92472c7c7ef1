"""Making the `pynvml` module answer for the virtual cards. What they lack is "not supported"."""

import os
import sys
from typing import Any

from gputwin._management import readings
from gputwin._management.readings import CUDA_VERSION, DRIVER_VERSION, Reading
from gputwin._runtime.card_reads import NotedProperties
from gputwin._runtime.runtime import RUNTIME

_SAMPLE_MICROSECONDS = 167_000


class _Handle(int):
    def __bool__(self) -> bool:
        return True


def _affinity(words: int) -> list[int]:
    """Every core is as near to a virtual card as any other."""
    mask = sum(1 << core for core in os.sched_getaffinity(0))
    return [mask >> 64 * word & (1 << 64) - 1 for word in range(words)]


def patch() -> None:
    nvml: Any = sys.modules["pynvml"]

    def find(matches: Any, error: int) -> _Handle:
        for reading in filter(matches, readings.read()):
            return _Handle(reading.slot)
        raise nvml.NVMLError(error)

    def named(name: str | bytes, field: str) -> _Handle:
        text = name.decode() if isinstance(name, bytes) else name
        return find(lambda reading: getattr(reading, field) == text, nvml.NVML_ERROR_NOT_FOUND)

    def memory(reading: Reading, version: object = None) -> Any:
        kind = nvml.c_nvmlMemory_v2_t if version else nvml.c_nvmlMemory_t
        total = NotedProperties(*reading.properties).total_memory
        return kind(total=total, free=total - reading.used, used=reading.used)

    def processes(reading: Reading) -> list[Any]:
        rows = ({"pid": pid, "usedGpuMemory": size} for pid, size in reading.processes.items())
        return list(map(nvml.nvmlFriendlyObject, rows))

    def c_function(name: str) -> Any:
        """Tools look for a function to tell the driver's age, so each exists."""
        return lambda *arguments: nvml.NVML_ERROR_NOT_SUPPORTED

    def idle(value: int) -> Any:
        def sensor(reading: Reading, *which: object) -> int:
            RUNTIME.record.caveat("A virtual GPU's temperature, fan speed and power never change")
            return value

        return sensor

    def clock(reading: Reading, kind: int) -> int:
        card = reading.card
        return card.memory_clock_mhz if kind == nvml.NVML_CLOCK_MEM else card.clock_mhz

    def capability(reading: Reading) -> tuple[int, int]:
        properties = NotedProperties(*reading.properties)
        return properties.major, properties.minor

    def nvlink(reading: Reading, link: int) -> int:
        if link >= reading.card.nvlinks:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        return int(nvml.NVML_FEATURE_ENABLED)

    of_a_card: dict[str, Any] = {
        "Index": lambda reading: reading.slot,
        "MinorNumber": lambda reading: reading.slot,
        "Name": lambda reading: NotedProperties(*reading.properties).name,
        "UUID": lambda reading: reading.uuid,
        "CudaComputeCapability": capability,
        "PciInfo": lambda r: nvml.nvmlPciInfo_t(
            bus=r.properties.pci_bus_id, busId=r.bus_id.encode()
        ),
        "MemoryInfo": memory,
        "UtilizationRates": lambda reading: nvml.c_nvmlUtilization_t(),
        "ComputeRunningProcesses": processes,
        "ComputeRunningProcesses_v3": processes,
        "GraphicsRunningProcesses": lambda reading: [],
        "CpuAffinity": lambda reading, words: _affinity(words),
        "Temperature": idle(readings.TEMPERATURE),
        "TemperatureV": idle(readings.TEMPERATURE),
        "FanSpeed": idle(0),
        "PowerUsage": idle(0),
        "EnforcedPowerLimit": lambda reading: 1000 * reading.card.watts,
        "PowerManagementLimit": lambda reading: 1000 * reading.card.watts,
        "EncoderUtilization": lambda reading: [0, _SAMPLE_MICROSECONDS],
        "DecoderUtilization": lambda reading: [0, _SAMPLE_MICROSECONDS],
        "ClockInfo": clock,
        "MaxClockInfo": clock,
        "ComputeMode": lambda reading: nvml.NVML_COMPUTEMODE_DEFAULT,
        "PerformanceState": lambda reading: nvml.NVML_PSTATE_0,
        "NvLinkState": nvlink,
        "MigMode": lambda reading: [0, 0],
    }

    def by_handle(answer: Any) -> Any:
        return lambda handle, *args, **kwargs: answer(readings.read()[handle], *args, **kwargs)

    vars(nvml).update(
        {f"nvmlDeviceGet{name}": by_handle(answer) for name, answer in of_a_card.items()}
    )
    vars(nvml).update(
        nvmlInit=lambda: None,
        nvmlInitWithFlags=lambda flags: None,
        nvmlShutdown=lambda: None,
        nvmlSystemGetDriverVersion=lambda: DRIVER_VERSION,
        nvmlSystemGetCudaDriverVersion=lambda: CUDA_VERSION[0] * 1000 + CUDA_VERSION[1] * 10,
        nvmlDeviceGetCount=lambda: len(readings.read()),
        nvmlDeviceGetHandleByIndex=lambda index: find(
            lambda reading: reading.slot == index, nvml.NVML_ERROR_INVALID_ARGUMENT
        ),
        nvmlDeviceGetHandleByUUID=lambda uuid: named(uuid, "uuid"),
        nvmlDeviceGetHandleByPciBusId=lambda id: named(id, "bus_id"),
        _nvmlGetFunctionPointer=c_function,
    )
    nvml.nvmlSystemGetCudaDriverVersion_v2 = nvml.nvmlSystemGetCudaDriverVersion

"""The memory and the time of a program's steps."""

import contextlib
import gc
import os
import pkgutil
import statistics
import time

import torch
from torch import cuda

from probes.history import History
from probes.memory import reading
from tools.recorder.gpu import kernels

_STEPS = 3
_SECONDS_A_ROUND = 0.15


def _build(module, name):
    torch.manual_seed(0)
    return pkgutil.resolve_name(f"tools.recorder.gpu.programs.{module}:PROGRAMS")[name]()


def _mark(label):
    """The peaks are those since the previous mark."""
    gc.collect()
    more = {"peak_reserved": cuda.max_memory_reserved(), "ooms": cuda.memory_stats()["num_ooms"]}
    mark = reading(label) | more
    cuda.reset_peak_memory_stats()
    return mark


def marks(module, name):
    """The memory after building and after each of a few steps."""
    step, found = _build(module, name), [_mark("built")]
    for number in range(_STEPS):
        step()
        found.append(_mark(f"step{number}"))
    return {mark.pop("label"): mark for mark in found}


def events(module, name):
    """The allocations of building and of two steps, and what NVML then says of the process."""

    def run():
        step = _build(module, name)
        for _ in range(2):
            gc.collect()
            step()
        return step

    cuda.init()
    # Inductor's kernels allocate where the profiler does not see it.
    _step, found = History(with_operators=not name.startswith("compiled")).watch(run)
    return {"events": found, "reserved": cuda.memory_reserved(), "process": _process_memory()}


def times(module, name):
    step = _build(module, name)
    for _ in range(_STEPS):
        step()
        gc.collect()
    count = max(1, min(50, int(_SECONDS_A_ROUND / _seconds(step, 1))))
    rounds = [_seconds(step, count) for _ in range(4)][1:]
    found = {"step_seconds": statistics.median(rounds), "rounds": rounds}
    yield found
    rows = kernels.profile(step)
    busy = sum(microseconds for row in rows for _, microseconds in row["kernels"]) / 1e6
    yield found | {"kernel_seconds": busy, "operators": rows}


def _seconds(step, count):
    cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    cuda.synchronize()
    return (time.perf_counter() - began) / count


def _process_memory():
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        users = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
        return next((user.usedGpuMemory for user in users if user.pid == os.getpid()), None)
    return None

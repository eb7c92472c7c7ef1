"""Texts and statistics of `torch.cuda`, on a device of 1 GiB."""

import inspect
import os
import subprocess
import sys

import torch
from torch import cuda

MIB = 1 << 20


def _bytes(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def release():
    return torch.__version__


def after_running_out():
    """Four tensors are allocated, the last is freed, and a fifth does not fit."""
    tensors = [_bytes(size) for size in (1000, 3 * MIB, 300 * MIB + 1, 50 * MIB)]
    tensors.pop()
    try:
        _bytes(900 * MIB)
    except torch.OutOfMemoryError as error:
        message = str(error)
    return {
        "message": message,
        "summary": cuda.memory_summary(),
        "abbreviated_summary": cuda.memory_summary(abbreviated=True),
        "stats": cuda.memory_stats(),
    }


def host_memory_stats_keys():
    cuda.init()
    return list(cuda.host_memory_stats())


def pinned_memory():
    """The host allocator's statistics after each of a few steps."""
    cuda.init()
    scope = {
        "cuda": cuda,
        "empty_host_cache": torch._C._host_emptyCache,
        "pinned": lambda size: torch.empty(size, dtype=torch.uint8, pin_memory=True),
    }
    steps = (
        "a, b = pinned(1000), pinned(3 << 20)",
        "del a",
        "a = pinned(600)",
        "pinned(1 << 16); pinned(1 << 17)",
        "b.cuda(non_blocking=True); del b",
        "cuda.synchronize(); c = pinned(8)",
        "del a; empty_host_cache()",
        "cuda.reset_peak_host_memory_stats()",
        "cuda.reset_accumulated_host_memory_stats()",
    )
    readings = {}
    for step in steps:
        exec(step, scope)
        stats = cuda.host_memory_stats_as_nested_dict()
        readings[step] = {
            name: stats[name] for name in ("active_requests", "active_bytes", "allocated_bytes")
        }
    return readings


def snapshot_keys():
    cuda.memory._record_memory_history(stacks="python")
    tensor = _bytes(1000)
    snapshot = cuda.memory._snapshot()
    del tensor
    segment = snapshot["segments"][0]
    parts = {
        "snapshot": snapshot,
        "segment": segment,
        "block": segment["blocks"][0],
        "trace_entry": snapshot["device_traces"][0][-1],
        "allocator_settings": snapshot["allocator_settings"],
    }
    return {name: sorted(part) for name, part in parts.items()}


def private_pool_stats():
    """The nested statistics that name a pool, while it has a tensor and after it has gone."""
    pool = cuda.MemPool()
    with cuda.use_mem_pool(pool):
        tensor = _bytes(1000)

    def reading():
        stats = cuda.memory_stats_as_nested_dict()
        return {name: repr(each) for name, each in stats.items() if "pool" in name}

    during = reading()
    del tensor, pool
    return {"during": during, "after": reading()}


def graph_rng_state():
    """The bytes allocated after each step in the life of a graph that draws random numbers."""
    tensor, graph, readings = torch.empty(128, device="cuda"), cuda.CUDAGraph(), {}
    with cuda.stream(cuda.Stream()):
        steps = {
            "begin": graph.capture_begin,
            "draw": tensor.uniform_,
            "end": graph.capture_end,
            "reset": graph.reset,
        }
        for name, step in steps.items():
            step()
            readings[name] = cuda.memory_allocated() - tensor.nbytes
    return readings


def reprs():
    """The properties, the stream handles and the range of priorities are the stand-in's."""
    side, properties = cuda.Stream(), cuda.get_device_properties(0)
    cuda.manual_seed(7)
    return {
        "default_stream": repr(cuda.default_stream()),
        "side_stream": repr(side),
        "stream_ids": [side.stream_id] + [cuda.Stream().stream_id for _ in range(33)],
        "high_priority_stream_id": cuda.Stream(priority=-1).stream_id,
        "priority_range": cuda.Stream.priority_range(),
        "event": repr(cuda.Event()),
        "properties": repr(properties),
        "property_names": [name for name in dir(properties) if not name.startswith("_")],
        "rng_state_after_seed_7": cuda.get_rng_state().tolist(),
    }


def libraries():
    return {
        "cuda": torch.version.cuda,
        "cudnn": torch._C._cudnn.getCompileVersion(),
        "nccl": cuda.nccl.version(),
        "architectures": torch._C._cuda_getArchFlags(),
    }


def setting(text):
    """The first line of the error for some allocator settings, if there is one."""
    cuda.init()
    try:
        torch._C._accelerator_setAllocatorSettings(text)
    except (RuntimeError, ValueError) as error:
        return f"{type(error).__name__}: {str(error).splitlines()[0]}"
    return "accepted"


def settings_from_environment(variables):
    """The maximum split size in a new process, or why that did not start."""
    code = "import torch; torch.cuda.init(); print(torch.cuda.memory_stats()['max_split_size'])"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | variables, capture_output=True, text=True
    )
    return done.stdout.strip() or done.stderr.strip().splitlines()[-1]


def signatures():
    """The private and public names that have to do with CUDA."""
    private = [name for name in dir(torch._C) if "cuda" in name.lower() or "_accelerator" in name]
    modules = {"torch._C": (torch._C, private)} | {
        module.__name__: (module, [name for name in dir(module) if not name.startswith("__")])
        for module in (cuda, cuda.memory)
    }
    return {
        f"{prefix}.{name}": _signature(getattr(module, name))
        for prefix, (module, names) in modules.items()
        for name in names
    }


def _signature(value):
    if inspect.isclass(value):
        return {
            name: _signature_of_function(getattr(value, name, None)) for name in _members(value)
        }
    return _signature_of_function(value)


def _members(kind):
    if kind.__name__.endswith("Tensor"):  # The legacy types repeat all of Tensor's methods.
        return []
    return [name for name in vars(kind) if name == "__init__" or not name.startswith("__")]


def _signature_of_function(value):
    if not callable(value):
        return type(value).__name__
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):  # pybind11 puts it in the docstring.
        return (value.__doc__ or "").partition("\n")[0]
    return f"({', '.join(str(each.replace(annotation=each.empty)) for each in parameters)})"

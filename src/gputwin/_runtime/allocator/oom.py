"""PyTorch's out-of-memory error. Programs match on its text, so every word is kept."""

import os

from gputwin._runtime.allocator.segments import Segments
from gputwin._runtime.errors import OutOfMemoryError
from gputwin._system import SetupError
from gputwin._units import format_size


def failure(segments: Segments, size: int, limit: int, private: int) -> OutOfMemoryError:
    driver, device, stats = segments.driver, segments.device, segments.stats
    free, total = driver.mem_info(device)
    try:
        processes = driver.process_memory(device)
    except SetupError:  # As in PyTorch, the error does without NVML.
        processes = {}
    users = "".join(
        [
            f"Including non-PyTorch memory, this process has {format_size(used)} memory in use. "
            if pid == os.getpid()
            else f"Process {pid} has {format_size(used)} memory in use. "
            for pid, used in processes.items()
        ]
    )
    allowed = f"{format_size(limit)} allowed; " if limit >= 0 else ""
    # No other tensor can use a private pool's free blocks, so PyTorch counts them as allocated.
    allocated = stats.allocated_bytes.all.current + private
    unallocated = stats.reserved_bytes.all.current - allocated
    pools = f"with {format_size(private)} allocated in private pools (e.g., CUDA Graphs), "
    behaviour, expandable = segments.settings.behaviour, segments.settings.expandable
    advice = behaviour.oom_advice_when_expandable if expandable else behaviour.oom_advice
    error = OutOfMemoryError(
        f"CUDA out of memory. Tried to allocate {format_size(size)}. GPU {device} has a total "
        f"capacity of {format_size(total)} of which {format_size(free)} is free. {users}{allowed}"
        f"Of the allocated memory {format_size(allocated)} is allocated by PyTorch, "
        f"{pools if private else ''}and {format_size(unallocated)} is reserved by PyTorch but "
        f"unallocated.{advice}"
    )
    error._facts = device, size, limit if limit >= 0 else total, free
    return error


def rejection(size: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        "CUDA out of memory. Allocation was preemptively rejected because it would exceed "
        f"per_process_memory_fraction limit. Requested size: {format_size(size)}"
    )

"""Turning a CPU kernel's error into the one that CUDA's kernel would have given."""

import re

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.ops.registry import Registry
from gputwin._units import format_size

_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .*you tried to allocate (\d+) bytes")


def raise_as_cuda(registry: Registry, operator: str, message: str) -> None:
    """Return if the CPU's error is CUDA's too."""
    for failure in registry.failures(operator.removeprefix("aten::")):
        if re.search(failure.pattern, message):
            raise failure.translate(operator, message)
    if "not implemented on the CPU" in message:
        raise NotImplementedError(f"gputwin cannot run this form of {operator}: {message}")
    if full := _HOST_IS_FULL.search(message):
        session, size = BRIDGE.session(), int(full[1])
        stream = session.current_stream(session.current_device())
        # If the GPU has no room either, the program gets its out-of-memory error.
        session.allocator.free_checked(
            session.allocator.allocate(stream.device, size, stream.handle)
        )
        raise MemoryError(
            f"The virtual GPU has room for {format_size(size)} in {operator}, but this machine, "
            "which does the computing, has not"
        )

"""Changes to torch's Python side.

`torch.cuda` itself stays PyTorch's, so its signatures and its checks are the real ones. What is
replaced is the layer below, `torch._C._cuda_*`, which the CPU wheel lacks and the CUDA wheel aims
at a driver.
"""

from gputwin._pytorch import dry_run
from gputwin._pytorch.backend import Backend
from gputwin._pytorch.patches import (
    comm,
    compiler,
    devices,
    distributed,
    extensions,
    graphs,
    libraries,
    memory,
    profiler,
    storage,
    streams,
    triton,
    unavailable,
)
from gputwin._pytorch.patches.patcher import Patcher


def apply(backend: Backend) -> None:
    patcher = Patcher()
    storage.apply(patcher)
    devices.apply(patcher, backend)
    streams.apply(patcher)
    memory.apply(patcher, backend)
    graphs.apply(patcher)
    libraries.apply(patcher)
    comm.apply(patcher)
    distributed.apply(patcher)
    profiler.apply()
    unavailable.apply(patcher)
    compiler.apply()
    triton.apply()
    extensions.apply()
    dry_run.apply()
    patcher.finish()

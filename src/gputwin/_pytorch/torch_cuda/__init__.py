"""Stand-ins for `torch._C._cuda_*` and the other private names under `torch.cuda`.

`torch.cuda` itself stays PyTorch's, so its signatures and its checks are the real ones. The layer
below it is replaced, since the CPU wheel lacks that layer and the CUDA wheel's calls a driver.
"""

from gputwin._pytorch.backend import Backend
from gputwin._pytorch.patcher import Patcher
from gputwin._pytorch.torch_cuda import (
    comm,
    cudnn,
    devices,
    graph_trees,
    graphs,
    ipc,
    libraries,
    memory,
    numpy_views,
    profiler,
    storage,
    streams,
    unavailable,
)


def apply(patcher: Patcher, backend: Backend) -> None:
    storage.apply(patcher)
    numpy_views.apply()
    devices.apply(patcher, backend)
    streams.apply(patcher)
    memory.apply(patcher, backend)
    graphs.apply(patcher)
    graph_trees.apply(patcher)
    libraries.apply(patcher)
    cudnn.apply(patcher)
    comm.apply(patcher)
    ipc.apply(patcher)
    profiler.apply()
    unavailable.apply(patcher)  # Last, since it refuses all that the others have not provided.

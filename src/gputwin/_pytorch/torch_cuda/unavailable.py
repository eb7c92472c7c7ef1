"""Features that the virtual GPU does not have. Each says so, and none reaches a real driver."""

import torch

from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.patcher import Patcher

_FEATURES = {
    "custom CUDA allocators": (
        *("_cuda_customAllocator", "_cuda_changeCurrentAllocator", "_cuda_getAllocator"),
        "_cuda_cudaHostAllocator",
    ),
    "handles of cuSOLVER": ("_cuda_getCurrentSolverHandle",),
    "kernels compiled from CUDA source": ("_cuda_jiterator_compile_and_launch_kernel",),
    "TunableOp": ("_cuda_tunableop_enable", "_cuda_tunableop_tuning_enable"),
    "torch.cuda.nccl (torch.distributed's nccl backend works)": (
        *("_nccl_all_gather", "_nccl_all_reduce", "_nccl_broadcast", "_nccl_init_rank"),
        *("_nccl_reduce", "_nccl_reduce_scatter", "_nccl_unique_id"),
    ),
}


class _HostMemPool:
    __init__ = unsupported("pools of pinned memory")


def apply(patcher: Patcher) -> None:
    patcher.provide_functions(tunableop_is_enabled=lambda: False)
    for feature, names in _FEATURES.items():
        patcher.provide(**{name: unsupported(feature) for name in names})
    for name, member in list(vars(torch._C).items()):
        if (
            name.startswith("_cuda_")
            and name not in patcher.provided
            and not isinstance(member, type)
        ):
            patcher.provide(**{name: unsupported(f"torch._C.{name}")})
    for name in "temperature", "power_draw", "clock_rate":
        patcher.replace(torch.cuda, name, unsupported(f"torch.cuda.{name}()"))
    patcher.replace(torch.cuda.memory, "HostMemPool", _HostMemPool)
    patcher.replace(torch.cuda, "_compile_kernel", unsupported("kernels compiled from CUDA source"))

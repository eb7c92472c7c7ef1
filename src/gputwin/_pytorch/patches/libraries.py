"""What torch exposes of CUDA's libraries: the runtime API, cuDNN, NVTX and attention."""

import enum
import functools
import types
from typing import Any

import torch

from gputwin import cuda
from gputwin._pytorch.bridge import BRIDGE, caveat, with_torch_errors
from gputwin._pytorch.footprints.products import WORKSPACES
from gputwin._pytorch.kernels import attention_choice
from gputwin._pytorch.patches.patcher import Patcher, module_of
from gputwin._pytorch.toolkit import toolkit
from gputwin.cuda._cudart import Cudart


def apply(patcher: Patcher) -> None:
    patcher.provide(_cudart=_Cudart(), _nvtx=_nvtx(), _has_magma=True)
    torch.cuda._cudart, torch.cuda.nvtx._nvtx = torch._C._cudart, torch._C._nvtx
    torch.cuda.has_magma = True
    _provide_cudnn(patcher)
    patcher.provide_functions(
        getCurrentBlasHandle=_blas_handle,
        clearCublasWorkspaces=WORKSPACES.clear,
        getCublasWorkspaceSize=WORKSPACES.chosen_size,
        setCublasWorkspaceSize=WORKSPACES.set_size,
        resetCublasWorkspaceSize=WORKSPACES.set_size,
    )
    patcher.provide(
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=functools.partial(_can_use, attention_choice.FLASH),
        _can_use_mem_efficient_attention=functools.partial(_can_use, attention_choice.EFFICIENT),
        _can_use_cudnn_attention=functools.partial(_can_use, attention_choice.CUDNN),
    )


def _blas_handle() -> int:
    """Programs ask for this to have the workspace allocated early."""
    caveat("current_blas_handle() gives a number that no cuBLAS can use")
    return int(BRIDGE.native.need_blas_workspace()) + 1


def _can_use(backend: int, params: Any, debug: bool) -> bool:
    call = attention_choice.Call._make(getattr(params, f) for f in attention_choice.Call._fields)
    return attention_choice.can_use(backend, call, debug)


def _provide_cudnn(patcher: Patcher) -> None:
    library = module_of(
        "_cudnn",
        is_cuda=True,
        getVersionInt=lambda: toolkit().cudnn_number,
        getRuntimeVersion=lambda: toolkit().cudnn,
        getCompileVersion=lambda: toolkit().cudnn,
        RNNMode=enum.IntEnum("RNNMode", "rnn_relu rnn_tanh lstm gru", start=0),
    )
    patcher.provide(
        _cudnn=library, _has_cudnn=True, _get_cudnn_batch_norm_reserve_space_size=lambda *_: 0
    )
    limit = types.SimpleNamespace(value=10)
    get, put = (lambda: limit.value), functools.partial(setattr, limit, "value")
    patcher.provide_functions(get_cudnn_benchmark_limit=get, set_cudnn_benchmark_limit=put)

    facade = torch.backends.cudnn  # An object with properties, in front of the module.
    type(facade).benchmark_limit = torch.backends.ContextProp(get, put)
    facade.m._cudnn = facade.rnn.m._cudnn = library
    facade.m._init = lambda: True
    vars(facade.m)["__cudnn_version"] = toolkit().cudnn_number


class _Cudart(Cudart):
    cudaMemGetInfo = staticmethod(with_torch_errors(cuda.mem_get_info))


def _nvtx() -> types.ModuleType:
    nvtx = cuda.nvtx
    return module_of(
        "_nvtx",
        rangePushA=nvtx.range_push,
        rangePop=nvtx.range_pop,
        rangeStartA=nvtx.range_start,
        rangeEnd=nvtx.range_end,
        markA=nvtx.mark,
        deviceRangeStart=lambda message, stream: nvtx.range_start(message),
        deviceRangeEnd=lambda id, stream: nvtx.range_end(id),
    )

"""What torch exposes of CUDA's libraries: the runtime API, cuBLAS, NVTX and attention."""

import functools
import types
from typing import Any

import torch

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.attention import choice
from gputwin._pytorch.patcher import Patcher, native_module, override
from gputwin.cuda import memory, nvtx
from gputwin.cuda._cudart import Cudart


def apply(patcher: Patcher) -> None:
    patcher.provide(_cudart=_Cudart(), _nvtx=_nvtx(), _has_magma=True)
    override(torch.cuda, "_cudart", torch._C._cudart)
    override(torch.cuda.nvtx, "_nvtx", torch._C._nvtx)
    override(torch.cuda, "has_magma", True)
    workspaces = BRIDGE.blas_workspaces
    patcher.provide_functions(
        getCurrentBlasHandle=_blas_handle,
        clearCublasWorkspaces=workspaces.free,
        getCublasWorkspaceSize=lambda: workspaces.size(lt=False),
        setCublasWorkspaceSize=lambda size: workspaces.set_size(False, size),
        resetCublasWorkspaceSize=lambda: workspaces.set_size(False),
        getCublasLtWorkspaceSize=lambda: workspaces.size(lt=True),
        setCublasLtWorkspaceSize=lambda size: workspaces.set_size(True, size),
        resetCublasLtWorkspaceSize=lambda: workspaces.set_size(True),
    )
    patcher.provide(
        _is_flash_attention_available=lambda: True,
        _can_use_flash_attention=functools.partial(_can_use, choice.FLASH),
        _can_use_mem_efficient_attention=functools.partial(_can_use, choice.EFFICIENT),
        _can_use_cudnn_attention=functools.partial(_can_use, choice.CUDNN),
    )


def _blas_handle() -> int:
    """Programs ask for this to have the workspace allocated early."""
    caveat("current_blas_handle() gives a number that no cuBLAS can use")
    return native.blas_handle() + 1


def _can_use(backend: int, params: Any, debug: bool) -> bool:
    options = params.attn_mask, params.dropout, params.is_causal, params.enable_gqa
    call = choice.Call.of(params.query, params.key, params.value, *options)
    return choice.can_use(native.current_target(), backend, call, debug)


class _Cudart(Cudart):
    cudaMemGetInfo = staticmethod(with_torch_errors(memory.mem_get_info))


def _nvtx() -> types.ModuleType:
    return native_module(
        "_nvtx",
        rangePushA=nvtx.range_push,
        rangePop=nvtx.range_pop,
        rangeStartA=nvtx.range_start,
        rangeEnd=nvtx.range_end,
        markA=nvtx.mark,
        deviceRangeStart=lambda message, stream: nvtx.range_start(message),
        deviceRangeEnd=lambda id, stream: nvtx.range_end(id),
    )

"""What torch exposes of CUDA's libraries: the runtime API, cuDNN, NVTX and attention."""

import enum
import functools
import sys
import types
from typing import Any

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import BRIDGE, caveat, with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.attention import choice
from gputwin._pytorch.patcher import Patcher, lookup, override
from gputwin.cuda import memory, nvtx
from gputwin.cuda._cudart import Cudart

_CUDNN_RNN = "torch.backends.cudnn.rnn"


def apply(patcher: Patcher) -> None:
    patcher.provide(_cudart=_Cudart(), _nvtx=_nvtx(), _has_magma=True)
    override(torch.cuda, "_cudart", torch._C._cudart)
    override(torch.cuda.nvtx, "_nvtx", torch._C._nvtx)
    override(torch.cuda, "has_magma", True)
    _provide_cudnn(patcher)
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


def _module(name: str, **members: object) -> types.ModuleType:
    module = types.ModuleType(f"torch._C.{name}")
    vars(module).update(members)
    return module


def _provide_cudnn(patcher: Patcher) -> None:
    library = _module(
        "_cudnn",
        is_cuda=True,
        getVersionInt=lambda: BRIDGE.toolkit.cudnn_number,
        getRuntimeVersion=lambda: BRIDGE.toolkit.cudnn,
        getCompileVersion=lambda: BRIDGE.toolkit.cudnn,
        RNNMode=enum.IntEnum("RNNMode", "rnn_relu rnn_tanh lstm gru", start=0),
    )
    patcher.provide(
        _cudnn=library, _has_cudnn=True, _get_cudnn_batch_norm_reserve_space_size=lambda *_: 0
    )
    limit = types.SimpleNamespace(value=10)
    get, put = (lambda: limit.value), functools.partial(setattr, limit, "value")
    patcher.provide_functions(get_cudnn_benchmark_limit=get, set_cudnn_benchmark_limit=put)

    facade = torch.backends.cudnn  # An object with properties, in front of the module.
    override(type(facade), "benchmark_limit", torch.backends.ContextProp(get, put))
    module = lookup(facade, "m")
    override(module, "_cudnn", library)
    override(module, "_init", lambda: True)
    BRIDGE.for_each_card(
        lambda: override(module, "__cudnn_version", BRIDGE.planned_toolkit.cudnn_number)
    )

    def patch_rnn() -> None:
        rnn = sys.modules[_CUDNN_RNN]  # The module, or an object in front of it.
        override(getattr(rnn, "m", rnn), "_cudnn", library)

    when_imported(_CUDNN_RNN, patch_rnn)


class _Cudart(Cudart):
    cudaMemGetInfo = staticmethod(with_torch_errors(memory.mem_get_info))


def _nvtx() -> types.ModuleType:
    return _module(
        "_nvtx",
        rangePushA=nvtx.range_push,
        rangePop=nvtx.range_pop,
        rangeStartA=nvtx.range_start,
        rangeEnd=nvtx.range_end,
        markA=nvtx.mark,
        deviceRangeStart=lambda message, stream: nvtx.range_start(message),
        deviceRangeEnd=lambda id, stream: nvtx.range_end(id),
    )

"""What torch exposes of cuDNN: its version, and the settings of `torch.backends.cudnn`."""

import enum
import functools
import sys
import types

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.patcher import Patcher, lookup, native_module, override

_CUDNN_RNN = "torch.backends.cudnn.rnn"


def apply(patcher: Patcher) -> None:
    library = native_module(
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

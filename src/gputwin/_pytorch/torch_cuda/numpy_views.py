"""NumPy's views of pinned tensors, through which the host reads and writes with no operator."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gputwin._interop import watched
from gputwin._pytorch.patcher import lookup, override
from gputwin._runtime.runtime import RUNTIME


def apply() -> None:
    usual = torch.Tensor.numpy

    def numpy(tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return _numpy(usual, tensor, *args, **kwargs)

    # A compiled graph may call it, and Dynamo must not then try to compile it too.
    frames = torch._C._dynamo.eval_frame
    skip = lookup(frames, "_FrameAction").SKIP
    frames.set_code_exec_strategy(numpy.__code__, lookup(frames, "_FrameExecStrategy")(skip, skip))
    override(torch.Tensor, "numpy", functools.wraps(usual)(numpy))


def _numpy(usual: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not RUNTIME.initialized:
        return usual(tensor, *args, **kwargs)
    session = RUNTIME.session()
    if session.monitor.transit.copies:
        with session.monitor.transit.taking_a_view():  # Or `resolve_neg` would count as a read.
            array = usual(tensor, *args, **kwargs)
    else:
        array = usual(tensor, *args, **kwargs)
    is_pinned = type(array) is np.ndarray and session.driver.is_pinned(array.ctypes.data)
    return watched.watch(array) if is_pinned else array

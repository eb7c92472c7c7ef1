"""What a model or a single call allocates. The garbage collector should be off."""

import functools
import gc

import torch
from torch import cuda

from probes.history import History, signed_sizes
from probes.models import MODELS
from probes.scope import new_scope

_READINGS = {
    "allocated": "allocated_bytes.all.current",
    "peak_allocated": "allocated_bytes.all.peak",
    "reserved": "reserved_bytes.all.current",
    "requested": "requested_bytes.all.current",
    "peak_requested": "requested_bytes.all.peak",
}


def reading(label):
    """The allocator's figures now, and how many events came before."""
    stats = cuda.memory_stats()
    events = stats["allocation.all.allocated"] + stats["allocation.all.freed"]
    return {"label": label, "events": events} | {k: stats[key] for k, key in _READINGS.items()}


def model_marks(name):
    marks = []
    MODELS[name](lambda label: marks.append(reading(label)))
    return marks


@functools.cache
def allocate_blas_workspaces():
    """Those of this thread and of autograd's, so that they are in no case's figures."""
    x = torch.ones(8, 8, device="cuda", requires_grad=True)
    (torch.nn.functional.linear(x, x, x[0]) @ x).sum().backward()


def call_events(setup, expression, with_operators=False):
    """The events of a call, its outputs, and the events of its first output's backward pass."""
    allocate_blas_workspaces()
    try:
        return _call_events(setup, expression, with_operators)
    except RuntimeError as error:
        return {"error": str(error).partition("\n")[0]}
    finally:
        gc.collect(1)
        cuda.empty_cache()


def call_sizes(setup, expression):
    """The signed sizes of each pass of a call, or the first line of its error."""
    call = call_events(setup, expression)
    passes = [signed_sizes(call[way]) for way in ("forward", "backward") if way in call]
    return call.get("error", passes)


def _call_events(setup, expression, with_operators):
    scope = new_scope()
    exec(setup, scope)
    history = History(with_operators)
    try:
        value, forward = history.watch(lambda: eval(expression, scope))
        values = value if isinstance(value, tuple) else [value]
        outputs = [each for each in values if isinstance(each, torch.Tensor)]
        call = {"forward": forward, "outputs": [_layout(each, history) for each in outputs]}
        if outputs and outputs[0].requires_grad:
            seed = torch.zeros_like(outputs[0])
            call["backward"] = history.watch(lambda: outputs[0].backward(seed))[1]
        return call
    finally:
        history.stop()


def _layout(tensor, history):
    return {
        "id": history.ids.get(tensor.untyped_storage().data_ptr()),
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "dtype": str(tensor.dtype),
    }

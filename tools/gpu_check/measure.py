"""Print, as JSON, the memory that one workload takes: `measure.py NAME`. This is plain PyTorch."""

import gc
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import workloads
from torch import cuda


def model(name: str) -> dict[str, list[int]]:
    """Allocated, peak allocated and reserved bytes at each of a model's marks."""
    marks = {}

    def mark(label: str) -> None:
        marks[label] = [
            cuda.memory_allocated(),
            cuda.max_memory_allocated(),
            cuda.memory_reserved(),
        ]

    workloads.MODELS[name](mark)
    return marks


def traced(action: Callable[[], Any]) -> tuple[Any, list[int]]:
    """A result, and the bytes requested (positive) and freed (negative) on the way, in order."""
    cuda.memory._record_memory_history(context=None, clear_history=True)
    result = action()
    events = cuda.memory._snapshot()["device_traces"][0]
    cuda.memory._record_memory_history(None)
    signs = {"alloc": 1, "free_requested": -1}
    return result, [
        signs[event["action"]] * event["size"] for event in events if event["action"] in signs
    ]


def operation(setup: str, expression: str) -> list[list[int]]:
    scope = workloads.op_scope()
    exec(setup, scope)
    value, forward = traced(lambda: eval(expression, scope))
    first = value[0] if isinstance(value, tuple) else value
    if not (isinstance(first, torch.Tensor) and first.requires_grad):
        return [forward]
    seed = torch.zeros_like(first)
    return [forward, traced(lambda: first.backward(seed))[1]]


def operations(cases: list[tuple[str, str]]) -> Iterator[tuple[str, object]]:
    x = torch.ones(8, 8, device="cuda", requires_grad=True)  # This takes the cuBLAS workspaces.
    (torch.nn.functional.linear(x, x, x[0]) @ x).sum().backward()
    for setup, expression in cases:
        try:
            yield f"{setup}; {expression}", operation(setup, expression)
        except RuntimeError as error:
            yield f"{setup}; {expression}", str(error).partition("\n")[0]
        gc.collect(1)
        cuda.empty_cache()


if __name__ == "__main__":
    gc.disable()
    chosen = sys.argv[1]
    cases = {"operations": workloads.OPS, "cudnn_operations": workloads.CUDNN_OPS}.get(chosen)
    print(json.dumps(dict(operations(cases)) if cases else model(chosen)))

"""Which kernels some work launches, and how long they take. Nothing else may use the GPU."""

import json
import re
import tempfile
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from probes.history import operator_path

_NAMESPACES = re.compile(r"void |at::native::|\(anonymous namespace\)::|at::|c10::|std::")
_OPERATOR_FACTS = {
    "shapes": "Input Dims",
    "strides": "Input Strides",
    "types": "Input type",
    "values": "Concrete Inputs",
}


def profile(action):
    """A row for each operator that launched something, with `[kernel, microseconds]` pairs."""
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
        action()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        trace = json.loads(path.read_text(errors="replace"), strict=False)
    return operator_rows(trace["traceEvents"])


def operator_rows(events):
    kernels, rows, previous = {}, [], None
    for event in events:
        if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"):
            pair = [_NAMESPACES.sub("", event["name"])[:110], round(event["dur"], 2)]
            kernels.setdefault(event["args"]["correlation"], []).append(pair)
    for call, stack in _runtime_calls(events):
        if launched := kernels.pop(call["args"].get("correlation"), None):
            operator = stack[-1] if stack else {"args": {}}
            if operator is not previous:
                facts = {name: operator["args"].get(key) for name, key in _OPERATOR_FACTS.items()}
                path = operator_path(each["name"] for each in stack)
                rows.append({"operators": path, **facts, "kernels": []})
            rows[-1]["kernels"] += launched
            previous = operator
    return rows


def _runtime_calls(events):
    """Each call of CUDA, in order, with the operators around it."""
    kinds = "cpu_op", "user_annotation", "cuda_runtime", "cuda_driver"
    chosen, stacks = [event for event in events if event.get("cat") in kinds], {}
    for event in sorted(chosen, key=lambda event: (event["ts"], -event["dur"])):
        stack = stacks.setdefault(event["tid"], [])
        while stack and stack[-1]["ts"] + stack[-1]["dur"] < event["ts"]:
            stack.pop()
        if event["cat"].startswith("cuda_"):
            yield event, stack
        else:
            stack.append(event)

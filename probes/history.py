"""The allocator's history, as events: `[action, id, requested bytes]`, then maybe the operators."""

import contextlib

import torch
from torch.profiler import ProfilerActivity


class History:
    """Numbers allocations from 1. The id is None when an earlier allocation is freed."""

    def __init__(self, with_operators=False):
        self.ids = {}
        self._with_operators = with_operators
        self._allocations = self._entries_read = 0
        torch.cuda.memory._record_memory_history(context=None, clear_history=True)

    def stop(self):
        torch.cuda.memory._record_memory_history(None)

    def watch(self, action):
        """What a function returns, and the events while it ran."""
        self._new_events()
        with self._profiler() as profile:
            value = action()
        events = self._new_events()
        if profile is not None:
            for event, (change, operators) in zip(events, _memory_changes(profile), strict=True):
                if (change > 0) != (event[0] == "alloc") or abs(change) < event[2]:
                    raise AssertionError(f"the profiler saw {change} bytes at {event}")
                event.append(operators)
        return value, events

    def _profiler(self):
        """Unlike a dispatch mode, the profiler does not change which kernels run."""
        if not self._with_operators:
            return contextlib.nullcontext()
        return torch.profiler.profile(activities=[ProfilerActivity.CPU], profile_memory=True)

    def _new_events(self):
        entries, events = torch.cuda.memory._snapshot()["device_traces"][0], []
        for entry in entries[self._entries_read :]:
            if entry["action"] == "alloc":
                self._allocations += 1
                self.ids[entry["addr"]] = self._allocations
                events.append(["alloc", self._allocations, entry["size"]])
            elif entry["action"] == "free_requested":
                events.append(["free", self.ids.pop(entry["addr"], None), entry["size"]])
        self._entries_read = len(entries)
        return events


def signed_sizes(events):
    """The bytes requested (positive) and freed (negative), in order."""
    return [size if action == "alloc" else -size for action, _, size, *_ in events]


def operator_path(names):
    """Outermost first. `engine:X` is the autograd engine's handling of the node X."""
    return " > ".join(names).replace("autograd::engine::evaluate_function: ", "engine:")


def _memory_changes(profile):
    stacks = {}
    events = profile.profiler.kineto_results.events()
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
        stack = stacks.setdefault(event.start_thread_id(), [])
        while stack and stack[-1].end_ns() < event.start_ns():
            stack.pop()
        if event.name() != "[memory]":
            stack.append(event)
        elif event.device_type().name == "CUDA":
            yield event.nbytes(), operator_path(outer.name() for outer in stack)

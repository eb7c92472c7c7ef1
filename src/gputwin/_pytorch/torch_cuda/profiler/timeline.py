"""Putting the operators that the profiler has recorded on the predicted clock, with their kernels.

Each entry of the schedule leaves an event inside its operator, which becomes the call of CUDA's
runtime. Those calls take their times from the clock, and the other events keep their order.
"""

import bisect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gputwin._runtime.schedule import Schedule
from gputwin._timing.clock import Played
from gputwin._timing.entries import (
    DEVICES,
    LAUNCH,
    RECORD,
    REPLAY,
    SYNCHRONIZE_DEVICE,
    SYNCHRONIZE_EVENT,
    SYNCHRONIZE_STREAM,
    WAIT,
)
from gputwin._timing.kernels import HostCopy, PeerCopy
from gputwin._timing.speeds import speeds_of

MARKER = "gputwin#"  # `native/runtime/launch_log.h` adds the entry's place to it.
_FIRST_CORRELATION = 1 << 30  # Apart from the ids of operators.
_DEFAULT_STREAM = 7  # As CUPTI numbers it.
_LAUNCH_SHARE = 0.4  # Of the host's time for an operator, that which `cudaLaunchKernel` takes.
_RUNTIME_CALLS = {
    LAUNCH: "cudaLaunchKernel",
    RECORD: "cudaEventRecord",
    WAIT: "cudaStreamWaitEvent",
    SYNCHRONIZE_STREAM: "cudaStreamSynchronize",
    SYNCHRONIZE_DEVICE: "cudaDeviceSynchronize",
    SYNCHRONIZE_EVENT: "cudaEventSynchronize",
    REPLAY: "cudaGraphLaunch",
}


class DeviceEvent(NamedTuple):
    name: str
    category: str
    device: int
    stream: int
    start: int
    end: int


class RuntimeCall(NamedTuple):
    name: str
    correlation: int
    start: int
    end: int
    work: list[DeviceEvent]


class Recording:
    """What the clock plays while the profiler is on. Times count from its start."""

    def __init__(self, schedule: Schedule, shows_operators: bool) -> None:
        self.card, self.shows_operators = schedule.card, shows_operators
        self.calls: dict[str, RuntimeCall] = {}  # By the name of the event that each has left.
        self._schedule, self._start = schedule, schedule.now()
        self._streams: dict[int, int] = {}
        self._durations: dict[int, list[int]] = {}
        self.set_listening(True)

    def set_listening(self, on: bool) -> None:
        self._schedule.set_listener(self._note, on)

    def _note(self, place: int, played: list[Played]) -> None:
        entry = played[0]
        work = [event for part in played if part.kind == LAUNCH for event in self._work(part)]
        name, start = _RUNTIME_CALLS[entry.kind], entry.called
        if entry.kind == LAUNCH:
            name = "cudaMemcpyAsync" if work[0].category == "gpu_memcpy" else name
            start += round((min(entry.start, entry.returned) - start) * (1 - _LAUNCH_SHARE))
        times = start - self._start, entry.returned - self._start
        self.calls[f"{MARKER}{place}"] = RuntimeCall(name, _FIRST_CORRELATION + place, *times, work)

    def _work(self, entry: Played) -> Iterator[DeviceEvent]:
        call, device = self._schedule.calls[entry.value], entry.stream % DEVICES
        if entry.value not in self._durations:
            self._durations[entry.value] = call.durations(speeds_of(self.card))
        durations, stream = self._durations[entry.value], _DEFAULT_STREAM
        if entry.stream >= DEVICES:
            stream += self._streams.setdefault(entry.stream, len(self._streams) + 1)
        start = entry.end - sum(durations) - self._start
        for kernel, duration in zip(call.kernels, durations, strict=True):
            name, category = kernel.name, "gpu_memcpy"
            if not isinstance(kernel, HostCopy | PeerCopy):
                name, category = f"{name} ({call.name})", "kernel"
            yield DeviceEvent(name, category, device, stream, start, start + duration)
            start += duration


class Retiming:
    """From the times that the profiler measured to predicted ones."""

    def __init__(self, events: list[Any], recording: Recording, start: int) -> None:
        ends = {time for event in events for time in (event.start_ns(), event.end_ns())}
        self._measured = sorted({start, *ends})
        fixed = {start: 0}
        for event in events:
            if call := recording.calls.get(event.name()):
                fixed[event.start_ns()], fixed[event.end_ns()] = call.start, call.end
        self._predicted = [start + time for time in _spread(self._measured, fixed)]

    def __call__(self, time: int) -> int:
        return self._predicted[max(bisect.bisect_right(self._measured, time) - 1, 0)]


def _spread(times: Iterable[int], fixed: dict[int, int]) -> Iterator[int]:
    """The others lie evenly between the fixed ones, and always a nanosecond apart, so they nest."""
    last, waiting = -1, 0
    for time in times:
        waiting += 1
        if time in fixed:
            end = max(fixed[time], last + waiting)
            yield from (last + (end - last) * n // waiting for n in range(1, waiting + 1))
            last, waiting = end, 0
    yield from range(last + 1, last + 1 + waiting)


def enclosing_operators(events: list[Any]) -> dict[str, int]:
    """For each marker, the id of the innermost operator or range around it, if there is one."""
    found: dict[str, int] = {}
    stacks: dict[int, list[Any]] = {}
    for event in sorted(events, key=lambda event: (event.start_ns(), -event.end_ns())):
        stack = stacks.setdefault(event.start_thread_id(), [])
        while stack and stack[-1].end_ns() < event.end_ns():
            stack.pop()
        if event.name().startswith(MARKER):
            found[event.name()] = stack[-1].correlation_id() if stack else 0
        elif event.correlation_id() and not event.is_async():
            stack.append(event)
    return found

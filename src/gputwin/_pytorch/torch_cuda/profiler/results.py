"""A stand-in for the profiler's `_ProfilerResult`, from which PyTorch makes its own tables."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.autograd import DeviceType

from gputwin._pytorch.errors import unsupported
from gputwin._pytorch.torch_cuda.profiler import chrome_trace
from gputwin._pytorch.torch_cuda.profiler.timeline import (
    MARKER,
    Recording,
    Retiming,
    enclosing_operators,
)


class _Event:
    """A `_KinetoEvent`, with other answers from some of its methods."""

    def __init__(self, event: Any, start: int, end: int, **answers: object) -> None:
        self._event = event
        self._answers = answers | {"start_ns": start, "end_ns": end, "duration_ns": end - start}

    def __getattr__(self, name: str) -> Any:
        if name in self._answers:
            return lambda: self._answers[name]
        return getattr(self._event, name)


class Results:
    def __init__(self, measured: Any, recording: Recording) -> None:
        self._measured, self._recording = measured, recording
        self._events = list(measured.events())
        self.trace_activities = unsupported("use_python_export of a profile with predicted times")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._measured, name)

    def events(self) -> list[_Event]:
        return [own for event in self._events for own in self._predicted(event)]

    def save(self, path: str) -> None:
        chrome_trace.save(path, self._measured, self._recording, self._retime, self._operators)

    @functools.cached_property
    def _retime(self) -> Retiming:
        return Retiming(self._events, self._recording, self._measured.trace_start_ns())

    @functools.cached_property
    def _operators(self) -> dict[str, int]:
        return enclosing_operators(self._events)

    def _predicted(self, event: Any) -> Iterator[_Event]:
        recording, name = self._recording, event.name()
        times = self._retime(event.start_ns()), self._retime(event.end_ns())
        if not name.startswith(MARKER):
            if recording.shows_operators:
                yield _Event(event, *times)
            return
        if (call := recording.calls.get(name)) is None:  # A graph has captured it.
            return
        operator, origin = self._operators[name], self._measured.trace_start_ns()
        links = {
            "correlation_id": call.correlation,
            "linked_correlation_id": operator,
            "external_id": operator,
        }
        yield _Event(event, *times, name=call.name, activity_type="cuda_runtime", **links)
        for work in call.work:
            yield _Event(
                event,
                origin + work.start,
                origin + work.end,
                name=work.name,
                activity_type=work.category,
                device_type=DeviceType.CUDA,
                device_index=work.device,
                device_resource_id=work.stream,
                **links,
            )

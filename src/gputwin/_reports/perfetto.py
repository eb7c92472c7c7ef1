"""The processes' timelines, as the JSON trace that ui.perfetto.dev opens."""

import json
from collections.abc import Iterator
from typing import Any

from gputwin import _disk
from gputwin._runtime.record_reader import ProcessRecord
from gputwin._runtime.tracing import Span


def render(records: list[ProcessRecord]) -> bytes:
    events = ",\n".join(json.dumps(event) for record in records for event in _events(record))
    return f'{{"displayTimeUnit": "ns", "traceEvents": [\n{events}\n]}}\n'.encode()


def _events(record: ProcessRecord) -> Iterator[dict[str, Any]]:
    tracks: dict[str, int] = {}
    for span in _nested(_spans(f"{record.prefix}.trace")):
        if not tracks:
            yield _name("process_name", record.pid, 0, " ".join(record.command[1:])[:200])
        if span.track not in tracks:
            tracks[span.track] = len(tracks) + 1
            yield _name("thread_name", record.pid, len(tracks), span.track)
        shape = {"ph": "i", "s": "t"} if span.kind == "mark" else {"ph": "X"}
        yield shape | {
            "name": span.name,
            "cat": span.kind,
            "pid": record.pid,
            "tid": tracks[span.track],
            "ts": span.start / 1000,
            "dur": (span.end - span.start) / 1000,
        }


def _nested(spans: Iterator[Span]) -> Iterator[Span]:
    """A viewer needs a track's spans to nest, so one that only overlaps goes to a further track."""
    lanes: dict[str, list[list[int]]] = {}  # For each track, stacks of the open spans' ends.
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        stacks = lanes.setdefault(span.track, [])
        for ends in stacks:
            while ends and ends[-1] <= span.start:
                ends.pop()
        fitting = (n for n, ends in enumerate(stacks) if not ends or span.end <= ends[-1])
        if (lane := next(fitting, len(stacks))) == len(stacks):
            stacks.append([])
        stacks[lane].append(span.end)
        yield span._replace(track=f"{span.track}, overlapping {lane}") if lane else span


def _name(what: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}


def _spans(path: str) -> Iterator[Span]:
    return (Span(*fields) for fields in _disk.read_json_lines(path))

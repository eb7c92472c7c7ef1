"""The processes' timelines, as the JSON trace that ui.perfetto.dev opens."""

import json
from collections.abc import Iterator
from typing import Any

from gputwin._runtime.record import ProcessRecord
from gputwin._runtime.tracing import Span


def render(records: list[ProcessRecord]) -> bytes:
    events = ",\n".join(json.dumps(event) for record in records for event in _events(record))
    return f'{{"displayTimeUnit": "ns", "traceEvents": [\n{events}\n]}}\n'.encode()


def _events(record: ProcessRecord) -> Iterator[dict[str, Any]]:
    tracks: dict[str, int] = {}
    for span in _spans(f"{record.prefix}.trace"):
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


def _name(what: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}


def _spans(path: str) -> Iterator[Span]:
    try:
        with open(path) as lines:
            yield from (Span(*json.loads(line)) for line in lines if line.endswith("\n"))
    except FileNotFoundError:
        return

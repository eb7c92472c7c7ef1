"""Reading a device's history from the journal that a run has left."""

import array
import contextlib
import dataclasses
import functools
import glob
from collections.abc import Callable, Iterator

from gputwin import _disk
from gputwin._analysis.trace import Mark, Trace
from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.events import Row
from gputwin._runtime.allocator.stacks import Frame
from gputwin._runtime.labels import Activity, Labels


def read_stacks(path: str) -> list[list[Frame]]:
    return [[], *([tuple(frame) for frame in stack] for stack in _disk.read_json_lines(path))]


def read_journal(
    prefix: str, stacks: list[list[Frame]], labels: Labels, settings: str
) -> Iterator[Trace]:
    """The parts that were kept, in order. The process may have died, or may still be writing."""
    return (
        trace for parse in journal_parts(prefix, stacks, labels, settings) if (trace := parse())
    )


def journal_parts(
    prefix: str, stacks: list[list[Frame]], labels: Labels, settings: str
) -> Iterator[Callable[[], Trace | None]]:
    """Each is read at once, and parsed when it is called."""
    paths = sorted(glob.glob(f"{glob.escape(prefix)}.*.events"))
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            empty = Trace([], 0, stacks, settings, len(paths) > 1, labels=labels)
            yield functools.partial(_parse, file.read(), empty)


def _parse(data: bytes, empty: Trace) -> Trace | None:
    rows: list[Row] = []
    marks: list[Mark] = []
    failed: dict[int, int] = {}
    start, contexts, serials = 0, array.array("q"), array.array("q")
    whole, stacks = len(data) - len(data) % events.RECORD.size, len(empty.stacks)
    for record in events.RECORD.iter_unpack(memoryview(data)[:whole]):
        action, address, size, _, _, stack, _, context, serial = record
        if not action or stack >= stacks:
            break
        if action == events.START:
            start = len(rows)
        elif action == events.PHASE:
            marks.append(Mark(len(rows), Activity(address), size))
        else:
            rows.append(record[:7])
            if action == events.ALLOC:
                contexts.append(context)
                serials.append(serial)
            elif action == events.OOM:
                failed[len(rows) - 1] = context
    trace = dataclasses.replace(empty, rows=rows, start=start, marks=marks, failed_contexts=failed)
    trace.contexts, trace.serials = contexts, serials
    return trace if rows else None

"""Traces as a snapshot that PyTorch's memory viewer opens."""

import functools
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gputwin._analysis.explanation import Explainer
from gputwin._analysis.playback import NEVER
from gputwin._analysis.replay import is_small
from gputwin._analysis.trace import parse_settings
from gputwin._runtime.allocator import events, snapshot
from gputwin._runtime.allocator.history import describe_entry
from gputwin._runtime.allocator.stacks import describe_frames

Frames = Callable[[int], list[dict[str, Any]]]


def to_pickle(devices: Mapping[int, Explainer], count: int) -> bytes:
    segments: list[dict[str, Any]] = []
    traces: list[list[dict[str, Any]]] = [[] for _ in range(count)]
    settings = ""
    for device, explainer in devices.items():
        trace = explainer.playback.trace
        frames = functools.cache(
            lambda number, stacks=trace.stacks: describe_frames(stacks[number])
        )
        segments += _segments(device, explainer, frames)
        traces[device], settings = list(_entries(explainer, frames)), trace.settings
    return pickle.dumps(
        snapshot.describe_all(segments, traces, parse_settings(settings)), protocol=4
    )


def _entries(explainer: Explainer, frames: Frames) -> Iterator[dict[str, Any]]:
    trace, pools = explainer.playback.trace, {}
    lives = iter(explainer.playback.lives)
    for index, (action, address, size, extra, stream, stack, time) in enumerate(trace.rows):
        if action == events.ALLOC:
            pools[address] = next(lives).pool
        pool = extra if events.SEGMENT_ALLOC <= action < events.OOM else pools.get(address, 0)
        for name in events.NAMES[action] if index >= trace.start else ():
            yield describe_entry(
                name, address, size, stream, events.unpack_pool(pool), frames(stack), time, ""
            )


def _segments(device: int, explainer: Explainer, frames: Frames) -> Iterator[dict[str, Any]]:
    for layout in explainer.layouts(len(explainer.playback.trace.rows) - 1):
        blocks = [snapshot.describe_block(*gap, 0, snapshot.INACTIVE, []) for gap in layout.gaps()]
        for life in layout.blocks:
            state = snapshot.ALLOCATED if life.released == NEVER else snapshot.PENDING
            blocks.append(
                snapshot.describe_block(
                    life.address, life.size, life.requested, state, frames(life.stack)
                )
            )
        blocks.sort(key=lambda block: block["address"])
        extent = layout.extent
        small = is_small(extent.size, extent.expandable, [life.size for life in layout.blocks])
        yield snapshot.describe_segment(
            device, extent.stream, small, events.unpack_pool(extent.pool), extent.expandable, blocks
        )

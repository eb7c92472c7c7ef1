"""The allocator's segments, in the format of `torch.cuda.memory_snapshot()`."""

from typing import Any

from gputwin._runtime.allocator.behaviour import Behaviour, without_missing_keys
from gputwin._runtime.allocator.blocks import Block, Segment
from gputwin._runtime.allocator.settings import Settings, shown

ALLOCATED, PENDING, INACTIVE = "active_allocated", "active_pending_free", "inactive"
_FILE_DESCRIPTOR = 1  # Expandable_Segments_Handle_Type::POSIX_FD.
_SHOWN_FLAGS = (
    "release_lock_on_cudamalloc",
    "pinned_use_cuda_host_register",
    "graph_capture_record_stream_reuse",
)


def describe(segment: Segment, with_frames: bool, behaviour: Behaviour) -> list[dict[str, Any]]:
    """One entry, or for an expandable segment one for each mapped stretch."""
    pool = segment.home.owner.pool.id
    facts = segment.device, segment.home.stream, segment.small, pool, segment.page_size != 0
    reservation = without_missing_keys(_reservation(segment), behaviour)
    return [
        describe_segment(*facts, [_block(block, with_frames) for block in blocks]) | reservation
        for blocks in segment.stretches()
    ]


def _reservation(segment: Segment) -> dict[str, Any]:
    expandable = segment.page_size != 0
    return {
        "expandable_segment_base": segment.address if expandable else 0,
        "expandable_reservation_size": segment.size if expandable else 0,
        "expandable_segment_size": segment.page_size,
        "expandable_segment_handle_type": _FILE_DESCRIPTOR if expandable else 0,
    }


def _block(block: Block, with_frames: bool) -> dict[str, Any]:
    state = ALLOCATED if block.allocated else PENDING if block.active else INACTIVE
    stack = block.stack if with_frames and block.active else None
    return describe_block(
        block.address, block.size, block.requested, state, stack.describe() if stack else []
    )


def describe_block(
    address: int, size: int, requested: int, state: str, frames: list[dict[str, Any]]
) -> dict[str, Any]:
    return {
        "address": address,
        "size": size,
        "requested_size": requested,
        "state": state,
        "frames": frames,
    }


def describe_segment(
    device: int,
    stream: int,
    small: bool,
    pool: tuple[int, int],
    expandable: bool,
    blocks: list[dict[str, Any]],
) -> dict[str, Any]:
    active = [block for block in blocks if block["state"] != INACTIVE]
    return {
        "device": device,
        "address": blocks[0]["address"],
        "total_size": sum([block["size"] for block in blocks]),
        "allocated_size": sum([block["size"] for block in active if block["state"] == ALLOCATED]),
        "active_size": sum([block["size"] for block in active]),
        "requested_size": sum([block["requested_size"] for block in active]),
        "stream": stream,
        "segment_type": "small" if small else "large",
        "segment_pool_id": pool,
        "is_expandable": expandable,
        "frames": [],
        "blocks": blocks,
    }


def describe_all(
    segments: list[dict[str, Any]], traces: list[list[dict[str, Any]]], settings: Settings
) -> dict[str, Any]:
    """The whole of `_snapshot()`."""
    behaviour = settings.behaviour
    snapshot = {
        "segments": segments,
        "device_traces": [[without_missing_keys(e, behaviour) for e in trace] for trace in traces],
        "host_segments": [],
        "host_traces": [],
        "allocator_settings": without_missing_keys(_describe_settings(settings), behaviour),
        "external_annotations": [],
    }
    return without_missing_keys(snapshot, behaviour)


def _describe_settings(settings: Settings) -> dict[str, Any]:
    return {
        "PYTORCH_CUDA_ALLOC_CONF": settings.text,
        "max_split_size": shown(settings.max_split_size),
        "garbage_collection_threshold": settings.gc_threshold,
        "expandable_segments": settings.expandable,
        "pinned_num_register_threads": settings.register_threads,
        **{name: settings.flags.get(name, False) for name in _SHOWN_FLAGS},
        "max_round_threshold": shown(settings.pinned_max_round),
        "max_cached_size": shown(settings.pinned_max_cached),
        "roundup_power2_divisions": {str(1 << n): d for n, d in enumerate(settings.divisions)},
    }

"""The allocator's segments, in the format of `torch.cuda.memory_snapshot()`."""

from typing import Any

from gputwin._runtime.allocator.blocks import Block, Segment
from gputwin._runtime.allocator.settings import Settings

ALLOCATED, PENDING, INACTIVE = "active_allocated", "active_pending_free", "inactive"


def describe(segment: Segment, with_frames: bool) -> list[dict[str, Any]]:
    """One entry, or for an expandable segment one for each mapped stretch."""
    pool = segment.home.owner.pool.id
    facts = segment.device, segment.home.stream, segment.small, pool, segment.page_size != 0
    return [
        describe_segment(*facts, [_block(block, with_frames) for block in blocks])
        for blocks in segment.stretches()
    ]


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
    return {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": {
            "PYTORCH_CUDA_ALLOC_CONF": settings.text,
            "max_split_size": settings.shown_max_split_size(),
            "garbage_collection_threshold": settings.gc_threshold,
            "expandable_segments": settings.expandable,
            "roundup_power2_divisions": {str(1 << n): d for n, d in enumerate(settings.divisions)},
        },
        "external_annotations": [],
    }

"""The allocator's segments, in the format of `torch.cuda.memory_snapshot()`."""

from typing import Any

from gputwin._runtime.allocator.blocks import Block, Segment


def describe(segment: Segment) -> list[dict[str, Any]]:
    """One entry, or for an expandable segment one for each mapped stretch."""
    stretches: list[list[Block]] = [[]]
    for block in segment.blocks():
        if block.mapped:
            stretches[-1].append(block)
        else:
            stretches.append([])
    return [_stretch(segment, blocks) for blocks in stretches if blocks]


def _stretch(segment: Segment, blocks: list[Block]) -> dict[str, Any]:
    return {
        "device": segment.device,
        "address": blocks[0].address,
        "total_size": sum([block.size for block in blocks]),
        "allocated_size": sum([block.size for block in blocks if block.allocated]),
        "active_size": sum([block.size for block in blocks if block.active]),
        "requested_size": sum([block.requested for block in blocks if block.active]),
        "stream": segment.home.stream,
        "segment_type": "small" if segment.small else "large",
        "segment_pool_id": segment.home.owner.pool.id,
        "is_expandable": segment.page_size != 0,
        "frames": [],
        "blocks": [_block(block) for block in blocks],
    }


def _block(block: Block) -> dict[str, Any]:
    state = "active_pending_free" if block.active else "inactive"
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": block.requested,
        "state": "active_allocated" if block.allocated else state,
        "frames": [],
    }

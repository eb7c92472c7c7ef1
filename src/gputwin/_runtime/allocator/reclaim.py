"""Which cached blocks go back to the driver when memory runs short."""

from gputwin._runtime.allocator.blocks import Block, FreeList, Pool, SizeClass
from gputwin._runtime.allocator.segments import Segments


def release_pool(segments: Segments, pool: Pool) -> None:
    for block in pool.large.free_blocks() + pool.small.free_blocks():
        segments.release(block)


def collect_garbage(segments: Segments, large: SizeClass, excess: int) -> None:
    """Release whole segments of at least the mean age, pass after pass, until enough are gone."""
    candidates = [block for block in large.free_blocks() if not block.is_split()]
    while excess > 0 and candidates:
        mean_age = sum([large.searches - block.cached_at for block in candidates]) / len(candidates)
        kept = []
        for block in candidates:
            if _is_whole(block) and large.searches - block.cached_at >= mean_age:
                excess -= block.size
                segments.release(block)
            else:
                kept.append(block)
        if len(kept) == len(candidates):
            return
        candidates = kept


def release_oversize(segments: Segments, home: FreeList, size: int, max_split: int) -> bool:
    """Release the smallest block that is big enough, or else the largest ones. Were they enough?"""
    needed = max(size, max_split)
    enough = home.best_fit(needed)
    if enough is not None and _is_whole(enough):
        segments.release(enough)
        return True
    for block in [smaller for smaller in home.blocks() if smaller.size < needed][::-1]:
        if needed <= 0 or block.size < max_split:
            break
        if _is_whole(block):
            needed -= block.size
            segments.release(block)
    return needed <= 0


def _is_whole(block: Block) -> bool:
    return not block.is_split() and not block.segment.page_size

"""What PyTorch's allocator does differently from one release to another."""

from enum import Enum, auto
from typing import Any, Final, NamedTuple

_FRAGMENTATION: Final = (
    " If reserved but unallocated memory is large try setting {}=expandable_segments:True to avoid"
    " fragmentation.  See documentation for Memory Management  (https://{})"
)
# Sentences that end the out-of-memory error.
ADVISE_CUDA_ALLOC_CONF: Final = _FRAGMENTATION.format(
    "PYTORCH_CUDA_ALLOC_CONF",
    "docs.pytorch.org/docs/stable/notes/cuda.html"
    "#optimizing-memory-usage-with-pytorch-cuda-alloc-conf",
)
ADVISE_ALLOC_CONF: Final = _FRAGMENTATION.format(
    "PYTORCH_ALLOC_CONF", "pytorch.org/docs/stable/notes/cuda.html#environment-variables"
)
ADVISE_SMALLER_RESERVE: Final = (
    " expandable_segments is enabled. If instead the process is running out of virtual address"
    " space (VSZ), expandable segments may be over-reserving VA (each segment reserves ~9/8 of"
    " device memory, times the number of streams); reduce it via PYTORCH_CUDA_ALLOC_CONF"
    " expandable_segments_reserve / expandable_segments_reserve_by_class."
)


class TieBreak(Enum):
    """Which of two free blocks of one size is used."""

    LOWER_ADDRESS = auto()
    OLDER_SEGMENT = auto()  # Within a segment, the lower address.
    OLDER_BLOCK = auto()  # A block's age starts when it is split off to be allocated.


class GraphRngState(Enum):
    """When a CUDA graph allocates the two tensors that hold its seed and offset."""

    SHARED = auto()  # The first capture does, for all graphs.
    BEFORE_BEGIN = auto()  # Each capture does, just before it begins.
    AFTER_BEGIN = auto()  # Each capture does, just after, when events are no longer polled.
    AT_FIRST_USE = auto()  # Each capture does, when it first draws random numbers.
    RESERVED = auto()  # Each capture begins with several pairs, and ends by freeing the unused.


class Behaviour(NamedTuple):
    """The defaults are those of torch 2.14."""

    tie_break: TieBreak = TieBreak.OLDER_SEGMENT
    graph_rng_state: GraphRngState = GraphRngState.AT_FIRST_USE
    # Whether, as in a capture, `use_mem_pool` stops the polling of events and `empty_cache`.
    pools_act_as_captures: bool = False
    # Whether `use_on_oom` pools are searched only after the cache has been released.
    borrows_last: bool = False
    # If not, the active figures of `host_memory_stats` go wrong, as they did in PyTorch.
    counts_pinned_frees: bool = True
    oom_advice: str = ADVISE_CUDA_ALLOC_CONF
    oom_advice_when_expandable: str = ""
    # Of all that any release has, the options of PYTORCH_CUDA_ALLOC_CONF that this one refuses,
    missing_settings: frozenset[str] = frozenset(
        {"expandable_segments_reserve", "expandable_segments_reserve_by_class"}
    )
    # and the keys that its statistics and snapshots lack.
    missing_keys: frozenset[str] = frozenset(
        {
            "expandable_reservation_size",
            "expandable_segment_base",
            "expandable_segment_handle_type",
            "expandable_segment_size",
        }
    )


DEFAULT_BEHAVIOUR: Final = Behaviour()


def without_missing_keys(entry: dict[str, Any], behaviour: Behaviour) -> dict[str, Any]:
    """Removes them in place."""
    for key in behaviour.missing_keys:
        entry.pop(key, None)
    return entry

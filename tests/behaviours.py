"""The allocator's behaviour in each release of torch."""

from gputwin._runtime.allocator.behaviour import (
    ADVISE_ALLOC_CONF,
    ADVISE_CUDA_ALLOC_CONF,
    ADVISE_SMALLER_RESERVE,
    Behaviour,
    GraphRngState,
    TieBreak,
)

_2_14 = Behaviour()
_2_15 = _2_14._replace(
    oom_advice_when_expandable=ADVISE_SMALLER_RESERVE, missing_settings=frozenset()
)
_2_16 = _2_15._replace(graph_rng_state=GraphRngState.RESERVED, missing_keys=frozenset())
_2_13 = _2_14._replace(
    graph_rng_state=GraphRngState.BEFORE_BEGIN,
    oom_advice_when_expandable=ADVISE_CUDA_ALLOC_CONF,
    missing_keys=_2_14.missing_keys | {"host_segments", "host_traces"},
)
_2_12 = _2_13._replace(
    tie_break=TieBreak.OLDER_BLOCK,
    graph_rng_state=GraphRngState.AFTER_BEGIN,
    pools_act_as_captures=True,
    counts_pinned_frees=False,
    missing_settings=_2_13.missing_settings
    | {"pinned_max_cached_size_mb", "pinned_max_round_threshold_mb"},
    missing_keys=_2_13.missing_keys
    | {"reserved_bytes_by_private_pools", "max_cached_size", "max_round_threshold"},
)
_2_11 = _2_12._replace(
    tie_break=TieBreak.LOWER_ADDRESS,
    graph_rng_state=GraphRngState.SHARED,
    missing_settings=_2_12.missing_settings | {"pinned_free_catch_all", "throw_on_cudamalloc_oom"},
    missing_keys=_2_12.missing_keys | {"num_oom_rejections", "pool_id"},
)
_2_10 = _2_11._replace(
    borrows_last=True,
    oom_advice=ADVISE_ALLOC_CONF,
    oom_advice_when_expandable=ADVISE_ALLOC_CONF,
    missing_settings=_2_11.missing_settings | {"large_segment_size_mb"},
)
BEHAVIOURS = {
    "2.10": _2_10,
    "2.11": _2_11,
    "2.12": _2_12,
    "2.13": _2_13,
    "2.14": _2_14,
    "2.15": _2_15,
    "2.16": _2_16,
}

"""The kinds of trace, and the traces that are recorded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tools.recorder.oracle.traces import sizes
from tools.recorder.oracle.traces.sizes import GIB, KIB, MIB, between, blend


@dataclass(frozen=True)
class Profile:
    request: Callable = sizes.mixed
    capacity: int = 16 * GIB
    live_bytes: int = GIB  # Allocations grow rarer above this,
    live_tensors: int = 150  # and above this.
    side_streams: int = 0
    fraction: float | None = None  # Set at the start.
    later_fractions: Sequence[float] = ()
    private_pools: str | None = None  # "pools" or "graphs".
    pool_flags: bool = False  # Whether pools may have `use_on_oom` and `no_split`.
    drain_pools: bool = False  # With expandable segments, a tensor must not outlive its pool.
    # Some releases launch a kernel as a capture begins, which leaves the stand-in's stream busy.
    sync_after_capture: bool = False
    descending: bool = False  # Whether the device hands out ever lower addresses.
    empty_cache_rate: float = 0.003
    mass_free_rate: float = 0.0  # So that whole segments fall free and can be given back.
    sequence_lengths: Sequence[int] = ()  # If given, the trace imitates a training loop.


_PRESSURE = Profile(sizes.heavy, GIB, 1000 * MIB, empty_cache_rate=0.001, mass_free_rate=0.03)
_POOLS_PRESSURE = replace(
    _PRESSURE,
    private_pools="pools",
    pool_flags=True,
    side_streams=1,
    capacity=1536 * MIB,
    empty_cache_rate=0.004,
)
_GRAPHS = Profile(private_pools="graphs", side_streams=2)

PROFILES = {
    "small": Profile(blend((3, sizes.small), (2, between(100 * KIB, MIB))), live_tensors=300),
    "medium": Profile(sizes.medium),
    "large": Profile(blend((9, sizes.large), (1, between(300 * MIB, 5 * GIB))), 80 * GIB, 12 * GIB),
    "mixed": Profile(),
    "boundaries": Profile(sizes.boundaries, live_tensors=30, empty_cache_rate=0.02),
    "training": Profile(sequence_lengths=[512]),
    "training_varied": Profile(sequence_lengths=range(64, 769, 8), capacity=3 * GIB),
    "training_streams": Profile(sequence_lengths=[256, 384, 512], side_streams=1),
    "streams": Profile(side_streams=3),
    "pressure": _PRESSURE,
    "pressure_streams": replace(_PRESSURE, side_streams=2),
    "fraction": replace(
        _PRESSURE,
        capacity=2 * GIB + 12345,
        fraction=0.5,
        later_fractions=[0.1, 0.25, 0.333, 0.5, 0.5, 0.7, 1.0],
    ),
    "pools": Profile(private_pools="pools"),
    "pools_pressure": _POOLS_PRESSURE,
    "graphs": _GRAPHS,
    "oversize": Profile(sizes.oversize, live_bytes=2 * GIB),
    "oversize_pressure": replace(_PRESSURE, request=sizes.oversize),
    "powers": Profile(sizes.powers, live_bytes=2 * GIB),
    "collect": replace(_PRESSURE, capacity=4 * GIB, fraction=0.3),
    "collect_streams": replace(
        _PRESSURE, request=sizes.oversize, capacity=4 * GIB, fraction=0.4, side_streams=2
    ),
    "pools_drained": replace(_POOLS_PRESSURE, drain_pools=True, capacity=3 * GIB),
    "graphs_drained": replace(_GRAPHS, drain_pools=True),
    "ties": Profile(sizes.whole_mib, descending=True, mass_free_rate=0.02),
    "pools_tight": replace(_POOLS_PRESSURE, capacity=GIB, empty_cache_rate=0.02),
    "graphs_synchronized": replace(_GRAPHS, sync_after_capture=True),
}


class Trace(NamedTuple):
    profile: str
    seed: int
    conf: str  # PYTORCH_CUDA_ALLOC_CONF.
    length: int = 2500  # About so many ops.


_EXPANDABLE = "expandable_segments:True"
_COLLECT = "garbage_collection_threshold"
# A trace's seed is its place in this list, so add new ones at the end.
_TRACES = [
    *((name, name, "") for name in list(PROFILES)[:15]),
    ("max_split_32", "oversize", "max_split_size_mb:32"),
    ("max_split_64_pressure", "oversize_pressure", "max_split_size_mb:64"),
    (
        "max_non_split_rounding",
        "oversize_pressure",
        "max_split_size_mb:32,max_non_split_rounding_mb:64",
    ),
    ("roundup_single", "powers", "roundup_power2_divisions:4"),
    ("roundup_list", "powers", "roundup_power2_divisions:[2:8,16:1,64:4,>:2]"),
    ("gc", "collect", f"{_COLLECT}:0.6"),
    ("gc_streams_max_split", "collect_streams", f"{_COLLECT}:0.5,max_split_size_mb:64"),
    ("gc_without_fraction", "pressure", f"{_COLLECT}:0.5"),
    ("gc_conf_fraction", "pressure", f"{_COLLECT}:0.5,per_process_memory_fraction:0.9"),
    ("large_segment_size", "mixed", "large_segment_size_mb:32"),
    ("conf_fraction", "pressure", "per_process_memory_fraction:0.75"),
    ("expandable_mixed", "mixed", _EXPANDABLE),
    ("expandable_training", "training_varied", _EXPANDABLE),
    ("expandable_pressure_streams", "pressure_streams", _EXPANDABLE),
    ("expandable_fraction", "fraction", _EXPANDABLE),
    ("expandable_pools_pressure", "pools_drained", _EXPANDABLE),
    ("expandable_graphs", "graphs_drained", _EXPANDABLE),
    ("throw_on_oom", "pressure", "throw_on_cudamalloc_oom:True"),
    ("short_ties", "ties", "", 300),
    ("short_pools", "pools_tight", "", 900),
    ("short_graphs", "graphs_synchronized", "", 600),
    ("short_expandable", "pressure", _EXPANDABLE, 300),
]
TRACES = {
    f"{seed:02}_{name}": Trace(profile, seed, *rest)
    for seed, (name, profile, *rest) in enumerate(_TRACES, 1)
}
# These show how the releases differ, so every release records them.
SHORT_TRACES = [name for name in TRACES if "_short_" in name]

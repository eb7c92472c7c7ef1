"""One profile for each release, each given by how it differs from the one before.

The facts were recorded from each release's CUDA wheel, running on a stand-in driver.
"""

from dataclasses import replace
from typing import Any

from gputwin._pytorch.compat.profile import (
    Attention,
    Blas,
    Graphs,
    Kernels,
    Limits,
    Profile,
    Toolkit,
)
from gputwin._runtime.allocator.behaviour import (
    ADVISE_ALLOC_CONF,
    ADVISE_CUDA_ALLOC_CONF,
    ADVISE_SMALLER_RESERVE,
    Behaviour,
    GraphRngState,
    TieBreak,
)

_FROM_TURING = 75, 80, 86, 90, 100, 120

# What each release added, and so the earlier ones lack: private names that gputwin patches, options
# of PYTORCH_CUDA_ALLOC_CONF, and keys of the allocator's statistics and snapshots.
_NEW_NAMES = {
    12: {
        "torch._C._accelerator_getAllocatorSettings",
        "torch._C._cuda_cudaCachingAllocator_is_enabled",
    },
    13: {
        "torch._C._cuda_getCurrentSolverHandle",
        *(
            f"torch._C._cuda_{verb}{library}WorkspaceSize"
            for verb in ("get", "set", "reset")
            for library in ("Cublas", "CublasLt")
        ),
    },
    14: {
        "torch._C._cuda_memoryMetadataSupported",
        *(
            f"torch.{module}.ProcessGroupNCCL{suffix}"
            for module in ("_C._distributed_c10d", "distributed", "distributed.distributed_c10d")
            for suffix in ("2", "Lazy")
        ),
    },
    16: {"torch.cuda.memory.HostMemPool"},
}
_NEW_SETTINGS = {
    11: {"large_segment_size_mb"},
    12: {"pinned_free_catch_all", "throw_on_cudamalloc_oom"},
    13: {"pinned_max_cached_size_mb", "pinned_max_round_threshold_mb"},
    15: {"expandable_segments_reserve", "expandable_segments_reserve_by_class"},
}
_NEW_KEYS = {
    12: {"num_oom_rejections", "pool_id"},
    13: {"reserved_bytes_by_private_pools", "max_cached_size", "max_round_threshold"},
    14: {"host_segments", "host_traces"},
    16: {
        "expandable_reservation_size",
        "expandable_segment_base",
        "expandable_segment_handle_type",
        "expandable_segment_size",
    },
}


def _added_after(minor: int, additions: dict[int, set[str]]) -> frozenset[str]:
    return frozenset(name for since, names in additions.items() if since > minor for name in names)


def _release(minor: int, base: Profile, **changes: Any) -> Profile:
    profile = replace(
        base, release=(2, minor), absent_names=_added_after(minor, _NEW_NAMES), **changes
    )
    allocator = profile.allocator._replace(
        missing_settings=_added_after(minor, _NEW_SETTINGS),
        missing_keys=_added_after(minor, _NEW_KEYS),
    )
    return replace(profile, allocator=allocator)


TORCH_2_10 = Profile(
    release=(2, 10),
    toolkit=Toolkit((12, 8), (9, 10, 2), (2, 27, 5), (70, *_FROM_TURING)),
    absent_operators=frozenset(
        {"_use_miopen_ctc_loss", "linalg__powsum.default"}
        | {"ldexp.Tensor", "ldexp.out", "ldexp_.default"}  # These are still composite.
    ),
    absent_names=_added_after(10, _NEW_NAMES),
    renamed={},
    allocator=Behaviour(
        tie_break=TieBreak.LOWER_ADDRESS,
        graph_rng_state=GraphRngState.SHARED,
        pools_act_as_captures=True,
        borrows_last=True,
        counts_pinned_frees=False,
        oom_advice=ADVISE_ALLOC_CONF,
        oom_advice_when_expandable=ADVISE_ALLOC_CONF,
        missing_settings=_added_after(10, _NEW_SETTINGS),
        missing_keys=_added_after(10, _NEW_KEYS),
    ),
    blas=Blas(
        large_workspace_majors=(9,),
        keeps_workspaces=True,
        lt_shares_workspace=False,
        lt_size_is_capped=False,
        lt_takes_blas_handle=True,
        lt_takes_one_row=False,
        freed_with_graph=False,
    ),
    attention=Attention(
        broadcasts_one_head=False,
        adds_batch_dimension=False,
        flash_limits_batch=False,
        efficient_has_gqa=False,
        efficient_seed_on_device=False,
        cudnn_first_majors=(),
        cudnn_limits_batch=False,
        cudnn_dropout_in_sixteenths=False,
        cudnn_needs_two_queries_majors=(),
        cudnn_large_heads_majors=(9,),
        cudnn_trains_large_heads_majors=(9,),
        cudnn_large_head_pairs={},
    ),
    kernels=Kernels(
        normal_checks_std_on_host=True,
        floor_division_by_zero_is_zero=False,
        group_norm_keeps_channels_last=False,
        embedding_bag_sorts_all_bits=True,
        multinomial_noise_is_float32=False,
        exponential_has_fine_tails=False,
    ),
    limits=Limits(
        bilinear_upsampling=True,
        cdist=True,
        efficient_attention=True,
        multinomial=True,
        reflection_pad1d_backward=True,
        sort=True,
        int32_overflow="integer out of range",
        long_dot="dot only supports n, incx, incy with the bound [val] <= %d",
    ),
    graphs=Graphs(
        checks_pageable_copies=False,
        end_without_capture=None,
        replay_without_capture="Called CUDAGraph::replay without a preceding successful capture.",
        second_capture_advice="create a new instance",
        unregistered_generator=(
            "Attempt to increase offset for a CUDA generator not in capture mode."
        ),
    ),
    cuda_error_advice=(
        "CUDA kernel errors might be asynchronously reported at some other API call, so the "
        "stacktrace below might be incorrect.\nFor debugging consider passing "
        "CUDA_LAUNCH_BLOCKING=1\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side "
        "assertions.\n"
    ),
)

TORCH_2_11 = _release(
    11,
    TORCH_2_10,
    toolkit=Toolkit((13, 0), (9, 19, 0), (2, 28, 9), _FROM_TURING),
    absent_operators=frozenset(),
    allocator=TORCH_2_10.allocator._replace(
        borrows_last=False,
        oom_advice=ADVISE_CUDA_ALLOC_CONF,
        oom_advice_when_expandable=ADVISE_CUDA_ALLOC_CONF,
    ),
    blas=TORCH_2_10.blas._replace(lt_size_is_capped=True, lt_takes_one_row=True),
    attention=TORCH_2_10.attention._replace(
        cudnn_first_majors=(9, 10), cudnn_large_head_pairs={10: ((192, 128),)}
    ),
    graphs=TORCH_2_10.graphs._replace(checks_pageable_copies=True),
)

TORCH_2_12 = _release(
    12,
    TORCH_2_11,
    graphs=TORCH_2_11.graphs._replace(
        end_without_capture="capture_end() called before capture_begin().",
        unregistered_generator=(
            "RNG op during graph capture but generator is not registered with the capturing graph. "
            "Call graph.register_generator_state() before capture_begin()."
        ),
    ),
    toolkit=Toolkit((13, 0), (9, 20, 0), (2, 29, 7), _FROM_TURING),
    allocator=TORCH_2_11.allocator._replace(
        tie_break=TieBreak.OLDER_BLOCK, graph_rng_state=GraphRngState.AFTER_BEGIN
    ),
    blas=TORCH_2_11.blas._replace(
        large_workspace_majors=(9, 10, 12),
        lt_shares_workspace=True,
        lt_takes_blas_handle=False,
        freed_with_graph=True,
    ),
    attention=TORCH_2_11.attention._replace(cudnn_dropout_in_sixteenths=True),
    kernels=TORCH_2_11.kernels._replace(floor_division_by_zero_is_zero=True),
)

TORCH_2_13 = _release(
    13,
    TORCH_2_12,
    kernels=TORCH_2_12.kernels._replace(embedding_bag_sorts_all_bits=False),
    allocator=TORCH_2_12.allocator._replace(
        tie_break=TieBreak.OLDER_SEGMENT,
        graph_rng_state=GraphRngState.BEFORE_BEGIN,
        pools_act_as_captures=False,
        counts_pinned_frees=True,
    ),
    attention=TORCH_2_12.attention._replace(cudnn_limits_batch=True),
    limits=TORCH_2_12.limits._replace(
        reflection_pad1d_backward=False,
        int32_overflow="value cannot be converted to type int32_t without overflow",
    ),
    cuda_error_advice="For more detailed error information, run with CUDA_LOG_FILE=stderr\n",
)

TORCH_2_14 = _release(
    14,
    TORCH_2_13,
    toolkit=Toolkit((13, 0), (9, 24, 0), (2, 30, 7), _FROM_TURING),
    absent_operators=frozenset({"cholesky"}),
    allocator=TORCH_2_13.allocator._replace(
        graph_rng_state=GraphRngState.AT_FIRST_USE, oom_advice_when_expandable=""
    ),
    blas=TORCH_2_13.blas._replace(large_workspace_majors=(9, 10, 11, 12)),
    attention=TORCH_2_13.attention._replace(
        broadcasts_one_head=True,
        adds_batch_dimension=True,
        efficient_has_gqa=True,
        efficient_seed_on_device=True,
        cudnn_needs_two_queries_majors=(10, 11),
        cudnn_large_heads_majors=(9, 10),
        cudnn_trains_large_heads_majors=(),
        cudnn_large_head_pairs=dict.fromkeys((9, 10), ((192, 128), (256, 256))),
    ),
    kernels=TORCH_2_13.kernels._replace(normal_checks_std_on_host=False),
    limits=TORCH_2_13.limits._replace(bilinear_upsampling=False),
    graphs=TORCH_2_13.graphs._replace(
        replay_without_capture="capture_end() must have been called before calling instantiate",
        unregistered_generator=None,
    ),
    cuda_error_advice="",
)

TORCH_2_15 = _release(
    15,
    TORCH_2_14,
    toolkit=Toolkit((13, 2), (9, 26, 0), (2, 30, 7), _FROM_TURING),
    renamed={"torch.multiprocessing.reductions.reduce_event": "_reduce_event"},
    allocator=TORCH_2_14.allocator._replace(oom_advice_when_expandable=ADVISE_SMALLER_RESERVE),
    blas=TORCH_2_14.blas._replace(keeps_workspaces=False),
    attention=TORCH_2_14.attention._replace(
        flash_limits_batch=True, cudnn_needs_two_queries_majors=()
    ),
    kernels=TORCH_2_14.kernels._replace(group_norm_keeps_channels_last=True),
    limits=TORCH_2_14.limits._replace(
        cdist=False,
        efficient_attention=False,
        long_dot="dot only supports n, incx, incy with the bound [val] <= ",
    ),
)

TORCH_2_16 = _release(
    16,
    TORCH_2_15,
    toolkit=Toolkit((13, 2), (9, 28, 1), (2, 32, 3), _FROM_TURING),
    allocator=TORCH_2_15.allocator._replace(graph_rng_state=GraphRngState.RESERVED),
    kernels=TORCH_2_15.kernels._replace(
        multinomial_noise_is_float32=True, exponential_has_fine_tails=True
    ),
    limits=TORCH_2_15.limits._replace(multinomial=False, sort=False),
    graphs=TORCH_2_15.graphs._replace(
        second_capture_advice="call reset() or create a new instance"
    ),
)

PROFILES = TORCH_2_10, TORCH_2_11, TORCH_2_12, TORCH_2_13, TORCH_2_14, TORCH_2_15, TORCH_2_16

"""All that differs between torch's releases, as the fields of a profile."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from gputwin._runtime.allocator.behaviour import Behaviour


class Toolkit(NamedTuple):
    """The CUDA libraries of a wheel, which a program is told that it has."""

    cuda: tuple[int, int]
    cudnn: tuple[int, int, int]
    nccl: tuple[int, int, int]
    architectures: tuple[int, ...]

    @property
    def cuda_number(self) -> int:
        return self.cuda[0] * 1000 + self.cuda[1] * 10

    @property
    def cudnn_number(self) -> int:
        return self.cudnn[0] * 10000 + self.cudnn[1] * 100 + self.cudnn[2]

    def suited_to(self, capability: tuple[int, int]) -> "Toolkit":
        """This one, or for a card that it has dropped, that of the CUDA 12.6 wheels."""
        if capability[0] * 10 + capability[1] >= min(self.architectures):
            return self
        return Toolkit((12, 6), (9, 10, 2), self.nccl, (50, 60, 70, 75, 80, 86, 90))


class Blas(NamedTuple):
    """How cuBLAS and cuBLASLt get their workspaces. See `CublasHandlePool.cpp`."""

    large_workspace_majors: tuple[int, ...]  # These compute capabilities get 32 MiB.
    keeps_workspaces: bool  # Otherwise each call allocates one, and frees it when it returns.
    lt_shares_workspace: bool  # The default of TORCH_CUBLASLT_UNIFIED_WORKSPACE.
    lt_size_is_capped: bool  # At the size of cuBLAS's workspace.
    lt_takes_blas_handle: bool  # So a cuBLASLt call allocates cuBLAS's workspace too.
    lt_takes_one_row: bool  # `addmm` uses cuBLASLt even for a result of one row.
    freed_with_graph: bool  # Dropping a graph frees the workspaces of its streams.


class Attention(NamedTuple):
    """What the attention backends accept. See `sdp_utils.cpp`."""

    broadcasts_one_head: bool  # A key and a value with one head need no `enable_gqa`.
    adds_batch_dimension: bool  # Three-dimensional inputs can get a fused kernel.
    flash_limits_batch: bool  # And the heads, to the largest grid: 65,535.
    efficient_has_gqa: bool
    efficient_seed_on_device: bool  # Without dropout. With it, the seed is on the host.

    # Each tuple of majors names compute capabilities, such as 9 for Hopper.
    cudnn_first_majors: tuple[int, ...]  # On these, cuDNN is tried first.
    cudnn_limits_batch: bool
    cudnn_dropout_in_sixteenths: bool  # It refuses other probabilities.
    cudnn_needs_two_queries_majors: tuple[int, ...]
    # cuDNN takes heads of up to 128 features. It takes up to 256 on these in inference, on these in
    # training, and on these only for some pairs of the query's and the value's size.
    cudnn_large_heads_majors: tuple[int, ...]
    cudnn_trains_large_heads_majors: tuple[int, ...]
    cudnn_large_head_pairs: Mapping[int, tuple[tuple[int, int], ...]]


class Kernels(NamedTuple):
    """Other differences between CUDA kernels."""

    normal_checks_std_on_host: bool  # `torch.normal` then waits for the stream.
    floor_division_by_zero_is_zero: bool  # For integers. Otherwise it is what the hardware gives.
    group_norm_keeps_channels_last: bool
    embedding_bag_sorts_all_bits: bool  # Otherwise only those that an index can have.
    multinomial_noise_is_float32: bool  # For half-precision weights.
    exponential_has_fine_tails: bool  # It is -log(1 - u), where it was -log(u), but for float64.


class Limits(NamedTuple):
    """The kernels that fail on very large tensors in some releases only, and texts that differ."""

    bilinear_upsampling: bool
    cdist: bool
    efficient_attention: bool
    multinomial: bool
    reflection_pad1d_backward: bool
    sort: bool
    int32_overflow: str  # The error of a checked conversion.
    long_dot: str  # The error of `dot_check`, up to its number.


class Graphs(NamedTuple):
    """How `CUDAGraph` behaves."""

    checks_pageable_copies: bool  # Otherwise CUDA itself refuses them, and the capture is lost.
    end_without_capture: str | None  # With None, the call reaches CUDA, which refuses it.
    replay_without_capture: str
    second_capture_advice: str
    unregistered_generator: str | None  # With None, its first use in a capture registers it.


@dataclasses.dataclass(frozen=True)
class Profile:
    release: tuple[int, int]
    toolkit: Toolkit  # Of the wheel on PyPI.

    # What rules and patches name, but this release lacks. All other names must exist.
    absent_operators: frozenset[str]
    absent_names: frozenset[str]  # As in "torch._C._cuda_init".
    renamed: Mapping[str, str]  # From a full name as gputwin has it, to its last part here.

    allocator: Behaviour
    blas: Blas
    attention: Attention
    kernels: Kernels
    limits: Limits
    graphs: Graphs

    cuda_error_advice: str  # What `c10_cuda_check_implementation` adds to each CUDA error.

    def __str__(self) -> str:
        return "{}.{}".format(*self.release)

"""Kernels that CUDA has and the CPU lacks, or whose results differ in type or layout."""

from gputwin._pytorch.kernels import (
    attention,
    attention_choice,
    contiguous,
    convolution,
    elementwise,
    matmul,
    multi_head,
    normalization,
    recurrent,
)

__all__ = [
    "attention",
    "attention_choice",
    "contiguous",
    "convolution",
    "elementwise",
    "matmul",
    "multi_head",
    "normalization",
    "recurrent",
]

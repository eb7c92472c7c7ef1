"""What CUDA's kernels allocate besides their results: rules of shape, dtype and architecture.

They follow the host code of torch 2.14. A rule is asked once for each form of call.
"""

from gputwin._pytorch.footprints import (
    attention,
    convolutions,
    images,
    indexing,
    layers,
    products,
    reductions,
    sorting,
    unknown,
)

__all__ = [
    "attention",
    "convolutions",
    "images",
    "indexing",
    "layers",
    "products",
    "reductions",
    "sorting",
    "unknown",
]

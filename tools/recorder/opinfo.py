"""PyTorch's database of operators and sample inputs."""

import functools
import itertools

import torch


@functools.cache
def operators():
    # Importing the database initializes CUDA, which must wait until after the fork.
    from torch.testing._internal.common_methods_invocations import op_db

    return {op.full_name: op for op in op_db}


def names():
    return list(operators())


def cpu_samples(op, dtype, most, requires_grad=False):
    """They come from a seed, so a release of torch makes the same ones everywhere."""
    torch.manual_seed(0)
    try:
        return list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad), most))
    except Exception:  # Not every operator has samples of every dtype.
        return []

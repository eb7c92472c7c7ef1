"""What a single call allocates, and the time of its kernels."""

import statistics

import torch

from probes import memory
from probes.scope import new_scope
from tools.recorder.gpu import kernels

_REPEATS = 3
_MOST_KERNELS = 24


def sizes(setup, expression):
    torch.backends.cuda.matmul.allow_tf32 = False
    failures = torch.cuda.memory_stats().get("num_ooms", 0)
    found = memory.call_sizes(setup, expression)
    if torch.cuda.memory_stats()["num_ooms"] > failures:
        raise MemoryError("the GPU was full, so cuDNN may have taken another engine")
    return found


def times(setup, expression):
    """The median microseconds of each kernel of each pass."""
    torch.backends.cuda.matmul.allow_tf32 = False
    scope = new_scope()
    try:
        exec(setup, scope)
        runs = [_passes(expression, scope) for _ in range(_REPEATS)]
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    finally:
        scope.clear()
        torch.cuda.empty_cache()
    return [_medians(repeats) for repeats in zip(*runs, strict=True)]


def _passes(expression, scope):
    values = []
    passes = [kernels.profile(lambda: values.append(eval(expression, scope)))]
    first = values[0][0] if isinstance(values[0], tuple) else values[0]
    if isinstance(first, torch.Tensor) and first.requires_grad:
        seed, leaves = torch.randn_like(first), _leaves(scope)
        passes.append(
            kernels.profile(lambda: torch.autograd.grad(first, leaves, seed, allow_unused=True))
        )
    return [[kernel for row in rows for kernel in row["kernels"]] for rows in passes]


def _leaves(scope):
    values = scope.values()
    tensors = [each for each in values if isinstance(each, torch.Tensor) and each.requires_grad]
    modules = [each for each in values if isinstance(each, torch.nn.Module)]
    return tensors + [parameter for module in modules for parameter in module.parameters()]


def _medians(repeats):
    """The first repeat may launch more, as it sets a library up."""
    alike = [run for run in repeats if len(run) == len(repeats[-1])]
    medians = [
        [launches[0][0], statistics.median(time for _, time in launches)]
        for launches in zip(*alike, strict=True)
    ]
    if len(medians) > _MOST_KERNELS:
        return [[f"{len(medians)} kernels", round(sum(time for _, time in medians), 1)]]
    return medians

"""What CUDA does with OpInfo's samples: results, errors, memory, waits and random numbers."""

import warnings
from functools import partial

import torch
from torch import cuda
from torch.utils._pytree import tree_leaves, tree_map

from probes.memory import allocate_blas_workspaces
from tools.recorder import opinfo
from tools.recorder.gpu.answers import describe_error

_SAMPLES = {
    torch.float32: 6,
    torch.bfloat16: 2,
    torch.float16: 1,
    torch.float64: 1,
    torch.int64: 2,
    torch.int32: 1,
    torch.uint8: 1,
    torch.bool: 1,
    torch.complex64: 1,
}


def operator(name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    allocate_blas_workspaces()
    op, found = opinfo.operators()[name], {}
    for dtype, count in _SAMPLES.items():
        backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
        samples = opinfo.cpu_samples(op, dtype, 40, backward and dtype is torch.float32)
        spread = list(enumerate(samples))[:: -max(1, len(samples) // count)]
        for number, sample in spread[:count]:
            found[f"{dtype} {number}"] = _both_passes(op, sample)
    return found


def _both_passes(op, sample):
    args, kwargs = tree_map(_upload, ([sample.input, *sample.args], sample.kwargs))
    inputs = _tensors((args, kwargs))
    found = {"inputs": [_describe(tensor) for tensor in inputs[:4]]}
    value, found["forward"] = _observe(lambda: op.op(*args, **kwargs))
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    outputs = [t for t in _tensors(value) if t.requires_grad and t.layout == torch.strided]
    if leaves and outputs:
        seeds = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t) for t in outputs]
        backward = partial(torch.autograd.grad, outputs, leaves, seeds, allow_unused=True)
        found["backward"] = _observe(backward)[1]
    return found


def _observe(action):
    generator = cuda.default_generators[0]
    generator.manual_seed(0)
    before = cuda.memory_allocated()
    cuda.reset_peak_memory_stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cuda.set_sync_debug_mode("warn")
        try:
            value = action()
        except Exception as error:
            return None, {"error": describe_error(error)}
        finally:
            cuda.set_sync_debug_mode("default")
    return value, {
        "peak": cuda.max_memory_allocated() - before,
        "kept": cuda.memory_allocated() - before,
        "synchronizes": any("synchronizing CUDA" in str(each.message) for each in caught),
        "offset": generator.get_offset(),
        "results": [_describe(tensor) for tensor in _tensors(value)[:6]],
    }


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _upload(value):
    """A copy with the same strides and the same place in its storage."""
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return "cuda"
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cuda or value.layout != torch.strided or value.is_conj() or value.is_neg():
        copy = value.detach().cuda()
    else:
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).cuda()
        copy = storage.as_strided(value.shape, value.stride(), value.storage_offset()).detach()
    return copy.requires_grad_(value.requires_grad)


def _describe(tensor):
    """The values are told by a sum that weighs each by its place, and by that sum's scale."""
    dense = tensor.layout == torch.strided
    flat = (tensor if dense else tensor.to_dense()).detach().cpu().resolve_conj().flatten()
    flat = (flat.real + 2 * flat.imag if flat.is_complex() else flat).double()
    weighed = flat.nan_to_num(7, 11, -13) * torch.linspace(1, 2, len(flat), dtype=torch.float64)
    return {
        "dtype": str(tensor.dtype),
        "device": tensor.device.type,
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()) if dense else None,
        "sum": weighed.sum().nan_to_num().item(),
        "scale": weighed.abs().sum().nan_to_num().item(),
    }

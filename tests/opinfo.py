"""PyTorch's operator database on the virtual GPU, compared with the CPU, forward and backward.

`python tests/opinfo.py` runs all of it and prints the share of operators that match. The test
suite runs a sample.
"""

import argparse
import itertools
import sys
import warnings
from typing import NamedTuple

import gputwin

if __name__ == "__main__":
    gputwin.activate("h100")  # A card that has every kernel.

import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map


class Refusal(NamedTuple):
    reason: str
    error: str  # A pattern for its text.


# Operators that do not match, and why.
_JITERATOR = Refusal(
    "it compiles CUDA source, which the virtual GPU refuses", "gputwin.*CUDA source"
)
_CPU_ONLY = Refusal(
    "CUDA has no kernel for it, so it fails as it does on a GPU",
    r"Could not run '.*' with arguments from the '\w*CUDA' backend",
)
EXCEPTIONS = {
    "jiterator_unary": _JITERATOR,
    "jiterator_binary": _JITERATOR,
    "jiterator_4inputs_with_extra_args": _JITERATOR,
    "jiterator_binary_return_by_ref": _JITERATOR,
    "jiterator_2inputs_2outputs": _JITERATOR,
    "sparse.mm.reduce": _CPU_ONLY,
    "torch.ops.aten._scaled_dot_product_flash_attention_for_cpu": _CPU_ONLY,
}

UNINITIALISED = "empty", "new_empty"
# In narrow dtypes these have ties, or round otherwise. `test_corner_values.py` has their values.
DIFFER_BY_RULE = "sort", "argsort", "topk", "mode", "linspace"
# It inspects the whole stack for each operator, which is slow under pytest.
common_utils.extract_test_fn = core.extract_test_fn = lambda: None
OPERATORS = {op.full_name: op for op in op_db if op.supported_dtypes("cuda")}


class Randomness(TorchDispatchMode):
    """Tells whether a call drew random numbers, which differ between devices."""

    def __enter__(self):
        self.drawn = False
        return super().__enter__()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        seeded = torch.Tag.nondeterministic_seeded in func.tags
        before = torch.get_rng_state() if seeded else None
        result = func(*args, **(kwargs or {}))
        self.drawn |= seeded and not torch.equal(before, torch.get_rng_state())
        return result


def to_host(value):
    """A copy with the same strides and the same place in its storage."""
    if isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda")):
        return "cpu"
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided or value.is_conj() or value.is_neg():
        copy = value.detach().cpu()
    else:
        place = value.storage_offset(), value.shape, value.stride()
        copy = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu(), *place)
    return copy.requires_grad_(value.requires_grad)


def as_leaf(value):
    is_tensor = isinstance(value, torch.Tensor)
    return value.detach().requires_grad_(value.requires_grad) if is_tensor else value


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def plain_attention(query, key, value, bias, dropout, causal, scale):
    query, key, value = (t.transpose(1, 2).float() for t in (query, key, value))
    if causal == "bottom right":
        seen = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
        hidden = ~seen.tril(key.shape[2] - query.shape[2])
        bias = torch.where(hidden, -torch.inf, 0.0 if bias is None else bias)
    elif causal:
        hidden = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
        bias = torch.where(hidden, -torch.inf, 0.0 if bias is None else bias)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        attend = torch.nn.functional.scaled_dot_product_attention
        out = attend(
            query, key, value, None if bias is None else bias.float(), dropout, scale=scale
        )
    return out.transpose(1, 2)


def flash_on_cpu(q, k, v, *, dropout_p, is_causal, scale, **rest):
    return plain_attention(q, k, v, None, dropout_p, is_causal and "bottom right", scale).to(
        q.dtype
    )


def efficient_on_cpu(q, k, v, *, bias, dropout_p, custom_mask_type, scale, cu_seqlens_q, **rest):
    if cu_seqlens_q is not None:
        raise ValueError("tests/pytorch/test_attention.py has sequences of varying length")
    causal = [None, "top left", "bottom right"][custom_mask_type]
    return plain_attention(q, k, v, bias, dropout_p, causal, scale).to(q.dtype)


# These have no CPU kernel, so their first result is compared with attention written out.
REFERENCES = {
    "torch.ops.aten._flash_attention_forward": flash_on_cpu,
    "torch.ops.aten._efficient_attention_forward": efficient_on_cpu,
}


def run(op, sample, arguments):
    args, kwargs = arguments
    if op.name not in REFERENCES:
        results = op(*args, **kwargs)
    elif args[0].is_cuda:
        results = op(*args, **kwargs)[0]
    else:
        results = REFERENCES[op.name](*args, **kwargs)
    inputs = [tensor for tensor in tensors(arguments) if tensor.requires_grad]
    outputs = [t for t in tensors(sample.output_process_fn_grad(results)) if t.requires_grad]
    if not inputs or not outputs:
        return results, []
    dense = [output if output.layout == torch.strided else output.to_dense() for output in outputs]
    seeds = [torch.linspace(0.5, 1.5, t.numel()).view(t.shape).to(t) for t in dense]
    return results, torch.autograd.grad(dense, inputs, seeds, allow_unused=True)


def tolerance(want):
    if not (want.is_floating_point() or want.is_complex()) or want.itemsize == 1:
        return {}
    if want.itemsize > 2:
        return {"rtol": 1e-4, "atol": 1e-4}
    largest = want.to_dense().float().nan_to_num(0, 0, 0).abs().max().item() if want.numel() else 0
    return {"rtol": 0.02, "atol": 0.02 * max(largest, 1)}


def compare_sample(op, sample):
    on_device = tree_map(as_leaf, ([sample.input, *sample.args], sample.kwargs))
    on_host = tree_map(to_host, on_device)
    try:
        with Randomness() as randomness:  # A run of its own: modes upset some complex operators.
            run(op, sample, tree_map(to_host, on_device))
        expected = run(op, sample, on_host)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False  # Only CUDA can run this sample.
    actual = run(op, sample, on_device)
    if op.name in REFERENCES:  # Their bias has a gradient only if it asks for one.
        actual, expected = ((results, grads[:3]) for results, grads in (actual, expected))
    by_value = not randomness.drawn and not op.name.startswith(UNINITIALISED)
    if op.name in DIFFER_BY_RULE:
        dtype = expected[0].dtype if op.name == "linspace" else sample.input.dtype
        by_value = dtype in (torch.float32, torch.float64, torch.complex64)
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(want, torch.Tensor):
            assert got == want or got != got, f"{got} is not {want}"
            continue
        if op.name.endswith(("native_batch_norm", "batch_norm_legit")) and not want.numel():
            continue  # In evaluation, only CUDA saves the statistics.
        if by_value:
            torch.testing.assert_close(got.cpu(), want, equal_nan=True, **tolerance(want))
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
    from_device = (
        any(tensor.is_cuda for tensor in tensors(on_device)) and "device" not in sample.kwargs
    )
    if from_device and op.name != "to":
        assert all(tensor.is_cuda for tensor in tensors(actual[0])), "a result is on the CPU"
    return True


def compare(name, most=None, dtype=torch.float32, only=False):
    """Raises at the first difference, and otherwise returns how many samples were compared."""
    op = OPERATORS[name]
    shared = op.supported_dtypes("cuda") & op.supported_dtypes("cpu")
    if dtype not in shared:
        if only:
            return None
        dtype = min(shared or op.supported_dtypes("cuda"), key=str)
    backward = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        warnings.simplefilter("ignore")
        samples = itertools.islice(op.sample_inputs("cuda", dtype, requires_grad=backward), most)
        return sum(compare_sample(op, sample) for sample in samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=OPERATORS)
    parser.add_argument("--dtype", help="only this dtype, and not float32 or the nearest")
    parser.add_argument("--most", type=int, help="samples of each operator")
    options = parser.parse_args()
    differing, samples, total = set(), 0, 0
    for name in options.names:
        try:
            dtype = getattr(torch, options.dtype or "float32")
            count = compare(name, options.most, dtype, only=bool(options.dtype))
            assert count != 0, "the CPU can run none of its samples"
            samples += count or 0
            total += count is not None
        except Exception as error:
            differing.add(name)
            total += 1
            unexpected = f"UNEXPECTED {type(error).__name__}: {error}"
            reason = EXCEPTIONS[name].reason if name in EXCEPTIONS else unexpected
            print(f"{name}: {' '.join(reason.split())[:300]}", flush=True)
    print(f"{total - len(differing)} of {total} operators match, in {samples} samples")
    sys.exit(bool(differing - EXCEPTIONS.keys()))


if __name__ == "__main__":
    main()

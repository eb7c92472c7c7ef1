"""The bridge's short cuts give what the general path and the CPU give."""

import itertools
import math
import operator
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from support import gputwin, output, script
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gputwin._pytorch.native import bridge as native


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=0, equal_nan=True)
    assert ours.stride() == theirs.stride()


def on_device(tensor):
    """With the same strides and offset, in a copy of its storage."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).cuda()
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


# Tiny arithmetic


def operand(rng, shape):
    """Some dimensions are dropped or of size 1."""
    shape = [rng.choice([1, size, size]) for size in shape][rng.choice([0, 0, 0, 1, 2]) :]
    return laid_out(rng, shape)


def laid_out(rng, shape):
    """Some are permuted, some are slices, and some are expanded."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    steps = [rng.choice([1] * 7 + [2]) for _ in shape]
    starts = [rng.choice([0] * 7 + [1]) for _ in shape]
    kept = [1 if rng.random() < 0.05 else size for size in shape]
    whole = [start + size * step for start, size, step in zip(starts, kept, steps, strict=True)]
    part = tuple(map(slice, starts, whole, steps))
    return torch.empty_permuted(whole, list(order)).normal_()[part].expand(shape)


@pytest.mark.parametrize("function", [operator.add, operator.sub, operator.mul])
def test_tiny_arithmetic_has_the_values_and_strides_of_the_cpus(function):
    rng = random.Random(0)
    for _ in range(1000):
        shape = [rng.choice([1, 1, 2, 3, 9]) for _ in range(rng.randrange(5))]
        left, right = operand(rng, shape), operand(rng, shape)
        assert_same(function(on_device(left), on_device(right)), function(left, right))
        number = rng.choice([3, 2**40 + 1, 0.1, 1e300, -0.0, math.nan, True])
        if not (number is True and function is operator.sub):
            assert_same(function(on_device(left), number), function(left, number))


@pytest.mark.parametrize(
    "function", [torch.neg, torch.rsqrt, torch.square, lambda x: x**2.0, lambda x: x**3]
)
def test_tiny_functions_of_one_tensor_have_the_values_and_strides_of_the_cpus(function):
    rng = random.Random(0)
    for _ in range(500):
        x = operand(rng, [rng.choice([1, 1, 2, 3, 9]) for _ in range(rng.randrange(5))])
        assert_same(function(on_device(x)), function(x))
    edges = torch.tensor([0.0, -0.0, math.inf, -math.inf, 1e-45, 3e38])
    assert_same(function(edges.cuda()), function(edges))
    assert torch.equal(function(edges.cuda())[:3].signbit().cpu(), function(edges)[:3].signbit())


def test_tiny_arithmetic_follows_offsets_and_alpha_and_refuses_other_shapes():
    x = torch.randn(3, 7)
    assert_same(x.cuda()[1] * x.cuda()[2], x[1] * x[2])
    assert_same(x.cuda().add(x.cuda(), alpha=3), x.add(x, alpha=3))
    with pytest.raises(RuntimeError, match="must match the size"):
        x.cuda() + x.cuda()[:2]


# Small copies


def test_small_copies_have_the_values_of_the_cpus():
    rng = random.Random(0)
    for _ in range(500):
        shape = [rng.choice([1, 2, 3, 9]) for _ in range(rng.randrange(5))]
        x = laid_out(rng, shape)
        assert_same(on_device(x).clone(), x.clone())
        assert_same(on_device(x).contiguous(), x.contiguous())


def test_small_copies_resolve_lazy_views_and_refuse_overlaps():
    z = torch.randn(5, dtype=torch.complex64)
    assert_same(z.cuda().conj().clone(), z.conj().clone())
    assert_same(z.cuda().conj().imag.clone(), z.conj().imag.clone())
    x = torch.randn(5, device="cuda")
    with pytest.raises(RuntimeError, match="refer to a single memory location"):
        x[1:].copy_(x[:-1])
    with pytest.raises(RuntimeError, match="more than one element of the written-to tensor"):
        x[:1].expand(5).copy_(x.clone())


def test_small_concatenations_have_the_values_and_strides_of_the_cpus():
    rng = random.Random(0)
    for _ in range(400):
        shape = [rng.choice([1, 2, 3, 9]) for _ in range(rng.randrange(1, 5))]
        dim = rng.randrange(-len(shape), len(shape))
        parts = []
        for _ in range(rng.randrange(1, 4)):
            shape[dim] = rng.choice([0, 1, 1, 2, 2, 5])
            part = laid_out(rng, shape)
            parts.append(rng.choice([part] * 20 + [part.double(), torch.empty(0)]))
        if any(part.dim() == len(shape) for part in parts):
            for _ in range(2):  # The first call with these shapes takes the general path.
                assert_same(torch.cat([on_device(p) for p in parts], dim), torch.cat(parts, dim))


def test_a_small_concatenation_is_checked_for_races(tmp_path):
    code = """
        import torch
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        torch.cat([x, x])
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            x.zero_()
        torch.cat([x, x])
    """
    assert "stream-race" in gputwin("run", script(tmp_path, code)).stderr


# Repeated shapes


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x.t(),
        lambda x: x.t().mean(0, keepdim=True),
        lambda x: x.t().cumsum(0, dtype=torch.float64),
        lambda x: x.max(1),
        lambda x: x.t().sort(stable=True),
        lambda x: x[x > 0],
        lambda x: x[:0].sum(1),
    ],
)
def test_an_operator_allocates_and_computes_alike_when_its_shapes_come_again(function):
    def listed(results):
        return results if isinstance(results, tuple) else [results]

    function(torch.randn(5, 3, device="cuda"))  # The first product takes cuBLAS's workspace.
    counts = []
    for _ in range(3):
        x = torch.randn(7, 11)
        given, before = x.cuda(), torch.cuda.memory_stats()["allocation.all.allocated"]
        results = function(given)
        counts.append(torch.cuda.memory_stats()["allocation.all.allocated"] - before)
        for ours, theirs in zip(listed(results), listed(function(x)), strict=True):
            assert_same(ours, theirs)
    assert len(set(counts)) == 1


def test_shapes_that_were_valid_on_one_device_do_not_excuse_a_cpu_operand():
    x = torch.randn(3, 3, device="cuda")
    for _ in range(2):
        x @ x
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x @ x.cpu()


# Max pooling


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "window",
    [(2,), (3, 2, 1), ((3, 2), (1, 2), (1, 0)), (3, 2, 1, 2), (3, 3, 1, 1, True), ([2], [], [1])],
)
def test_max_pooling_has_the_values_and_indices_of_the_cpus(window, dtype):
    x = torch.randn(3, 7, 31, 29).relu().to(dtype)
    x[0, 0], x[1, :, ::5, ::3] = -math.inf, math.nan
    results = (F.max_pool2d(t, *window, return_indices=True) for t in (x.cuda(), x))
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)


def test_max_pooling_into_given_tensors_checks_its_arguments():
    x = torch.randn(3, 7, 32, 32, device="cuda")
    out, indices = F.max_pool2d(x, 2, return_indices=True)
    with pytest.raises(RuntimeError, match="pad should be at most half"):
        torch.ops.aten.max_pool2d_with_indices.out(x, [2], [2], [2], out=out, indices=indices)


# Traced kernels


def attention(backend, dtype):
    def attend(q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return attend, dtype, [(2, 3, 8, 16)] * 3


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


TRACED = {
    "convolution": (F.conv2d, torch.float32, [(2, 32, 6, 6), (32, 32, 3, 3), (32,)]),
    "half convolution": (F.conv2d, torch.float16, [(2, 32, 6, 6), (32, 32, 3, 3)]),
    "transposed": (F.conv_transpose1d, torch.float32, [(2, 32, 6), (32, 32, 3)]),
    "batch norm": (batch_norm, torch.float32, [(4, 3, 5, 5), (3,), (3,)]),
    "half batch norm": (batch_norm, torch.bfloat16, [(4, 3), (3,), (3,)]),
    "layer norm": (lambda x, w: F.layer_norm(x, [8], w), torch.bfloat16, [(4, 8), (8,)]),
    "rms norm": (lambda x, w: F.rms_norm(x, [8], w), torch.bfloat16, [(4, 8), (8,)]),
    "group norm": (lambda x, w: F.group_norm(x, 2, w), torch.float32, [(3, 4, 5), (4,)]),
    "efficient attention": attention(SDPBackend.EFFICIENT_ATTENTION, torch.float32),
    "flash attention": attention(SDPBackend.FLASH_ATTENTION, torch.bfloat16),
    "cudnn attention": attention(SDPBackend.CUDNN_ATTENTION, torch.bfloat16),
}


def results_and_gradients(function, inputs):
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, result.detach())


@pytest.mark.parametrize("name", TRACED)
def test_a_traced_kernel_repeats_what_it_would_compute(name):
    function, dtype, shapes = TRACED[name]
    first, second = (
        [torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True) for shape in shapes]
        for _ in range(2)
    )
    results_and_gradients(function, first)
    repeated = results_and_gradients(function, second)
    native.invalidate_targets()
    for ours, theirs in zip(repeated, results_and_gradients(function, second), strict=True):
        assert_same(ours, theirs.cpu())


def python_kernels_in(action):
    names = []
    sys.setprofile(lambda frame, event, _: names.append(frame.f_code.co_name))
    try:
        action()
    finally:
        sys.setprofile(None)
    return set(names) & {"_plain", "_sdpa"}


@pytest.mark.parametrize("name", ["convolution", "efficient attention", "flash attention"])
def test_a_traced_kernel_runs_in_python_only_once(name):
    function, dtype, shapes = TRACED[name]
    inputs = [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]
    native.invalidate_targets()
    assert python_kernels_in(lambda: function(*inputs))
    assert not python_kernels_in(lambda: function(*inputs))


def test_a_first_call_with_one_tensor_for_several_arguments_does_not_bind_later_ones():
    q, k, v = torch.randn(3, 1, 2, 5, 8)
    native.invalidate_targets()
    F.scaled_dot_product_attention(*[q.cuda()] * 3)
    ours = F.scaled_dot_product_attention(q.cuda(), k.cuda(), v.cuda())
    torch.testing.assert_close(ours.cpu(), F.scaled_dot_product_attention(q, k, v))


@pytest.mark.parametrize("alphas", [(2, 3), (0.5, 0.25), (1j, 2j)])
def test_a_traced_kernel_follows_its_numbers(alphas, request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    x = torch.ones(2, 2, dtype=torch.complex64, device="cuda")
    for alpha in alphas:
        assert (torch.addmm(x * 0, x, x.clone(), alpha=alpha) == 2 * alpha).all()


def test_attention_draws_new_dropout_at_every_call():
    q, k, v = torch.randn(3, 1, 2, 8, 8, device="cuda")
    results = [F.scaled_dot_product_attention(q, k, v, dropout_p=0.5) for _ in range(3)]
    assert not any(a.equal(b) for a, b in itertools.combinations(results, 2))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_updates_its_statistics_at_every_call(momentum):
    ours, theirs = (nn.BatchNorm2d(3, momentum=momentum, device=d) for d in ("cuda", "cpu"))
    for x in torch.randn(4, 2, 3, 5, 5):
        torch.testing.assert_close(ours(x.cuda()).cpu(), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False)


# OpenMP's workers


def test_training_steps_share_one_team_of_workers(tmp_path):
    program = """
        import os, torch
        torch.set_num_threads(2)
        model, x = torch.nn.LSTM(64, 64).cuda(), torch.randn(20, 64, 64, device="cuda")
        threads = []
        for _ in range(6):
            model(x)[0].exp().sum().backward()
            x.exp()
            threads.append(sorted(os.listdir("/proc/self/task")))
        print(threads[3] == threads[4] == threads[5])
    """
    assert output(gputwin("run", script(tmp_path, program))) == "True"


def test_a_child_forked_after_parallel_cpu_work_can_use_the_device(tmp_path):
    program = """
        import multiprocessing, torch
        torch.set_num_threads(2)
        torch.ones(1000, 1000).sum()
        def work():
            print(torch.ones(1000, 1000, device="cuda").sum().item())
        child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        child.start()
        child.join(60)
    """
    assert output(gputwin("run", script(tmp_path, program))) == "1000000.0"

"""`torch.compile` runs Inductor's own CUDA code."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import gputwin, output, reported, script
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from gputwin._runtime.runtime import RUNTIME

pytest.importorskip("triton", reason="the CPU wheel has no Triton")


@pytest.fixture(autouse=True)
def _forget_compilations():
    yield
    torch._dynamo.reset()


def growth(function, *arguments):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*arguments)
    return torch.cuda.max_memory_allocated() - before


def test_a_fused_chain_allocates_its_result_alone_for_any_length():
    def chain(x):
        return (x.sin() * x.cos() + x.exp()).tanh()

    compiled = torch.compile(chain, dynamic=True)
    for length in 1280, 77 * 128:
        x = torch.randn(length, device="cuda")
        torch.testing.assert_close(compiled(x), chain(x))
        assert (growth(compiled, x), growth(chain, x)) == (x.nbytes, 3 * x.nbytes)


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune-no-cudagraphs"])
def test_a_compiled_model_and_optimizer_learn_as_eager_ones_do(mode):
    layers = nn.Embedding(50, 32), nn.TransformerEncoderLayer(32, 2, 64, 0.0), nn.Linear(32, 50)
    model, tokens = nn.Sequential(*layers).cuda(), torch.randint(50, (8, 4), device="cuda")
    twin = copy.deepcopy(model)
    for module, wrap in (model, lambda f, **_: f), (twin, torch.compile):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
        forward, step = wrap(module, mode=mode), wrap(optimizer.step)
        for _ in range(4):
            F.cross_entropy(forward(tokens).flatten(0, 1), tokens.flatten()).backward()
            step(), optimizer.zero_grad()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=1e-3, atol=1e-4)
    caveats = [text for text, _ in RUNTIME.record._caveats]
    assert any("max-autotune picked without timing" in c for c in caveats) == ("max" in mode)


def test_a_triton_template_multiplies_where_cublas_is_ruled_out():
    a, b = torch.randn(2, 48, 48, device="cuda", dtype=torch.half)
    options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    got = torch.compile(lambda a, b: (a @ b).relu(), options=options)(a, b)
    torch.testing.assert_close(got, (a @ b).relu())


def test_dropout_keeps_its_share_and_its_mask_for_the_backward_pass():
    x = torch.ones(1 << 14, device="cuda", requires_grad=True)
    (y := torch.compile(lambda x: F.dropout(x, 0.25))(x)).sum().backward()
    assert torch.equal(y, x.grad) and abs((y == 0).float().mean() - 0.25) < 0.02


def test_an_index_out_of_range_is_a_device_side_assert(capfd):
    table, index = torch.ones(4, device="cuda"), torch.tensor([1, 9], device="cuda")
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        torch.compile(lambda table, index: table[index] + 1)(table, index)
    assert "index out of bounds" in capfd.readouterr().err


def test_flex_attention_matches_causal_attention_forward_and_backward():
    inputs = [torch.randn(1, 2, 200, 16, device="cuda").half().requires_grad_() for _ in range(3)]
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 200, 200)
    got = torch.compile(flex_attention)(*inputs, block_mask=mask)
    want = F.scaled_dot_product_attention(*inputs, is_causal=True)
    gradients = [torch.autograd.grad(out.square().sum(), inputs) for out in (got, want)]
    torch.testing.assert_close([got, *gradients[0]], [want, *gradients[1]], rtol=0.02, atol=0.02)


def test_graph_trees_branch_after_a_replay_and_refuse_an_overwritten_result():
    first, *others = (
        torch.compile(f, mode="reduce-overhead")
        for f in (lambda x: x + 1, lambda x: x * 2, lambda x: x.repeat(300) - 1)
    )
    x = torch.ones(4, device="cuda")
    for branch in 0, 0, 0, 1, 1, 1, 0:
        torch.compiler.cudagraph_mark_step_begin()
        middle = first(x)
        assert (others[branch](middle).unique().item(), middle.sum().item()) == ([4, 1][branch], 8)
    results = []
    for _ in range(2):
        torch.compiler.cudagraph_mark_step_begin()
        results.append(first(x.double()))
    with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
        results[0].sum()


def test_the_cpp_wrapper_is_refused():
    with pytest.raises(
        Exception, match=r"does not support AOTInductor or Inductor's C\+\+ wrapper"
    ):
        torch.compile(torch.sin, options={"cpp_wrapper": True})(torch.ones(1, device="cuda"))


TRAINING = """
    import sys, torch

    layers = [torch.nn.Linear(512, 512), torch.nn.GELU(), torch.nn.LayerNorm(512)]
    model = torch.compile(torch.nn.Sequential(*layers).cuda(), mode="reduce-overhead")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        model(torch.randn(1024, 512, device="cuda")).square().mean().backward()
        torch.compile(optimizer.step)(), model.zero_grad()
    print(torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())
"""


def test_a_dry_run_allocates_as_a_computed_one_and_the_users_caches_stay_empty(tmp_path):
    env = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), tmp_path / "cache")
    done, report = reported(tmp_path, TRAINING, "--dry", env=env)
    assert output(done) == output(gputwin("run", script(tmp_path, TRAINING), env=env))
    assert not (tmp_path / "cache").exists() and not report["discarded"]
    files = {line["location"]["file"] for line in report["devices"][0]["peak"]["lines"]}
    assert files == {str(tmp_path / "program.py")}

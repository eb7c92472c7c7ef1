"""FlashAttention 2's interface. The sizes of temporaries are those in its `flash_api.cpp`."""

import importlib
import importlib.metadata
import importlib.util
import itertools
import math
import sys

import flash_attn
import pytest
import torch
from flash_attn import bert_padding
from flash_attn.layers import rotary
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from support import reported, script

from gputwin._pytorch.flash_attn_stand_in import stand_in_is_imported

HALF = {"device": "cuda", "dtype": torch.float16}
without_the_package = pytest.mark.skipif(
    not stand_in_is_imported(), reason="flash_attn is installed"
)
SLOPES = [0.5, 0.25, 0.125, 0.0625]


def random(*shape):
    return torch.randn(shape, **HALF, requires_grad=True)


def integers(*values):
    return torch.tensor(values, device="cuda", dtype=torch.int32)


def close(got, want):
    torch.testing.assert_close(got.float(), want.float(), atol=6e-3, rtol=6e-3)


def same_with_gradients(got, want, inputs):
    close(got, want)
    grad = torch.randn_like(got)
    pairs = torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, inputs, grad)
    for pair in zip(*pairs, strict=True):
        close(*pair)


def attention(q, k, v, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None):
    """By the definition, for one sequence."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) / math.sqrt(q.shape[-1])
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    ahead = (torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]).cuda()
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    seen = (ahead >= -left) & (ahead <= (0 if causal else right))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -1e9).softmax(-1) * seen, v)


def batched(q, k, v, **options):
    return torch.stack([attention(*row, **options) for row in zip(q, k, v, strict=True)])


@pytest.mark.parametrize("lengths", [(9, 9), (1, 7), (4, 11), (11, 4)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window_size": (2, 1)},
        {"window_size": (3, 3), "causal": True},
        {"softcap": 1.5, "causal": True},
        {"alibi_slopes": SLOPES},
        {"alibi_slopes": SLOPES, "causal": True, "softcap": 2.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_attention_and_its_gradients_follow_the_definition(lengths, options):
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.tensor(SLOPES, device="cuda")}
    inputs = random(2, lengths[0], 4, 12), *(random(2, lengths[1], 2, 12) for _ in "kv")
    got = flash_attn.flash_attn_func(*inputs, **options)
    same_with_gradients(got, batched(*inputs, **options), inputs)


def test_packed_inputs_give_what_separate_ones_do():
    q, kv, qkv = random(2, 5, 4, 8), random(2, 7, 2, 2, 8), random(2, 5, 3, 4, 8)
    got = flash_attn.flash_attn_kvpacked_func(q, kv, causal=True)
    same_with_gradients(got, batched(q, *kv.unbind(2), causal=True), (q, kv))
    same_with_gradients(flash_attn.flash_attn_qkvpacked_func(qkv), batched(*qkv.unbind(2)), qkv)


def test_sequences_end_to_end_do_not_see_each_other():
    q, kv, qkv = random(9, 4, 8), random(12, 2, 2, 8), random(9, 3, 4, 8)
    rows, columns = [3, 0, 5, 1], [6, 2, 4, 0]
    starts, key_starts = (integers(0, *itertools.accumulate(n)) for n in (rows, columns))

    def separately(q, k, v, columns):
        parts = zip(q.split(rows), k.split(columns), v.split(columns), strict=True)
        return torch.cat([attention(*part, causal=True) for part in parts])

    layout = starts, key_starts, 5, 6
    for got in (
        flash_attn.flash_attn_varlen_func(q, *kv.unbind(1), *layout, causal=True),
        flash_attn.flash_attn_varlen_kvpacked_func(q, kv, *layout, causal=True),
    ):
        same_with_gradients(got, separately(q, *kv.unbind(1), columns), (q, kv))
    got = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 5, causal=True)
    same_with_gradients(got, separately(*qkv.unbind(1), rows), qkv)


def test_dropout_follows_the_seed_and_drops_the_same_weights_backwards():
    q, k = random(1, 32, 1, 32), random(1, 32, 1, 32)
    v = torch.eye(32, **HALF)[None, :, None].requires_grad_()  # The result is then the weights.
    torch.manual_seed(1)
    first, second = (flash_attn.flash_attn_func(q, k, v, 0.25) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(flash_attn.flash_attn_func(q, k, v, 0.25), first)
    assert not torch.equal(first, second)
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    same_with_gradients(first, batched(q, k, v) * (first != 0) / 0.75, (q, k))


@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_a_backward_pass_over_some_of_the_keys_uses_the_sums_of_all(softcap):
    """Ring attention relies on that."""
    interface = flash_attn.flash_attn_interface
    q, k, v = (random(1, 6, 2, 8) for _ in "qkv")
    out, sums, _ = flash_attn.flash_attn_func(q, k, v, softcap=softcap, return_attn_probs=True)
    (want,) = torch.autograd.grad(out, k, grad := torch.randn_like(out))
    with torch.no_grad():
        some = q, k[:, :2], v[:, :2]
        grads, options = [torch.empty_like(x) for x in some], (0.0, 8**-0.5, False, -1, -1, softcap)
        interface._flash_attn_backward(grad, *some, out, sums, *grads, *options, None, False)
    close(grads[1], want[:, :2])


def turned(x, angles, first):
    """Rotary embedding of interleaved pairs, as a product of complex numbers."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    own = angles[first : first + x.shape[-3], None]
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(own), own)).flatten(-2)


@pytest.mark.parametrize("paged", [False, True])
@torch.no_grad()
def test_a_cache_gets_the_new_keys_and_is_attended_to(paged):
    lengths, angles = [255, 3], torch.rand(512, 8, device="cuda")
    caches = [random(2, 512, 2, 16) for _ in "kv"]
    q, k, v = random(2, 2, 4, 16), random(2, 2, 2, 16), random(2, 2, 2, 16)
    want = []
    for index, (row, length) in enumerate(zip((1, 0), lengths, strict=True)):
        new = turned(k[index], angles, length), v[index]
        whole = [torch.cat([c[row, :length], x]) for c, x in zip(caches, new, strict=True)]
        want.append(attention(turned(q[index], angles, length), *whole, causal=True))
    where = (
        {"block_table": integers([2, 3], [0, 1])} if paged else {"cache_batch_idx": integers(1, 0)}
    )
    given = [cache.view(4, 256, 2, 16) if paged else cache for cache in caches]
    tables = angles.cos().half(), angles.sin().half()
    got = flash_attn.flash_attn_with_kvcache(
        q, *given, k, v, *tables, integers(*lengths), causal=True, **where
    )
    close(got, torch.stack(want))
    assert torch.equal(caches[1][1, 255:257], v[0])


@torch.no_grad()
def test_a_graph_replays_decoding_with_the_lengths_of_the_moment():
    q, k, v, lengths = random(1, 1, 4, 8), random(1, 9, 2, 8), random(1, 9, 2, 8), integers(2)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths)
    lengths.fill_(6)
    graph.replay()
    close(out, batched(q, k[:, :6], v[:, :6]))
    with pytest.raises(RuntimeError, match="from position 0 to 10 of 9"):
        flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=10)


def requested(call):
    """Its result, and all that it allocates. A peak would depend on when earlier garbage goes."""
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    result = call()
    return result, torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before


@pytest.mark.parametrize("deterministic, copies", [(False, 1), (True, 17)])  # 132 processors / 8
def test_the_backward_pass_has_float32_accumulators_and_ungrouped_gradients(deterministic, copies):
    q, k, v = random(2, 100, 4, 40), random(2, 100, 2, 40), random(2, 100, 2, 40)
    out, total = requested(lambda: flash_attn.flash_attn_func(q, k, v, deterministic=deterministic))
    assert total == q.nbytes + 4 * 2 * 4 * 100 + 16
    _, total = requested(lambda: torch.autograd.grad(out, (q, k, v), q))
    rows = 4 * 2 * 4 * 128
    assert total == q.nbytes + 2 * k.nbytes + rows + copies * rows * 64 + 2 * q.nbytes


def test_each_packed_sequence_adds_128_rows_to_the_accumulator():
    qkv, starts, grad = random(30, 3, 2, 32), integers(0, 10, 20, 30), random(30, 2, 32)
    out = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, starts, 10)
    _, total = requested(lambda: torch.autograd.grad(out, qkv, grad))
    assert total == qkv.nbytes + 4 * 2 * (30 + 3 * 128) * (1 + 32)


def test_decoding_splits_long_keys_and_keeps_the_partial_results():
    q, cache = random(1, 1, 4, 64), random(1, 1024, 2, 64)
    _, total = requested(lambda: flash_attn.flash_attn_with_kvcache(q, cache, cache))
    assert total == q.nbytes + 4 * 4 + 4 * (4 * 4) * (1 + 64)  # Four splits of 256 keys.


def test_what_the_library_refuses_is_refused(capability):
    x, starts = random(1, 4, 4, 8), integers(0, 4)
    attend, varlen = flash_attn.flash_attn_func, flash_attn.flash_attn_varlen_func
    for message, call in {
        "only support fp16 and bf16": lambda: attend(*[x.float()] * 3),
        "query and key must have the same dtype": lambda: attend(x, x.bfloat16(), x),
        "v must be on CUDA": lambda: attend(x, x, x.cpu()),
        "head dimension at most 256": lambda: attend(*[random(1, 1, 1, 264)] * 3),
        "must divide number of heads": lambda: attend(x, x[:, :, :3], x[:, :, :3]),
        r"v must have shape \(batch_size, seqlen_k": lambda: attend(x, x, x[:, :2]),
        "Softcapping does not support dropout": lambda: attend(x, x, x, 0.1, softcap=1.0),
        "ALiBi slopes must have dtype fp32": lambda: attend(x, x, x, alibi_slopes=x[0, 0, 0, :4]),
        "cu_seqlens_q must have dtype int32": lambda: varlen(
            *[x[0]] * 3, starts.long(), starts, 4, 4
        ),
        "divisible by 256": lambda: flash_attn.flash_attn_with_kvcache(
            x, x, x, block_table=starts[None]
        ),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    capability(7, 5)
    with pytest.raises(RuntimeError, match="only supports Ampere GPUs or newer"):
        attend(x, x, x)


def test_a_kernel_on_another_stream_is_checked_for_races(found):
    x = random(1, 4, 1, 8)
    with torch.cuda.stream(torch.cuda.Stream()):
        flash_attn.flash_attn_func(x, x, x)
    torch.cuda.synchronize()
    assert [kind for kind, *_ in found()] == ["stream-race"]


def test_attention_is_traced_whole_by_the_compiler():
    starts = integers(0, 2, 5)

    def attend(qkv):
        packed = flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], starts, 3)
        return flash_attn.flash_attn_func(*qkv.unbind(2), causal=True) + packed

    qkv, compiled = (
        random(1, 5, 3, 2, 8),
        torch.compile(attend, backend="aot_eager", fullgraph=True),
    )
    same_with_gradients(compiled(qkv), attend(qkv), qkv)


def test_padding_is_removed_and_put_back():
    x, mask = random(2, 4, 3), integers([1, 1, 0, 0], [0, 1, 1, 1])
    tokens, indices, starts, longest, used = bert_padding.unpad_input(x, mask)
    assert (starts.tolist(), longest, used.tolist()) == ([0, 2, 5], 3, [2, 3])
    same_with_gradients(bert_padding.pad_input(tokens, indices, 2, 4), x * mask[..., None], x)
    lengths = integers([1, 2, 0, 0], [4, 0, 0, 0])
    _, indices, starts, _ = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), starts.tolist()) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7])


def test_rotary_embedding_turns_queries_and_keys_but_not_values():
    qkv, embedding = random(2, 5, 3, 2, 8), rotary.RotaryEmbedding(8, 100, True, device="cuda")
    angles = torch.arange(9.0).outer(100 ** -(torch.arange(4) / 4)).cuda()
    q, k, v = qkv.unbind(2)
    want = torch.stack([turned(q, angles, 3), turned(k, angles, 3), v], 2)
    same_with_gradients(embedding(qkv * 1, seqlen_offset=3) * 1, want, qkv)
    got = rotary.apply_rotary_emb(q, angles.cos(), angles.sin(), True, False, integers(0, 2))
    want = torch.stack([turned(q[0], angles, 0), turned(q[1], angles, 2)])
    same_with_gradients(got, want, qkv)


def test_cross_entropy_equals_pytorchs_and_makes_no_copy_of_the_logits():
    logits, labels = random(4, 1000), torch.tensor([3, -100, 999, 0], device="cuda")
    loss = CrossEntropyLoss(reduction="none", label_smoothing=0.1, lse_square_scale=0.01)
    got, total = requested(lambda: loss(logits, labels))
    assert total == 3 * 4 * 4
    want = torch.nn.functional.cross_entropy(
        logits.float(), labels, reduction="none", label_smoothing=0.1
    )
    want = want + 0.01 * logits.float().logsumexp(1).square() * (labels >= 0)
    same_with_gradients(got, want, logits)


@without_the_package
def test_the_stand_in_can_be_hidden(monkeypatch):
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    monkeypatch.setenv("GPUTWIN_FLASH_ATTN", "0")
    monkeypatch.delitem(sys.modules, "flash_attn")
    assert importlib.util.find_spec("flash_attn") is None
    assert not list(importlib.metadata.distributions(name="flash_attn"))


def test_an_installed_package_is_used_but_not_its_compiled_module(tmp_path, monkeypatch):
    script(tmp_path, "from flash_attn_2_cuda import fwd\n__version__ = '2.6.3'", "flash_attn.py")
    script(tmp_path, "raise ImportError('libcuda.so.1')", "flash_attn_2_cuda.py")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn")
    installed, x = importlib.import_module("flash_attn"), random(1, 4, 1, 8)
    arguments = x, x, x, None, None, 0.0, 8**-0.5, False, -1, -1, 0.0, False, None
    with pytest.raises(NotImplementedError, match=r"2\.7 or later, and this is 2\.6\.3"):
        installed.fwd(*arguments)
    installed.__version__ = "2.7.4"
    close(installed.fwd(*arguments)[0], batched(x, x, x))


@without_the_package
def test_a_dry_run_that_only_probes_for_the_package_is_told_of_the_stand_in(tmp_path):
    code = """\
        import importlib.util
        assert importlib.util.find_spec("flash_attn")
        import flash_attn, torch
        qkv = torch.randn(8, 65536, 3, 32, 128, device="cuda", dtype=torch.bfloat16)
        flash_attn.flash_attn_qkvpacked_func(qkv, causal=True)
        assert not importlib.util.find_spec("flash_attn.ops.fused_dense")
    """
    done, report = reported(tmp_path, code, "--dry")
    assert done.returncode == 0, done.stderr
    assert report["devices"][0]["peak_allocated"] == (16 << 30) + (64 << 20) + 512
    caveats = "\n".join(report["caveats"])
    assert "program.py:5 on gputwin stood in" in caveats
    assert "program.py:6, the program looked for flash_attn.ops.fused_dense" in caveats


def test_a_longest_key_sequence_that_is_given_too_short_is_a_caveat(tmp_path):
    code = """
        import flash_attn, torch
        x = torch.randn(300, 1, 8, device="cuda", dtype=torch.half, requires_grad=True)
        starts = torch.tensor([0, 300], device="cuda", dtype=torch.int32)
        flash_attn.flash_attn_varlen_func(x, x, x, starts, starts, 300, 16).sum().backward()
    """
    assert "max_seqlen_k=16 with a sequence of 300" in str(reported(tmp_path, code)[1]["caveats"])

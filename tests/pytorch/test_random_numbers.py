"""Each random kernel, against numbers from real GPUs and against a thread-by-thread model."""

import dataclasses
import functools
import hashlib
import itertools
import json
import math

import pytest
import torch
import torch.nn.functional as F
from support import DATA, fact, gputwin, output, script
from torch.utils.checkpoint import checkpoint

from gputwin._drivers.virtual.card_names import find_card
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.sampling import integers, launches, multinomial
from gputwin._runtime.runtime import RUNTIME
from probes.draws import offset_after

SEED, OFFSET = 2**40 + 7, 2**34 - 4  # The counter's lower word overflows at the second call.
THREADS = 1024
SIZE = 5 * THREADS + 24
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PUBLISHED = json.loads((DATA / "hardware/random_numbers.json").read_text())


@pytest.fixture
def pretend(monkeypatch):
    def change(name, value):
        monkeypatch.setattr(BRIDGE, name, value)
        native.invalidate_targets()

    yield change
    native.invalidate_targets()


@pytest.fixture
def small_card(pretend):
    pretend("planned_card", BRIDGE.card._replace(multiprocessors=1, capability=(7, 5)))
    restart()


def restart():
    torch.cuda.default_generators[0].manual_seed(SEED).set_offset(OFFSET)


def moved():
    return torch.cuda.default_generators[0].get_offset() - OFFSET


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="cuda")


def caveats():
    return [text for text, _ in RUNTIME.record._caveats]


@functools.cache
def curand4(thread, call):
    counter = OFFSET // 4 + call
    a, b, c, d = counter % 2**32, counter >> 32, thread, 0
    for n in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, c = right >> 32 ^ b ^ (SEED + n * 0x9E3779B9), left >> 32 ^ d
        c ^= (SEED >> 32) + n * 0xBB67AE85
        a, b, c, d = (word % 2**32 for word in (a, right, c, left))
    return a, b, c, d


def by_grid(values, width, size=SIZE, first_call=0):
    """`values` gives a thread's `width` values from the words of one call."""
    threads = min(THREADS, -(-size // 256) * 256)
    places = ((i % threads, *divmod(i // threads, width)) for i in range(size))
    return [values(curand4(thread, first_call + call))[k] for thread, call, k in places]


def unit(words):
    return torch.tensor(words, dtype=torch.float64).float() * 2**-32 + 2**-33


def unit_pair(words):
    return [(low ^ high << 21) * 2**-53 + 2**-54 for low, high in (words[:2], words[2:])]


def wide_pair(words):
    return [high << 32 | low for high, low in (words[:2], words[2:])]


@functools.cache
def units(dtype):
    if dtype == torch.float64:
        return torch.tensor(by_grid(unit_pair, 2), dtype=dtype)
    return unit(by_grid(tuple, 4)).double()


@functools.cache
def normals(dtype):
    def box_muller(u, v):
        return [math.sqrt(-2 * math.log(u)) * f(2 * math.pi * v) for f in (math.sin, math.cos)]

    def four(words):
        a, b, c, d = unit(words).tolist()
        return box_muller(a, b) + box_muller(c, d)

    if dtype == torch.float64:
        return torch.tensor(by_grid(lambda words: box_muller(*unit_pair(words)), 2), dtype=dtype)
    return torch.tensor(by_grid(functools.cache(four), 4), dtype=torch.float64)


def assert_near(actual, expected, absolute=0.0):
    """To a few units in the last place of the type that CUDA computes in, then rounded."""
    wide = actual.dtype == torch.float64
    relative = max(torch.finfo(actual.dtype).eps, 1e-13 if wide else 1e-5)
    absolute *= 1e-9 if wide else 1
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=relative, atol=absolute)


@pytest.mark.parametrize("case", PUBLISHED, ids=lambda case: f"{case['gpu']} {case['code']}")
def test_a_seed_gives_what_people_got_on_real_gpus(case, pretend):
    pretend("planned_card", find_card(case["gpu"]))
    torch.manual_seed(case["seed"])
    result = eval(case["code"], {"torch": torch, "F": F, "C": {"device": "cuda"}})
    if "sha256" in case:
        assert hashlib.sha256(bytes(result.tolist())).hexdigest() == case["sha256"]
    else:
        assert result.tolist() == pytest.approx(case["printed"], abs=5.1e-5)
    assert not caveats()


@pytest.mark.filterwarnings("ignore")
def test_offsets_and_errors_are_cudas():
    offsets = fact("random_offsets.json", str(BRIDGE.profile))
    offsets = {line: offset for line, offset in offsets.items() if not line.startswith("huge")}
    cpu_state = torch.get_rng_state()
    assert {line: offset_after(line) for line in offsets} == offsets
    assert torch.equal(torch.get_rng_state(), cpu_state)


def test_a_dry_run_moves_the_offset_as_far_for_what_it_skips(tmp_path):
    offsets = fact("random_offsets.json", str(BRIDGE.profile))
    code = f"""
        import json, sys
        sys.path.append({str(DATA.parents[1])!r})
        from probes.draws import offset_after
        print(json.dumps({{line: offset_after(line) for line in {list(offsets)}}}))
    """
    done = gputwin("run", "--dry", "--gpu", "h100", script(tmp_path, code))
    assert json.loads(output(done)) == offsets


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_real_distributions_follow_the_grid_of_threads(dtype, small_card):
    def drawn(method, *parameters):
        restart()
        return getattr(empty(SIZE, dtype=dtype), method)(*parameters)

    u, z = units(dtype), normals(dtype)
    expected = (u * 4 - 1).to(torch.promote_types(dtype, torch.float32)).to(dtype)
    assert torch.equal(drawn("uniform_", -1, 3).cpu(), expected.masked_fill(expected == 3, -1))
    assert moved() == (12 if dtype == torch.float64 else 8)
    assert torch.equal(drawn("bernoulli_", 0.25).cpu(), (u < 0.25).to(dtype))
    assert_near(drawn("normal_", 1, 2), z * 2 + 1, 1e-5)
    assert_near(drawn("log_normal_", 1, 0.5), (z / 2 + 1).exp())
    assert_near(drawn("geometric_", 0.25), (u.log() / math.log(0.75)).ceil())
    tame = (u - 0.5).abs() < 0.49  # Beyond, the tangent magnifies the rounding of its angle.
    assert_near(drawn("cauchy_", 1, 2).cpu()[tame], 1 + 2 * (math.pi * (u[tame] - 0.5)).tan(), 1e-5)


@pytest.mark.parametrize("fine", [False, True])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_newer_releases_take_the_exponential_from_the_other_end(dtype, fine, small_card, pretend):
    kernels = BRIDGE.profile.kernels._replace(exponential_has_fine_tails=fine)
    pretend("profile", dataclasses.replace(BRIDGE.profile, kernels=kernels))
    u = units(dtype)
    if fine and dtype != torch.float64:
        u = 1 - (torch.tensor(by_grid(tuple, 4), dtype=torch.float64) + 0.5) * 2**-32
    assert_near(empty(SIZE, dtype=dtype).exponential_(2), -u.log() / 2, 1e-7)


@pytest.mark.filterwarnings("ignore:.*out of bounds")
@pytest.mark.parametrize(
    ("dtype", "ends", "width", "span", "start"),
    [
        (torch.bool, (), 4, 2, 0),
        (torch.int8, (), 4, 128, 0),
        (torch.int32, (), 4, 2**31, 0),
        (torch.int64, (), 2, 2**63, 0),
        (torch.float16, (), 4, 2049, 0),
        (torch.float64, (), 2, 2**53 + 1, 0),
        (torch.int16, (-5, 7), 4, 12, -5),
        (torch.uint8, (200, None), 4, 56, 200),
        (torch.int64, (2**28 - 1,), 4, 2**28 - 1, 0),
        (torch.uint32, (2**32,), 2, 2**32, 0),
        (torch.bfloat16, (-1027, 1024), 4, 1020 + 1027, -1027),
        (torch.bfloat16, (1025, 2000), 4, 1992 - 1032, 1032),
    ],
    ids=str,
)
def test_integers_are_remainders_of_one_word_or_two(dtype, ends, width, span, start, small_card):
    words = by_grid(wide_pair if width == 2 else tuple, width)
    expected = torch.tensor([word % span + start for word in words]).to(dtype)
    assert empty(SIZE, dtype=dtype).random_(*ends).tolist() == expected.tolist()


def test_the_full_range_of_integers_takes_two_words_as_they_are(small_card):
    drawn = empty(SIZE, dtype=torch.int64).random_(-(2**63), None)
    assert [value % 2**64 for value in drawn.tolist()] == by_grid(wide_pair, 2)


def test_a_tensor_is_filled_in_the_order_of_its_memory_and_its_gaps_are_kept(small_card):
    flat = empty(SIZE).normal_()
    whole = empty(8, SIZE // 8, 2).zero_()
    restart()
    whole[..., 1].t().normal_()
    assert torch.equal(whole[..., 1].flatten(), flat) and not whole[..., 0].any()
    restart()
    pairs = torch.view_as_real(torch.randn(SIZE // 2, dtype=torch.complex64, device="cuda"))
    torch.testing.assert_close(pairs.flatten(), flat / 2**0.5)


def test_a_tensor_that_32_bits_cannot_address_is_filled_in_halves(small_card, monkeypatch):
    monkeypatch.setattr(launches, "INT_MAX", 1000)
    halves = by_grid(tuple, 4, 150, first_call=1) + by_grid(tuple, 4, 151, first_call=2)
    assert torch.equal(empty(301).uniform_().cpu(), unit(halves)) and moved() == 12


def test_the_hosts_threads_change_no_number():
    def drawn(threads):
        torch.set_num_threads(threads)
        restart()
        x = empty(300_000).normal_().requires_grad_()
        return torch.autograd.grad(F.dropout(x), x, x.detach())[0]

    threads = torch.get_num_threads()
    try:
        assert torch.equal(drawn(1), drawn(3))
    finally:
        torch.set_num_threads(threads)


def test_tensors_of_means_and_deviations_shift_and_scale_one_draw(small_card):
    mean, std = torch.arange(8.0, device="cuda")[:, None], empty(SIZE // 8).fill_(3)
    z = normals(torch.float32).view(8, -1)
    assert_near(torch.normal(mean, std), z * 3 + mean.cpu(), 1e-5)
    assert moved() == 8
    restart()
    assert_near(torch.normal(2, std.expand(8, -1), out=empty(0)), z * 3 + 2, 1e-5)
    restart()
    assert_near(torch.normal(mean.expand(z.shape), 3), z * 3 + mean.cpu(), 1e-5)
    with pytest.raises(RuntimeError, match="all elements of std >= 0"):
        torch.normal(mean, -std)


def test_a_tensor_of_probabilities_gives_each_thread_four_neighbours(small_card):
    u = unit([curand4(i // 4, 0)[i % 4] for i in range(SIZE)])
    p = torch.linspace(0, 1, SIZE).view(8, -1)
    for out, given, expected in [
        (empty(8, SIZE // 8, dtype=torch.bool), p.cuda(), u.view(8, -1) <= p),
        (empty(8, SIZE // 8).t(), p.cuda().t(), (u.view(8, -1) <= p).t()),
        (empty(8, SIZE // 8).t(), p.t().contiguous(), u.view(-1, 8) <= p.t()),
        (empty(8, SIZE // 8, dtype=torch.float64), p[4].half(), u.view(8, -1) <= p[4].half()),
    ]:
        restart()
        assert torch.equal(out.bernoulli_(given).cpu().bool(), expected)
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        (p + 0.5).cuda().bernoulli()


def kept_by_vectors(vector, size):
    if vector == 1:
        return unit(by_grid(tuple, 4, size)) < 0.75
    calls, words = -(-vector // 4), []
    for index in range(size // vector):
        turn, thread = divmod(index, THREADS)
        drawn = sum((curand4(thread, turn * calls + call) for call in range(calls)), ())
        words += drawn[:vector]
    return unit(words) < 0.75


@pytest.mark.parametrize(
    ("dtype", "start", "size", "vector"),
    [
        (torch.float32, 0, SIZE, 4),
        (torch.float32, 2, SIZE, 2),
        (torch.float32, 1, SIZE, 1),
        (torch.float32, 0, SIZE + 1, 1),
        (torch.float64, 0, SIZE, 2),
        (torch.float16, 0, 2 * SIZE, 8),
        (torch.bfloat16, 0, SIZE + 4, 4),
    ],
    ids=str,
)
def test_dropouts_vectors_depend_on_dtype_size_and_address(dtype, start, size, vector, small_card):
    x = torch.linspace(-9, 9, start + size).to("cuda", dtype)[start:].requires_grad_()
    y, mask = torch.native_dropout(x, 0.25, True)
    assert torch.equal(mask.cpu(), kept_by_vectors(vector, size))
    expected = x.detach().cpu() * mask.cpu() * (1 / 0.75)
    assert torch.equal(y.cpu(), expected)
    assert torch.equal(torch.autograd.grad(y, x, x.detach())[0].cpu(), expected)


def test_dropout_follows_memory_if_it_has_vectors_and_else_the_dimensions(small_card):
    for x, expected in [
        (empty(6, 10).t(), kept_by_vectors(4, 60).view(6, 10).t()),
        (empty(5, 7).t(), kept_by_vectors(1, 35).view(7, 5)),
        (empty(6, 20)[:, ::2].t(), kept_by_vectors(1, 60).view(10, 6)),
        (empty(10).expand(6, 10), kept_by_vectors(1, 60).view(6, 10)),
    ]:
        x.untyped_storage().fill_(1)
        restart()
        y, mask = torch._fused_dropout(x, 0.75)
        assert torch.equal(mask.cpu(), expected.byte()) and torch.equal(y, x * mask * (1 / 0.75))
        assert y.stride() == mask.stride() == torch.empty_like(x).stride()
        gradient = torch.ops.aten.native_dropout_backward(x, mask.bool(), 1 / 0.75)
        assert torch.equal(gradient, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rrelu_draws_a_slope_for_every_element(dtype, small_card):
    x = torch.linspace(-1, 1, SIZE, dtype=dtype, device="cuda").requires_grad_()
    y = F.rrelu(x, 0.1, 0.3, training=True)
    slopes = torch.where(x.cpu() <= 0, units(dtype) * 0.2 + 0.1, 1)
    assert_near(y, x.cpu() * slopes)
    assert_near(torch.autograd.grad(y.sum(), x)[0], slopes)


@pytest.mark.parametrize(("n", "bits"), [(1, 3), (1000, 23), (300, 5), (300, 32), (300, 33)])
def test_randperm_sorts_random_keys_and_shuffles_their_ties(n, bits, small_card, monkeypatch):
    if n == 300:
        monkeypatch.setattr(integers, "_key_bits", lambda n: bits)
    size = 32 if bits <= 32 else 64
    keys = [word % (2**size - 1) - 2 ** (size - 1) for word in by_grid(wide_pair, 2, n)]
    keys = keys if bits == size else [key % 2**bits for key in keys]
    expected = []
    for _, run in itertools.groupby(sorted(range(n), key=keys.__getitem__), keys.__getitem__):
        tied = list(run)
        for drawn, last in enumerate(range(len(tied) - 1, 0, -1)):
            other = curand4(len(expected), 1 + drawn // 4)[drawn % 4] % (last + 1)
            tied[last], tied[other] = tied[other], tied[last]
        expected += tied
    assert torch.randperm(n, dtype=torch.int32, device="cuda").tolist() == expected


def test_multinomial_divides_the_weights_by_exponential_noise(small_card):
    weights = torch.linspace(0, 1, SIZE, device="cuda").view(-1, 8).t()
    scores = weights / torch.empty_like(weights).exponential_()
    for count, replacement in (1, True), (5, False):
        restart()
        assert torch.equal(weights.multinomial(count, replacement), scores.topk(count).indices)


def test_multinomial_with_replacement_has_a_thread_for_each_sample(small_card, monkeypatch):
    monkeypatch.setattr(multinomial, "LARGEST_GRID_YZ", 2)
    weights = torch.tensor([0.0, 2, 0, 4, 2, 0], device="cuda")
    words = [[curand4(row % 2 * 256 + n, row // 2)[0] for n in range(130)] for row in range(3)]
    expected = 1 + 2 * (unit(words) > 0.25) + (unit(words) > 0.75)
    assert torch.equal(weights.expand(3, 6).multinomial(130, True).cpu(), expected)
    assert moved() == 8 and not caveats()
    weights.half().multinomial(2, True)
    assert "half-precision weights" in caveats()[0]


@pytest.mark.parametrize("weights", [[0.0, 0.0], [1.0, -1.0], [1.0, math.nan], [1.0, math.inf]])
def test_multinomial_asserts_on_the_device_that_its_weights_are_valid(weights):
    with pytest.raises(torch.AcceleratorError, match="device-side assert"):
        torch.tensor(weights, device="cuda").multinomial(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant, small_card):
    def layer(x):
        return F.dropout(F.dropout(x).sin() + torch.randn_like(x))

    def step(function):
        restart()
        x = torch.ones(SIZE, device="cuda", requires_grad=True)
        function(x).square().sum().backward()
        return x.grad.tolist(), moved()

    assert step(layer) == step(lambda x: checkpoint(layer, x, use_reentrant=reentrant))


def test_numbers_that_are_not_the_gpus_repeat_and_have_a_caveat():
    rates = empty(100).fill_(4)
    draws = [restart() or torch.poisson(rates).tolist() for _ in range(2)]
    assert draws[0] == draws[1] != torch.poisson(rates).tolist()
    assert "aten::poisson at " in caveats()[0] and "test_random_numbers.py:" in caveats()[0]

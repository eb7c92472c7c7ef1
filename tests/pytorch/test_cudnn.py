"""PyTorch's use of cuDNN: its choice among plans, its refusals, and TF32."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from gputwin._cudnn import client
from gputwin._cudnn.questions import Plan, Spaces
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import cudnn_library, recurrent_spaces, tf32
from gputwin._pytorch.ops.conv import plans
from gputwin._runtime.allocator.ledger import OUT_OF_MEMORY
from gputwin._runtime.runtime import RUNTIME

MIB, GIB = 2**20, 2**30
needs_cudnn = pytest.mark.skipif(not client.find_library(), reason="cuDNN is not installed")


def plan(workspace, tensor_cores=False, converts_inputs=False, nondeterministic=False):
    return Plan(workspace, tensor_cores, converts_inputs, nondeterministic)


class Scripted:
    """Stands in for the library."""

    version = None

    def __init__(self):
        self.asked, self.offer = [], lambda question: [plan(0)]

    def plans(self, question):
        self.asked.append(question)
        return self.offer(question)

    def spaces(self, question):
        self.asked.append(question)
        return Spaces(32 * MIB, 16 * MIB * question.training)


def forget():
    plans._candidates.cache_clear()
    plans._note_benchmark.cache_clear()
    plans._CHOSEN.workspaces.clear()
    recurrent_spaces.spaces.cache_clear()
    native.invalidate_targets()


@pytest.fixture
def cudnn(monkeypatch):
    scripted = Scripted()
    monkeypatch.setattr(cudnn_library, "_for_card", lambda card: scripted)
    forget()
    yield scripted
    forget()


@pytest.fixture
def no_cudnn(cudnn, monkeypatch):
    monkeypatch.setattr(cudnn_library, "_for_card", lambda card: None)


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


def requested(action, least=MIB):
    """The sizes of the allocations that it makes, from this size on."""
    torch.cuda.memory._record_memory_history(context=None, clear_history=True)
    try:
        action()
        trace = torch.cuda.memory._snapshot()["device_traces"][0]
    finally:
        torch.cuda.memory._record_memory_history(None)
    return [e["size"] for e in trace if e["action"] == "alloc" and e["size"] >= least]


def convolve():
    return F.conv2d(ones(1, 2, 4, 4), ones(3, 2, 3, 3))


def caveats():
    return "\n".join(text for text, _ in RUNTIME.record._caveats if "cudnn" in text.lower())


def stat(name):
    return torch.cuda.memory_stats()[name]


# The choice of a plan


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({}, 2),
        ({"deterministic": True}, 3),
        ({"allow_tf32": False}, 4),
        ({"deterministic": True, "allow_tf32": False}, 5),
    ],
)
def test_the_first_plan_that_the_settings_allow_is_taken(cudnn, flags, size):
    cudnn.offer = lambda question: [
        plan(MIB, converts_inputs=True),
        plan(2 * MIB, tensor_cores=True, nondeterministic=True),
        plan(3 * MIB, tensor_cores=True),
        plan(4 * MIB, nondeterministic=True),
        plan(5 * MIB),
    ]
    with torch.backends.cudnn.flags(enabled=True, **flags):
        assert requested(convolve) == requested(convolve) == [size * MIB]
    assert len(cudnn.asked) == 1 and not caveats()


def test_a_workspace_that_does_not_fit_gives_way_to_the_next_and_only_the_allocator_knows(cudnn):
    cudnn.offer = lambda question: [plan(9 * GIB), plan(8 * GIB), plan(MIB), plan(0)]
    ooms, reported = stat("num_ooms"), RUNTIME.record.peak(OUT_OF_MEMORY)
    assert requested(convolve) == requested(convolve) == [MIB]
    assert stat("num_ooms") == ooms + 2  # The second call remembers the plan.
    assert RUNTIME.record.peak(OUT_OF_MEMORY) == reported


def test_a_remembered_plan_is_dropped_once_it_no_longer_fits(cudnn, empty_device):
    cudnn.offer = lambda question: [plan(2 * GIB), plan(MIB)]
    assert requested(convolve) == [2 * GIB]
    hog = torch.empty(3 * GIB, dtype=torch.uint8, device="cuda")
    assert requested(convolve) == [MIB]
    del hog
    assert requested(convolve) == [MIB]


def test_if_no_plan_fits_the_error_is_pytorchs_and_the_report_blames_memory(cudnn):
    cudnn.offer = lambda question: [plan(9 * GIB)]
    reported = RUNTIME.record.peak(OUT_OF_MEMORY)
    with pytest.raises(RuntimeError, match="GET was unable to find an engine"):
        convolve()
    assert RUNTIME.record.peak(OUT_OF_MEMORY) == reported + 1


def test_benchmarking_takes_the_largest_workspace_that_is_free_once(cudnn, empty_device):
    cudnn.offer = lambda question: [plan(9 * GIB), plan(MIB), plan(GIB), plan(0)]
    ooms, reserved = stat("num_ooms"), torch.cuda.memory_reserved()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert (requested(convolve), requested(convolve)) == ([GIB, MIB], [MIB])
    assert stat("num_ooms") == ooms and torch.cuda.memory_reserved() < reserved + 32 * MIB
    assert "test_cudnn.py:" in caveats() and "cudnn.benchmark" in caveats()


def test_benchmarking_halves_a_workspace_that_the_allocator_refuses(cudnn, empty_device):
    cudnn.offer = lambda question: [plan(3 * GIB), plan(GIB), plan(MIB)]
    torch.cuda.set_per_process_memory_fraction(0.25)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        assert requested(convolve) == [3 * GIB // 4, MIB]


# What cuDNN is asked


def train(layer, x):
    result = layer.cuda()(x.requires_grad_())
    result = result[0] if isinstance(result, tuple) else result
    result.backward(torch.ones_like(result))


def test_each_direction_has_its_own_workspace(cudnn):
    sizes = {"forward": MIB, "data": 2 * MIB, "filter": 3 * MIB}
    cudnn.offer = lambda question: [plan(sizes[question.direction])]
    for layer, order in (nn.Conv2d, [1, 2, 3]), (nn.ConvTranspose2d, [2, 1, 3]):
        got = requested(lambda: train(layer(2, 3, 3), ones(1, 2, 6, 6)))  # noqa: B023
        assert got == [n * MIB for n in order]


@pytest.mark.parametrize(
    ("layer", "shape", "x", "w", "y"),
    [
        (nn.Conv1d(4, 6, 3, 2), (2, 4, 9), (2, 4, 1, 9), (6, 4, 1, 3), (2, 6, 1, 4)),
        (nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), (2, 4, 5, 5), (6, 2, 3, 3), (2, 6, 3, 3)),
        (nn.Conv3d(1, 2, 2), (1, 1, 3, 3, 3), (1, 1, 3, 3, 3), (2, 1, 2, 2, 2), (1, 2, 2, 2, 2)),
        (
            nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2),
            *((2, 4, 5, 5), (2, 6, 10, 10), (4, 3, 3, 3), (2, 4, 5, 5)),
        ),
    ],
)
def test_all_three_directions_describe_one_convolution(cudnn, layer, shape, x, w, y):
    train(layer, ones(*shape))
    assert sorted(question.direction for question in cudnn.asked) == ["data", "filter", "forward"]
    assert {(question.x, question.w, question.y) for question in cudnn.asked} == {(x, w, y)}


def test_a_depthwise_convolution_goes_to_cudnn_only_in_channels_last(cudnn):
    train(nn.Conv2d(4, 4, 3, groups=4), ones(2, 4, 5, 5))
    assert not cudnn.asked
    train(nn.Conv2d(4, 4, 3, groups=4), ones(2, 5, 5, 4).permute(0, 3, 1, 2))
    assert [question.channels_last for question in cudnn.asked] == [True] * 3


def test_the_question_has_the_programs_own_dtype_and_alignment(cudnn):
    x = ones(34, dtype=torch.half)[2:].view(1, 2, 4, 4)
    F.conv2d(x, ones(3, 2, 3, 3, dtype=torch.half))
    assert [(q.dtype, q.alignments) for q in cudnn.asked] == [("float16", (4, 32, 32))]


def test_without_the_library_the_caveat_names_its_package(no_cudnn):
    assert not requested(convolve)
    assert "not counted" in caveats() and "pip install 'nvidia-cudnn-cu1" in caveats()


@needs_cudnn
@pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights")
def test_the_installed_library_answers_for_each_kind_of_layer():
    for dtype in torch.float64, torch.float32, torch.bfloat16:
        train(nn.Conv1d(8, 8, 3, dtype=dtype), ones(2, 8, 9, dtype=dtype))
        train(nn.ConvTranspose3d(8, 8, 2, groups=2, dtype=dtype), ones(1, 8, 3, 3, 3, dtype=dtype))
        train(nn.LSTM(4, 200, proj_size=3, dtype=dtype), ones(2, 3, 4, dtype=dtype))
    torch.cudnn_convolution_relu(ones(1, 8, 4, 4), ones(8, 8, 3, 3), None, [1], [0], [1], 1)
    assert "not counted" not in caveats()


# Recurrent layers and attention


def test_an_rnn_keeps_its_reserve_space_until_the_backward_pass(cudnn, empty_device):
    gru, x = nn.GRU(4, 200).cuda().half(), ones(3, 2, 4, dtype=torch.half)
    results = []
    assert requested(lambda: results.extend(gru(x))) == [32 * MIB, 16 * MIB]
    held = torch.cuda.memory_allocated()
    assert requested(results[0].sum().backward) == [32 * MIB] * 2
    assert torch.cuda.memory_allocated() < held - 15 * MIB
    assert requested(lambda: gru.eval()(x)) == [32 * MIB]
    assert {question.dtype for question in cudnn.asked} == {"float16"} and not caveats()


def test_an_rnn_refuses_what_cudnns_does():
    lstm, x, state = nn.LSTM(4, 8).cuda(), ones(5, 3, 4), ones(1, 3, 8)
    strided = ones(1, 3, 16)[..., :8]
    for states, text in [
        ((strided, state), "rnn: hx is not contiguous"),
        ((state, strided), "rnn: cx is not contiguous"),
        ((state, state.half()), "input tensor with Float and hidden tensor with Half"),
    ]:
        with pytest.raises(RuntimeError, match=text):
            lstm(x, states)
    with pytest.raises(RuntimeError, match="CUDNN_STATUS_NOT_SUPPORTED"):
        lstm(ones(65536, 1, 4))
    with torch.backends.cudnn.flags(enabled=False):
        assert lstm(x, (strided, strided))[0].shape == (5, 3, 8)


def test_a_convolution_of_int64_is_refused_by_name():
    with pytest.raises(RuntimeError, match="not supported for Long"):
        F.conv2d(ones(1, 1, 2, 2, dtype=torch.long), ones(1, 1, 2, 2, dtype=torch.long))


@pytest.mark.parametrize(("version", "engine"), [((9, 0), 38656), ((8, 6), 99968)])
def test_attentions_backward_pass_has_one_workspace(capability, version, engine):
    """The engine's part is what cuDNN 9.24 answers for these shapes."""
    capability(*version)
    query, key = ones(1, 6, 33, 64, dtype=torch.half), ones(1, 3, 25, 64, dtype=torch.half)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        result = F.scaled_dot_product_attention(query.requires_grad_(), key, key, enable_gqa=True)
    assert requested(lambda: result.backward(query), 50_000) == [4 * 6 * 33 * 65 + engine]


# TF32

FINE, ROUNDED = 1 + 2**-12, 1.0


@contextlib.contextmanager
def products_in_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def fine(*shape):
    return ones(*shape) * FINE


def test_rounding_keeps_ten_bits_and_leaves_nan_alone():
    inf, step = torch.inf, 2**-10
    x = torch.tensor([1 + step / 4, 1 + step / 2, -1 - step / 2, 1 + step, inf, -inf, 0.0] * 3)
    wanted = torch.tensor([1, 1 + step, -1 - step, 1 + step, inf, -inf, 0] * 3)
    assert torch.equal(native.round_to_tf32(x), wanted)
    assert torch.equal(native.round_to_tf32(x[::2]), wanted[::2])
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001] * 3, dtype=torch.int32).view(torch.float32)
    assert native.round_to_tf32(nans).isnan().all()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("fine(3, 2) @ ones(2, 3)", ROUNDED),
        ("ones(2, 3, 2) @ fine(2, 2, 3)", ROUNDED),
        ("F.linear(fine(3, 2), ones(3, 2), ones(3) * 0)", ROUNDED),
        ("torch.baddbmm(ones(1) * 0, fine(1, 3, 2), ones(1, 2, 3))", ROUNDED),
        ("(ones(3, 3) * 0).addbmm_(fine(1, 3, 2), ones(1, 2, 3))", ROUNDED),
        ("(fine(3, 2).cfloat().conj() @ ones(2, 3).cfloat()).real", ROUNDED),
        ("torch.addmm(fine(3, 3) * 2, ones(3, 2) * 0, ones(2, 3))", FINE),
        ("fine(1, 2) @ ones(2, 3)", FINE),
        ("fine(3, 2) @ ones(2)", FINE),
        ("fine(3, 2).double() @ ones(2, 3).double()", FINE),
    ],
)
def test_products_of_matrices_are_rounded_only_when_allowed(code, expected):
    assert (eval(code) == 2 * FINE).all()
    with products_in_tf32():
        assert (eval(code) == 2 * expected).all()


def test_an_older_card_or_nvidias_override_leaves_float32(capability, monkeypatch):
    with products_in_tf32():
        with monkeypatch.context() as patch:
            patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
            patch.setattr(tf32, "is_overridden", tf32.is_overridden.__wrapped__)
            native.invalidate_targets()
            assert (fine(3, 2) @ ones(2, 3) == 2 * FINE).all()
        capability(7, 5)
        assert (fine(3, 2) @ ones(2, 3) == 2 * FINE).all()


def one_pixel(channels=1, groups=1):
    """The result and the gradients of a 1x1 convolution, as multiples of what ones would give."""
    x, w = fine(1, channels, 1, 1), fine(channels, channels // groups, 1, 1)
    leaves = [tensor.requires_grad_() for tensor in (x, w, ones(channels) * 0)]
    y = F.conv2d(*leaves, groups=groups)
    of_x, of_w, of_bias = torch.autograd.grad(y, leaves, fine(*y.shape))
    assert (of_bias == FINE).all()
    return [bool((t == n).all()) for t, n in [(y, w.shape[1]), (of_x, w.shape[1]), (of_w, 1)]]


@pytest.mark.parametrize("in_tf32", list(itertools.product([False, True], repeat=3)), ids=str)
def test_each_direction_is_rounded_if_its_plan_uses_tensor_cores(cudnn, in_tf32):
    chosen = dict(zip(["forward", "data", "filter"], in_tf32, strict=True))
    cudnn.offer = lambda question: [plan(0, chosen[question.direction]), plan(0)]
    assert one_pixel() == list(in_tf32)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert one_pixel() == [False] * 3


def test_without_the_library_the_channels_decide(no_cudnn):
    assert one_pixel(16) == [True] * 3
    assert one_pixel(4) == one_pixel(32, groups=32) == [False] * 3


def test_pytorchs_own_convolutions_follow_the_flag_for_products():
    with torch.backends.cudnn.flags(enabled=False):
        assert one_pixel(4) == [False] * 3
        with products_in_tf32():
            assert one_pixel(4) == [True] * 3 and one_pixel(4, groups=4) == [False] * 3
            assert F.conv_transpose2d(fine(1, 1, 2, 2), ones(1, 1, 1, 1)).eq(ROUNDED).all()


@pytest.mark.parametrize(("hidden", "recurrent"), [(2, FINE), (400, ROUNDED)])
def test_an_rnn_rounds_its_recurrent_weights_unless_its_kernel_is_persistent(hidden, recurrent):
    rnn = nn.RNN(1, hidden, nonlinearity="relu", bias=False).cuda()
    rnn.weight_ih_l0.data.fill_(FINE)
    rnn.weight_hh_l0.data.copy_(torch.eye(hidden) * FINE)
    x, state = fine(1, 2, 1).requires_grad_(), ones(1, 2, hidden)
    y = rnn(x, state)[0]
    assert (y == ROUNDED + recurrent).all()
    assert (torch.autograd.grad(y.sum(), x)[0] == hidden).all()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert (rnn(x, state)[0] > 2 * FINE).all()

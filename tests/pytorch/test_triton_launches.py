"""A Triton launch is device work, and fails where it would on the card."""

import json
import weakref

import pytest
import torch
from support import gputwin, output, reported, script

from gputwin._pytorch.bridge import BRIDGE

triton = pytest.importorskip("triton", reason="the CPU wheel has no Triton")

import triton.language as tl  # noqa: E402


@triton.jit(do_not_specialize=["start"])
def double(x, out, start, N: tl.constexpr):
    at = start + tl.arange(0, N)
    value = tl.load(x + at)
    tl.store(out + at, 2 * value)


def ones(*sizes):
    return [torch.ones(size, device="cuda") for size in sizes]


def test_a_kernel_races_by_the_bytes_that_it_touches(found):
    (x, out), side = ones(64, 64), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    double[(1,)](x, out, 0, 32)
    with torch.cuda.stream(side):
        double[(1,)](x, out, 32, 32)
        assert not found()
        double[(1,)](out, x.clone(), 16, 32)
    torch.cuda.synchronize()
    assert (
        "stream-race",
        "double[(1,)](x, out, 0, 32)",
        "double[(1,)](out, x.clone(), 16, 32)",
    ) in found()


def test_a_graph_replays_a_kernel_and_keeps_none_of_its_tensors_alive(found):
    (x, out), graph = ones(32, 32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        double[(1,)](x, out, 0, 32)
    assert out.sum() == 32
    x.fill_(4), graph.replay()
    assert out.sum() == 256
    alive = weakref.ref(x)
    del x
    graph.replay()
    assert alive() is None and [kind for kind, *_ in found()] == ["stale-graph-input"]


@pytest.mark.parametrize("start", [16, -16, 1 << 30])
def test_an_access_outside_a_tensor_is_a_finding_and_harms_nothing(start, found):
    neighbours = ones(128, 128, 128)
    double[(1,)](*neighbours[:2], start, 128)
    launch = "double[(1,)](*neighbours[:2], start, 128)"
    assert found() == [
        ("out-of-bounds", "value = tl.load(x + at)", launch),
        ("out-of-bounds", "tl.store(out + at, 2 * value)", launch),
    ]
    assert [t.sum().item() for t in neighbours] == [128, 128 + 112 * (start < 99), 128]


@triton.jit
def through_a_table(table):
    pointer = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(pointer + tl.arange(0, 4), 7.0)


def test_a_pointer_from_a_table_may_reach_any_live_tensor(found):
    a, b = ones(4, 3)
    through_a_table[(3,)](torch.tensor([a.data_ptr(), b.data_ptr(), 8], device="cuda"))
    assert a.tolist() + b.tolist() == [7] * 7 and [kind for kind, *_ in found()] == [
        "out-of-bounds"
    ]


def test_pointers_and_grids_are_refused_in_tritons_words():
    x, out = ones(32, 32)
    BRIDGE.session().peers.clear()  # A copy between two GPUs gives one access to the other.
    for given in x.cpu(), torch.ones(32, device="cuda:1"):
        with pytest.raises(ValueError, match=r"cannot be accessed from Triton \(cpu tensor\?\)"):
            double[(1,)](given, out, 0, 32)
    with pytest.raises(RuntimeError, match=r"Triton Error \[CUDA\]: invalid argument"):
        double[(1, 65536)](x, out, 0, 32)
    double[(0,)](x, out, 0, 32)
    assert out.sum() == 32
    double[(1,)](x.cpu().pin_memory(), out, 0, 32)
    assert out.sum() == 64


@triton.jit
def tiles(a, c, K, T: tl.constexpr):
    i = tl.arange(0, T)
    total = tl.zeros((T, T), tl.float32)
    for k in range(0, K, T):
        left, right = tl.load(a + i[:, None] * K + k + i), tl.load(a + (k + i[:, None]) * T + i)
        total = tl.dot(left, right, total)
    tl.atomic_add(c, tl.max(total))


def test_the_real_compiler_gives_its_errors_and_the_cards_shared_memory():
    a, c = torch.ones(128, 256, dtype=torch.half, device="cuda"), torch.zeros(1, device="cuda")
    with pytest.raises(triton.OutOfResources, match=r"shared memory.* Hardware limit: 232448"):
        tiles[(1,)](a, c, 256, 128, num_warps=8, num_stages=8)
    with pytest.raises(triton.CompilationError, match="power of 2"):
        double[(1,)](c, c, 0, 3)
    configs = [triton.Config({"T": 128}, 8, 8), triton.Config({"T": 16}), triton.Config({"T": 32})]
    (tuner := triton.autotune(configs, key=[])(tiles))[(1,)](a, c, 256)
    assert tuner.best_config is configs[1] and c.item() == 256 * (2 * 3 + 1)  # Trials repeat.
    assert 8 < tiles[(1,)](a, c, 256, 16).n_regs <= 255


@triton.jit(debug=True)
def talkative(x):
    value = tl.load(x + tl.arange(0, 2))
    tl.device_print("value", value)
    tl.device_assert(value < 2, "too large")


def test_a_kernel_prints_and_asserts(capfd):
    with pytest.raises(torch.AcceleratorError, match="device-side assert triggered"):
        talkative[(1,)](torch.tensor([1.0, 2.0], device="cuda"))
    printed = capfd.readouterr()
    assert printed.out.splitlines()[1] == "pid (0, 0, 0) idx (1) value: 2.000000"
    assert "Assertion `too large` failed." in printed.err


@triton.jit
def barrier(count):
    tl.atomic_add(count, 1)
    while tl.load(count, volatile=True) < tl.num_programs(0):
        pass


def test_a_barrier_across_the_grid_is_refused_rather_than_left_to_hang():
    with pytest.raises(NotImplementedError, match="waits for a later program"):
        barrier[(2,)](torch.zeros(1, dtype=torch.int32, device="cuda"))


PROGRAM = """
    import resource, triton, triton.language as tl, torch

    @triton.jit
    def scale(x, N: tl.constexpr):
        at = tl.program_id(0).to(tl.int64) * N + tl.arange(0, N)
        tl.store(x + at, 2 * tl.load(x + at))

    small, large = torch.ones(1024, device="cuda"), torch.ones(1 << 32, device="cuda")
    for x in small, large:
        scale[(len(x) // 1024,)](x, 1024)
    print(small.sum().item(), resource.getrusage(0).ru_maxrss >> 21)
"""


def test_a_dry_run_skips_a_large_kernel_traces_both_and_leaves_the_users_cache_alone(tmp_path):
    trace, env = tmp_path / "trace.json", {"TRITON_CACHE_DIR": tmp_path / "cache"}
    done, report = reported(tmp_path, PROGRAM, "--dry", "--trace", trace, env=env)
    assert output(done) == "2048.0 0" and len(report["caveats"]) == 1
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events].count("scale") == 2
    assert not (tmp_path / "cache").exists()


def test_a_card_without_float8_refuses_it(tmp_path):
    code = PROGRAM.replace("2 * tl.load(x + at)", "tl.load(x + at).to(tl.float8e4nv)")
    done = gputwin("run", "--dry", "--gpu", "a100", script(tmp_path, code))
    assert "type fp8e4nv not supported in this architecture" in done.stderr

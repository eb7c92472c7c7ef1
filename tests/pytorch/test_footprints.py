"""Dry runs against recordings of what PyTorch's CUDA build allocates, and against computed runs."""

import itertools
import json
from pathlib import Path

import pytest
from support import DATA, gputwin, output, recorded, script

from gputwin._pytorch.bridge import BRIDGE

RUNNER = f"""
    import atexit, gc, json, sys
    sys.path.insert(0, {str(Path(__file__).parents[2])!r})
    import torch
    from gputwin._pytorch.native import bridge as native
    from probes import memory

    torch.backends.cuda.enable_cudnn_sdp(False)  # As in the recordings.
    gc.disable()
    atexit.register(gc.freeze)  # The last collection would take over a second.
    job = json.load(sys.stdin)
    if isinstance(job, str):
        keys = "allocated", "peak_allocated", "reserved"
        found = {{mark["label"]: [mark[key] for key in keys] for mark in memory.model_marks(job)}}
    else:
        found = []
        for case in job:
            found.append(("; ".join(case), memory.call_sizes(*case)))
            native.drain_autograd_thread(0)  # It may still hold the tensors of that case.
    print(json.dumps(found))
"""
GPUS = {"sm80": "a100-80gb", "sm90": "h100"}
MODELS = sorted(path.name.split(".")[0] for path in (DATA / "workloads").glob("*"))


def recording(name):
    return recorded(f"workloads/{name}.json.gz", str(BRIDGE.profile))


def measured(folder, job, *flags):
    return json.loads(output(gputwin("run", *flags, script(folder, RUNNER), input=json.dumps(job))))


@pytest.mark.parametrize("name", [name for name in MODELS if not name.endswith("_ops")])
def test_a_models_allocated_and_reserved_memory_is_cudas(name, tmp_path):
    marks = measured(tmp_path, name[5:], "--dry", "--gpu", GPUS[name[:4]])
    for mark in recording(name)["marks"]:
        expected = [mark[key] for key in ("allocated", "peak_allocated", "reserved")]
        assert marks[mark["label"]] == pytest.approx(expected, abs=2048), mark["label"]


def growth(sizes):
    levels = [0, *itertools.accumulate(sizes)]
    return max(levels), levels[-1]


@pytest.mark.parametrize("arch", GPUS)
def test_each_operators_peak_and_remainder_are_cudas(arch, tmp_path):
    cases, differing = recording(f"{arch}_ops")["cases"], []
    job = [(case["setup"], case["expression"]) for case in cases]
    results = measured(tmp_path, job, "--dry", "--gpu", GPUS[arch])
    for case, (_, passes) in zip(cases, results, strict=True):
        assert ("error" in case) == isinstance(passes, str), case["expression"]
        for way, sizes in zip(
            ("forward", "backward"), () if "error" in case else passes, strict=False
        ):
            theirs = [size if action == "alloc" else -size for action, _, size, _ in case[way]]
            if growth(sizes) != pytest.approx(growth(theirs), abs=2048):
                differing.append(case["expression"])
    # Before Hopper, CUB sorts 16-bit keys in a way that depends on the driver.
    assert differing == ["x.flatten().sort()"] * (arch == "sm80")


def test_kernels_copy_the_layouts_that_cudas_cannot_take(tmp_path):
    cases = recorded("layouts.json.gz", str(BRIDGE.profile))
    results = measured(tmp_path, [case[:2] for case in cases])
    for (*_, expected), (name, passes) in zip(cases, results, strict=True):
        if "std >= 0" in expected:  # The host read a value, which the oracle never computes.
            continue
        if isinstance(expected, str):  # On this release, the call fails.
            assert passes == expected, name
            continue
        for ours, theirs in zip(passes, expected, strict=True):
            assert growth(ours) == pytest.approx(growth(theirs), abs=64), name


def test_kernels_take_the_temporaries_that_cudas_do(tmp_path):
    cases = recorded("temporaries.json.gz", str(BRIDGE.profile))
    results = measured(tmp_path, [case[:2] for case in cases])
    for (*_, expected), (name, passes) in zip(cases, results, strict=True):
        if isinstance(expected, str):
            assert passes == expected, name
            continue
        for ours, theirs in zip(passes, expected, strict=True):
            assert growth(ours) == pytest.approx(growth(theirs), rel=0.02, abs=2048), name


def test_dry_and_computed_runs_allocate_identically(tmp_path):
    setup = "x, w = real(4, 8, 96, 64, dtype={}), real(64, dtype={})"
    expressions = [
        "F.layer_norm(x.transpose(0, 1), (64,), w, w)",
        "F.rms_norm(F.dropout(x), (64,), w).sum((0, 1))",
        "F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)",
        "F.scaled_dot_product_attention(x, x, x, x[..., :1] * x[..., :1].mT)",
        "F.conv2d(x, x[:, :, :3, :3]).contiguous(memory_format=torch.channels_last).relu()",
        "F.batch_norm(x, None, None, w[:8], w[:8], True).softmax(1)",
        "F.embedding(ints(4000), x.flatten(0, 2))[ints(50)].sort()",
        "F.embedding_bag(ints(40, 100), x.flatten(0, 2))",
        "F.binary_cross_entropy(x.sigmoid(), x.detach().sigmoid())",
        "torch.nn.LSTM(64, 32, 2, dtype=x.dtype).cuda()(x.flatten(0, 1))",
    ]
    job = [(setup.format(t, t), code) for t in ("fp32", "bf16") for code in expressions]
    computed = measured(tmp_path, job)
    assert not any(isinstance(passes, str) for _, passes in computed)
    assert measured(tmp_path, job, "--dry") == computed


def test_cublas_has_a_workspace_for_each_thread_and_stream(tmp_path):
    code = """
        import torch

        x, sizes = torch.ones(2, 2, device="cuda", requires_grad=True), []
        torch.cuda.synchronize()
        for work in "x @ x", "x @ x", "(x @ x).sum().backward()", "with torch.cuda.Stream(): x @ x":
            exec(work)
            sizes.append(torch.cuda.memory_allocated() >> 20)
        torch._C._cuda_clearCublasWorkspaces()
        print(*sizes, torch.cuda.memory_allocated() >> 20)
    """
    # From torch 2.15 on, workspaces are kept only on request.
    env = {"CUBLAS_WORKSPACE_CONFIG": ":1024:2", "TORCH_CUBLAS_WORKSPACE_CACHE": 1}
    done = gputwin("run", script(tmp_path, code), env=env)
    assert output(done) == "2 2 4 6 0"


PUBLISHED = json.loads((DATA / "hardware/figures.json").read_text())


@pytest.mark.parametrize("case", PUBLISHED, ids=lambda case: case["run"])
def test_figures_that_others_measured_on_real_gpus_are_met(case):
    program = DATA / "hardware/programs.py", *case["run"].split()
    env = {"TORCH_CUBLAS_WORKSPACE_CACHE": 1, **case.get("env", {})}  # As before torch 2.15.
    done = gputwin("run", "--dry", "--gpu", case["gpu"], *program, env=env)
    assert json.loads(output(done)) == pytest.approx(case["bytes"], rel=case["tolerance"], abs=0)

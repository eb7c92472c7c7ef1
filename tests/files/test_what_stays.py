"""After a dry run: logs, results and caches, but nothing that a real run could resume from."""

import os

import pytest

BINARY = b"PK\x03\x04\0\0"
STAYS = {
    "peak.txt": b"512",
    "notes": "caf\u00e9 \x1b[1m\r\n".encode(),
    "results.json": b"{}",
    "empty.log": b"",
    "loss.png": b"\x89PNG\0",
    "out/train.log": b"saved out/model.pt",
    "out/metrics.csv": b"step,loss",
    "out/runs/events.out.tfevents.1": b"\0\0",
    "memory.pickle": b"\x80\x04\x95\0\0\0\0\0\0\0\0}\x94(\x8c\x08segments",
}
GOES = {
    "weights": BINARY,
    "state.json": b'{"step": 8}',
    "config.json": b"{}",
    "best_loss.txt": b"1.0",
    ".git/refs/heads/run": b"1f2e",
    "clone/.git/HEAD": b"ref",
    "clone/report.py": b"pass",
    "text.pkl": b"(dp0\n.",
    ".finished": b"",
    "current": b"global_step8\n",
    "global_step8/shard": BINARY,
    "out/model.pt": BINARY,
    "out/info.json": b"{}",
    "out/checkpoint-8/model.safetensors": BINARY,
    "out/checkpoint-8/trainer_state.json": b"{}",
    "out/checkpoint-8/eval_results.json": b"{}",
    ".cache/job/model.pt": BINARY,
}
WRITE = """
    import os
    from gputwin import cuda

    cuda.ByteStorage(1)
    for name, data in {}.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        open(name, "wb").write(data)
    os.symlink("out/checkpoint-8", "link"); os.mkdir("nothing")
"""


def contents(job):
    return {name: file[0] for name, file in job.files().items() if isinstance(file, tuple)}


def test_new_logs_and_results_stay_and_checkpoints_go(job):
    job.run(WRITE.format(STAYS | GOES))
    assert contents(job) == STAYS
    assert job.files().keys() - STAYS.keys() == {"out", "out/runs"}


def test_fit_leaves_nothing(job):
    job.add({"helper.py": ""})
    before = job.files()
    code = WRITE.format(STAYS | GOES) + "    os.sys.path.append('.'); import helper"
    job.run(code, command="fit --cards t4", PYTHONDONTWRITEBYTECODE="", TRITON_CACHE_DIR=job.root)
    assert job.files() == before


@pytest.mark.parametrize("machine", ["as it is", "no mounts"])
def test_caches_keep_downloads_and_compiled_code_but_no_skipped_values(machine, job_on):
    job = job_on(machine)
    job.add({"served.pth": BINARY, "torch/hub/checkpoints/old.pth": BINARY})
    code = """
        import os, pathlib, torch

        def write(name, data=b"\\0"):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            open(name, "wb").write(data)

        write("hf/datasets/tokenized.arrow")
        x = torch.randn(512, 512, device="cuda")
        os.system("sleep 0.1")
        write("hf/datasets/embedded.arrow", x.cpu().numpy().tobytes())
        for name in "old", "mine":
            torch.save(x, f"torch/hub/checkpoints/{name}.pth")
        url = pathlib.Path("served.pth").absolute().as_uri()
        torch.hub.download_url_to_file(url, "torch/hub/checkpoints/new.pth", progress=False)
        write("hf/hub/models--a--b/blobs/1f"), write("kernels/k.cubin")
        os.symlink("blobs/1f", "hf/hub/models--a--b/config.json")
    """
    caches = {"HF_HOME": "hf", "TORCH_HOME": "torch", "TRITON_CACHE_DIR": "kernels"}
    job.run(code, command="fit --cards t4", **{k: job.folder / v for k, v in caches.items()})
    assert contents(job) == {
        "served.pth": BINARY,
        "torch/hub/checkpoints/old.pth": BINARY,
        "torch/hub/checkpoints/new.pth": BINARY,
        "hf/datasets/tokenized.arrow": b"\0",
        "hf/hub/models--a--b/blobs/1f": b"\0",
        "kernels/k.cubin": b"\0",
    }
    assert os.readlink(job.folder / "hf/hub/models--a--b/config.json") == "blobs/1f"


SAVES = """
    import io, os, pickle, resource, shutil, safetensors.numpy, safetensors.torch, torch
    import torch.distributed.checkpoint as dcp

    state = torch.nn.Linear(32768, 16384, device="cuda").state_dict()
    state |= {f"small{n}": torch.randn(512, 512, device="cuda") for n in range(40)}
    state |= {"step": torch.tensor(7), "seen": torch.arange(5, device="cuda")}
    before = resource.getrusage(0).ru_maxrss

    def check(loaded):
        assert {k: (v.shape, v.dtype) for k, v in loaded.items()} == {
            k: (v.shape, v.dtype) for k, v in state.items()
        }
        assert loaded["step"] == 7 and loaded["seen"].tolist() == [0, 1, 2, 3, 4]

    torch.save(state, "a.pt"), shutil.copy2("a.pt", "best.pt"), check(torch.load("best.pt"))
    check(torch.load("a.pt", mmap=True, map_location="cpu"))
    assert torch.load("a.pt", map_location="meta")["weight"].is_meta
    torch.save(state, buffer := io.BytesIO()), buffer.seek(0), check(torch.load(buffer))
    torch.save(state, "b.pt", _use_new_zipfile_serialization=False)
    check(torch.load("b.pt", weights_only=False))
    check(pickle.loads(pickle.dumps(state)))
    safetensors.torch.save_file(state, "c.safetensors", {"format": "pt"})
    with safetensors.safe_open("c.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"} and file.get_tensor("step") == 7
        assert file.get_slice("weight").get_shape() == [16384, 32768]
    safetensors.numpy.save_file({"w": torch.ones(3).numpy()}, "real.safetensors")
    safetensors.torch.save_file(safetensors.torch.load_file("real.safetensors"), "real.safetensors")
    assert safetensors.numpy.load_file("real.safetensors")["w"].sum() == 3
    try:
        safetensors.torch.save_file({"a": state["weight"], "b": state["weight"]}, "tied")
    except RuntimeError as error:
        assert "share memory" in str(error)
    else:
        raise AssertionError("tied weights were saved")
    dcp.save(state, checkpoint_id="sharded", no_dist=True)
    state["step"] += 1
    dcp.load(state, checkpoint_id="sharded", no_dist=True), check(state)
    if hasattr(torch.jit, "save"):  # Up to torch 2.15.
        torch.jit.save(torch.jit.script(torch.nn.Linear(2, 2)), "d.pt"), torch.jit.load("d.pt")
    paths = [os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names]
    print((resource.getrusage(0).ru_maxrss - before) >> 10)
    print(sum(os.stat(p).st_blocks for p in paths) >> 11)
"""


@pytest.mark.parametrize("machine", ["as it is", "no mounts"])
def test_a_large_model_is_saved_and_read_back_in_no_memory_or_disk(machine, job_on):
    (job := job_on(machine)).add({"best.pt": BINARY, "real.safetensors": BINARY})
    before = job.files()
    done = job.run(SAVES)
    memory, disk = map(int, done.stdout.split())  # MiB, of a model of 2,088.
    assert memory < 150 and disk < 5
    assert job.files() == before and "skipped tensors were left out" in done.caveats

"""`make gpu-check` and `make gpu-compare`, with a virtual GPU in the place of the real one."""

import os
import subprocess
import sys

from tools.recorder import files
from tools.recorder.gpu.kernels import operator_rows
from tools.recorder.redaction import redact
from tools.recorder.target import ROOT

ON_AN_L4 = "-m", "gputwin", "run", "--gpu", "l4"


def recorder(*arguments, under=(), **variables):
    """Other tests may have left their virtual GPUs in this process's environment."""
    env = {
        name: text
        for name, text in os.environ.items()
        if name == "GPUTWIN_CACHE_DIR" or not name.startswith(("GPUTWIN_", "PYTHONPATH"))
    }
    command = [sys.executable, *under, "-m", "tools.recorder", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env | variables, capture_output=True, text=True)


def test_a_recording_agrees_with_its_own_machine_except_where_it_is_changed(tmp_path):
    only = "bugs/integer_matmul", "models/mlp_sgd", "corner_cases/on_gpu([1, -8]) << 70"
    done = recorder("gpu", tmp_path, "--only", *only, under=ON_AN_L4)
    assert done.returncode == 0, done.stdout + done.stderr
    bugs = files.read(tmp_path / "bugs.json.gz")
    assert "not implemented for 'Long'" in bugs["integer_matmul"]["error"]
    assert bugs["integer_matmul fixed"] == {"exit_code": 0, "error": ""}
    assert "uuid=UUID," in files.read(tmp_path / "machine.json")["properties"]

    models = files.read(tmp_path / "models.json.gz")
    true = models["mlp_sgd"][0]["allocated"]
    models["mlp_sgd"][0]["allocated"] += 512
    files.write(tmp_path / "models.json.gz", models)
    done = recorder("compare", tmp_path)
    assert f"models/mlp_sgd\n  /0/allocated: real {true + 512}, virtual {true}\n" in done.stdout
    assert done.returncode == 1 and "3 of 4 results" in done.stdout


def test_with_no_gpu_it_says_so(tmp_path):
    done = recorder("gpu", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and done.stderr.startswith("this needs a GPU")


def test_a_recording_keeps_no_folder_uuid_pci_address_or_process_id():
    texts = {
        'File "/home/ada/env/torch/x.py", line 3': 'File ".../x.py", line 3',
        "uuid=0a1b2c3d-0000-1111-2222-0123456789ab, pci_bus_id=23": "uuid=UUID, pci_bus_id=0",
        "Process 4711 has 2.00 GiB": "Process 0 has 2.00 GiB",
    }
    assert redact({"key": list(texts)}) == {"key": list(texts.values())}


def test_redaction_leaves_links_and_arithmetic_alone():
    texts = ["see https://pytorch.org/docs/stable/notes/cuda.html", "a/b/c", "x / 3", "~9/8 of"]
    assert redact(texts) == texts


def test_a_kernel_belongs_to_the_innermost_operator_that_launched_it():
    def event(kind, name, start, length, **args):
        return {"cat": kind, "name": name, "ts": start, "dur": length, "tid": 1, "args": args}

    events = [
        event("cpu_op", "aten::linear", 0, 10),
        event("cpu_op", "aten::addmm", 1, 8),
        event("cuda_runtime", "cudaLaunchKernel", 2, 1, correlation=7),
        event("cuda_runtime", "cudaMemsetAsync", 4, 1, correlation=8),
        event("cpu_op", "aten::relu", 20, 5),
        event("cuda_runtime", "cudaLaunchKernel", 21, 1, correlation=9),
        event("kernel", "void at::native::clamp", 90, 1.5, correlation=9),
        event("kernel", "gemm", 30, 50, correlation=7),
        event("gpu_memset", "Memset", 85, 2, correlation=8),
    ]
    assert [(row["operators"], row["kernels"]) for row in operator_rows(events)] == [
        ("aten::linear > aten::addmm", [["gemm", 50], ["Memset", 2]]),
        ("aten::relu", [["clamp", 1.5]]),
    ]

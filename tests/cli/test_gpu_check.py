"""The hardware check's own machinery, with a virtual GPU in the place of the real one."""

import json
import sys
from pathlib import Path

from support import call, gputwin, output

TOOL = Path(__file__).parents[2] / "tools/gpu_check"


def test_a_recording_agrees_with_its_own_machine_and_not_with_another(tmp_path):
    path = tmp_path / "recording.json"
    output(
        gputwin(
            "run", "--gpu", "l4", TOOL, "record", path, "--only", "integer_matmul", "convnet_auto"
        )
    )
    document = json.loads(path.read_text())
    observed = document["observed"]
    assert "not implemented for 'Long'" in observed["bugs/integer_matmul"]["error"]
    assert observed["bugs/integer_matmul fixed"] == {"exit_code": 0, "error": ""}

    observed["memory/convnet_autocast"]["model"][0] += 512
    path.write_text(json.dumps(document))
    done = call(sys.executable, TOOL, "compare", path)
    assert done.returncode == 1 and "14 of 15 observations" in done.stdout
    assert done.stdout.startswith("memory/convnet_autocast model")


def test_with_no_gpu_it_says_so(tmp_path):
    done = call(sys.executable, TOOL, "record", tmp_path / "file", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and done.stderr.startswith("this needs a GPU")

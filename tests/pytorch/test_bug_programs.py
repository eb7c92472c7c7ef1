import json
import re

import pytest
from support import DATA, gputwin

# The others need graphs, NCCL or the race checks. `make gpu-check` records them all.
CASES = [
    case
    for case in json.loads((DATA / "bugs/cases.json").read_text())
    if "raises" in case["expect"] and case["kind"] not in ("graph", "nccl")
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_gpu_only_bug_fails_and_its_fix_passes(case):
    command = "run", "--gpus", case["gpus"], DATA / "bugs" / f"{case['name']}.py"
    fixed, broken = gputwin(*command, "fixed"), gputwin(*command)
    assert fixed.returncode == 0, fixed.stderr
    assert broken.returncode == 1
    assert re.search(case["expect"]["match"], broken.stderr)

"""Print a Markdown table of predicted memory beside what others measured on real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

HARDWARE = Path(__file__).parents[1] / "tests/data/hardware"


def predicted(case: dict[str, Any]) -> list[int]:
    command = [sys.executable, "-m", "gputwin", "run", "--dry", "--gpu", case["gpu"]]
    command += [str(HARDWARE / "programs.py"), *case["run"].split()]
    environment = os.environ | case.get("env", {})
    done = subprocess.run(command, env=environment, capture_output=True, check=True)
    return json.loads(done.stdout)


def row(case: dict[str, Any]) -> str:
    pairs = list(zip(case["bytes"], predicted(case), strict=True))
    published, ours = max(pairs)
    worst = max(abs(theirs - own) for theirs, own in pairs)
    author = case["source"].replace("github.com/", "").split("/")[2].removesuffix(".medium.com")
    cells = f"`{case['run']}`", case["gpu"], len(pairs), f"{published:,}", f"{ours:,}", f"{worst:,}"
    return f"| {' | '.join(map(str, cells))} | [{author}]({case['source']}) |"


if __name__ == "__main__":
    print("| Program | Card | Readings | Largest, published | Predicted | Worst error | Source |")
    print("|---|---|--:|--:|--:|--:|---|")
    for case in json.loads((HARDWARE / "figures.json").read_text()):
        print(row(case), flush=True)

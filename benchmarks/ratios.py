"""Time work on the virtual GPU beside its baseline, in turns, and print the ratios."""

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

WORKLOADS = str(Path(__file__).with_name("workloads.py"))
PLAIN, TWIN = [sys.executable], [sys.executable, "-m", "gputwin", "run"]
ROUNDS = 3


def printed(*command: str) -> float:
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def duration(*command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def against_cpu(name: str, baseline: str) -> tuple[Callable[[], float], Callable[[], float]]:
    ours = partial(printed, *TWIN, WORKLOADS, name, "cuda")
    return ours, partial(printed, *PLAIN, WORKLOADS, baseline, "cpu")


IMPORT_TORCH = partial(duration, *PLAIN, "-c", "import torch")
ROWS = {
    "fp32 step / CPU": against_cpu("fp32", "fp32"),
    "bf16 step / CPU fp32": against_cpu("bf16", "fp32"),
    "fp16 step / CPU fp32": against_cpu("fp16", "fp32"),
    "500 small operators / CPU": against_cpu("small", "small"),
    "start-up / import torch": (partial(duration, *TWIN, "-c", "import torch"), IMPORT_TORCH),
    "import gputwin.cuda / torch": (
        partial(duration, *PLAIN, "-c", "import gputwin.cuda"),
        IMPORT_TORCH,
    ),
}

if __name__ == "__main__":
    for title, pair in ROWS.items():
        if all(word in title for word in sys.argv[1:]):
            rounds = [[measure() for measure in pair] for _ in range(ROUNDS)]
            ours, baseline = map(min, zip(*rounds, strict=True))
            times = f"{ours * 1e3:.2f} ms / {baseline * 1e3:.2f} ms"
            print(f"{title:30} {ours / baseline:5.2f}   ({times})")

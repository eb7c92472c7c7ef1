"""Check gputwin on a real GPU, and record what plain PyTorch does there.

`record FILE` needs the GPU. `compare FILE` runs the same programs on the virtual one, anywhere.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUGS = ROOT / "tests/data/bugs"
sys.path.insert(0, str(ROOT / "src"))

from gputwin._drivers.virtual.machine import cards  # noqa: E402
from gputwin._system import write_atomically  # noqa: E402

SECONDS = 450  # What has not ended by then is recorded as such.
DESCRIBE = """
import json, sys, torch, workloads
card = torch.cuda.get_device_properties(0)
free, total = torch.cuda.mem_get_info()
print(json.dumps({
    "name": card.name, "capability": [card.major, card.minor], "memory": total,
    "overhead": total - free, "gpus": torch.cuda.device_count(), "properties": repr(card),
    "torch": torch.__version__, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version(),
    "python": sys.version.split()[0], "models": list(workloads.MODELS),
}))
"""


class Runner:
    def __init__(self, python: list[str], seconds: float | None) -> None:
        self.python = python
        self.deadline = None if seconds is None else time.monotonic() + seconds

    def run(self, *words: object, **variables: str) -> tuple[int | None, str, str]:
        """The exit code, which is None if time ran out, and the two outputs."""
        left = None if self.deadline is None else min(self.deadline - time.monotonic(), 200)
        if left is not None and left <= 0:
            return None, "", "out of time"
        paths = [str(ROOT / "src"), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | variables
        command = [*self.python, *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
        with subprocess.Popen(
            command, env=env, cwd=ROOT, text=True, start_new_session=True, **pipes
        ) as child:
            try:
                out, err = child.communicate(timeout=left)
            except (subprocess.TimeoutExpired, KeyboardInterrupt):
                os.killpg(child.pid, signal.SIGKILL)
                return None, "", "out of time"
        return child.returncode, out, err

    def answer(self, *words: object, **variables: str) -> Any:
        code, out, err = self.run(*words, **variables)
        return json.loads(out.splitlines()[-1]) if code == 0 else {"failed": (err + out)[-2000:]}

    def outcome(self, program: Path, *words: str) -> dict[str, Any]:
        code, _, err = self.run(program, *words)
        errors = re.findall(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", err, re.M)
        return {"exit_code": code, "error": errors[-1][:500] if code and errors else ""}


def observe(
    runner: Runner, machine: dict[str, Any], only: list[str], workers: int
) -> dict[str, Any]:
    """What the programs do, by name."""
    jobs = {
        f"memory/{name}": (runner.answer, HERE / "measure.py", name)
        for name in ["cudnn_operations", "operations", *machine["models"]]
    }
    for case in json.loads((BUGS / "cases.json").read_text()):
        if case["gpus"] <= machine["gpus"]:
            program = BUGS / f"{case['name']}.py"
            jobs[f"bugs/{case['name']}"] = runner.outcome, program
            jobs[f"bugs/{case['name']} fixed"] = runner.outcome, program, "fixed"
    chosen = [name for name in jobs if not only or any(word in name for word in only)]
    with ThreadPoolExecutor(workers) as pool:
        futures = {name: pool.submit(*jobs[name]) for name in chosen}
        for number, (name, future) in enumerate(futures.items(), 1):
            future.result()
            print(f"[{number}/{len(futures)}] {name}", file=sys.stderr, flush=True)
    return {name: future.result() for name, future in futures.items()}


def is_missing(result: Any) -> bool:
    return isinstance(result, dict) and ("failed" in result or result.get("exit_code", 0) is None)


def record(path: Path, only: list[str]) -> bool:
    runner = Runner([sys.executable], SECONDS)
    machine = runner.answer("-c", DESCRIBE)
    if "failed" in machine:
        sys.exit(
            "this needs a GPU and a CUDA build of torch: "
            f"{machine['failed'].strip().splitlines()[-1]}"
        )
    checks = {}
    if not only:
        real = {"GPUTWIN_DRIVER": "nvidia"}
        plain = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        code, out, err = runner.run("-m", "pytest", "-q", "tests/contract", **real, **plain)
        checks["contract"] = (
            out.strip().splitlines()[-1] if code == 0 else {"failed": (out + err)[-20000:]}
        )
        checks["cupy"] = runner.answer(HERE / "cupy_check.py", **real)
        checks["microseconds"] = runner.answer(HERE / "allocation_speed.py", **real)
    workers = max(1, min(8, os.cpu_count() or 1, machine["memory"] >> 32))
    observed = observe(runner, machine, only, workers)
    document = {"schema": 1, "machine": machine, "checks": checks, "observed": observed}
    write_atomically(path, json.dumps(document).encode())
    missing = [name for name, result in observed.items() if is_missing(result)]
    for name, result in checks.items():
        print(f"{name}: FAILED\n{result['failed']}" if is_missing(result) else f"{name}: {result}")
    print(f"{len(observed) - len(missing)} programs on {machine['name']} are recorded in {path}")
    if missing:
        print(f"not recorded: {', '.join(missing)}")
    return not missing and not any(map(is_missing, checks.values()))


def compare(path: Path, only: list[str]) -> bool:
    try:
        document = json.loads(path.read_bytes())
        machine, recorded = document["machine"], document["observed"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} is not a recording from `make gpu-check`: {error!r}")
    alike = [card for card in cards().values() if list(card.capability) == machine["capability"]]
    if not alike:
        sys.exit(f"no virtual card has the compute capability of {machine['name']}")
    card = next((card for card in alike if card.name == machine["name"]), alike[0])
    flags = [f"--{key}={machine[key]}" for key in ("gpus", "memory", "overhead")]
    twin = Runner([sys.executable, "-m", "gputwin", "run", f"--gpu={card.id}", *flags], None)
    names = [name for name in recorded if not only or any(word in name for word in only)]
    ours, same, total = observe(twin, machine, names, 1), 0, 0
    for name in names:
        real, virtual = recorded[name], ours.get(name, {"failed": "no such program"})
        if not is_missing(real):
            for key in real if name.startswith("memory/") and not is_missing(virtual) else [None]:
                pair = (real, virtual) if key is None else (real[key], virtual.get(key))
                total += 1
                same += pair[0] == pair[1]
                if pair[0] != pair[1]:
                    print(f"{name} {key or ''}\n  real:    {pair[0]}\n  virtual: {pair[1]}")
    print(f"{same} of {total} observations of torch {machine['torch']} on {machine['name']} agree")
    return 0 < same == total


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument(
        "--only", nargs="+", default=[], help="programs whose name holds one of these"
    )
    options = parser.parse_args()
    sys.exit(not {"record": record, "compare": compare}[options.action](options.file, options.only))

"""Records plain PyTorch on a GPU, into a folder with a file for each section."""

import os
from dataclasses import replace
from pathlib import Path

from tools.recorder import files
from tools.recorder.gpu.sections import SECTIONS
from tools.recorder.gpu.selection import Selection
from tools.recorder.jobs import has_failed
from tools.recorder.redaction import redact
from tools.recorder.target import RecorderError, Target

MACHINE = "machine.json"
_MOST_WORKERS = 8
_USABLE_SHARE = 0.8  # Each worker's context takes some of the rest.


def record(target: Target, folder: Path, selection: Selection) -> bool:
    """Whether every call gave a result."""
    names = selection.sections()
    try:
        machine = target.call("tools.recorder.gpu.machine:describe")
    except RecorderError as error:
        raise RecorderError(f"this needs a GPU and a CUDA build of torch: {error}") from None
    _write_machine(folder / MACHINE, redact(machine))
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    shared = replace(target, workers=workers, gib=_USABLE_SHARE * machine["memory"] / 2**30)
    complete = True
    for name in names:
        section, path = SECTIONS[name], folder / f"{name}.json.gz"
        calls = selection.calls(name, section.calls(target, machine))
        runner = target if section.timed else shared
        results = files.read(path) if path.exists() else {}
        try:
            for key, result in runner.stream(section.jobs(calls, runner.workers)):
                results[key] = redact(result)
        finally:  # An interrupted recording keeps what it has.
            files.write(path, results)
        failed = [key for key in calls if has_failed(results[key])]
        print(f"{name}: {len(calls) - len(failed)} of {len(calls)} recorded", flush=True)
        for key in failed[:5]:
            print(f"  {key[:100]}: {results[key]['failed'].strip().splitlines()[-1][:200]}")
        complete &= not failed
    print(f"The recording of {machine['name']} is in {folder}")
    return complete


def _write_machine(path: Path, machine: dict) -> None:
    """A recording may be made in parts, but not on two machines."""
    earlier = files.read(path) if path.exists() else machine
    if (earlier["name"], earlier["torch"]) != (machine["name"], machine["torch"]):
        raise RecorderError(
            f"{path.parent} holds a recording of torch {earlier['torch']} on {earlier['name']}"
        )
    files.write(path, machine)

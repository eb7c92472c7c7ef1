"""Makes a recording's calls again on a virtual GPU like the recorded one, and compares."""

import math
import sys
from pathlib import Path
from typing import Any

from gputwin._drivers.virtual.machine import cards
from tools.recorder import files
from tools.recorder.differences import describe, differences
from tools.recorder.gpu.record import MACHINE
from tools.recorder.gpu.sections import SECTIONS, Machine
from tools.recorder.gpu.selection import Selection
from tools.recorder.jobs import has_failed
from tools.recorder.redaction import redact
from tools.recorder.target import RecorderError, Target

# How far OpInfo's sums may differ, as a share of their scale. The kernels round differently.
_TOLERANCES = {"torch.float16": 1e-2, "torch.bfloat16": 5e-2}
_TOLERANCE = 1e-4


def compare(folder: Path, selection: Selection) -> bool:
    """Whether something was compared, and all of it agrees."""
    try:
        machine = files.read(folder / MACHINE)
    except (OSError, ValueError) as error:
        raise RecorderError(f"{folder} is not a recording from `make gpu-check`: {error}") from None
    version = _twin(machine, []).call("tools.recorder.gpu.machine:describe")["torch"]
    if version.split("+")[0] != machine["torch"].split("+")[0]:
        print(f"The recording is of torch {machine['torch']}, and this is {version}.")
    agreeing = total = 0
    for name in selection.sections():
        path = folder / f"{name}.json.gz"
        if SECTIONS[name].flags is not None and path.exists():
            recorded = {key: each for key, each in files.read(path).items() if not has_failed(each)}
            verdicts = _compare_section(name, machine, recorded, selection)
            print(f"{name}: {sum(verdicts)} of {len(verdicts)} agree", flush=True)
            agreeing, total = agreeing + sum(verdicts), total + len(verdicts)
    print(f"{agreeing} of {total} results of torch {machine['torch']} on {machine['name']} agree")
    return 0 < agreeing == total


def _compare_section(
    name: str, machine: Machine, recorded: dict[str, Any], selection: Selection
) -> list[bool]:
    section, verdicts = SECTIONS[name], []
    twin = _twin(machine, section.flags)
    calls = {key: call for key, call in section.calls(twin, machine).items() if key in recorded}
    for key, result in twin.stream(section.jobs(selection.calls(name, calls), workers=1)):
        virtual = _with_close_sums(redact(result), recorded[key])
        if found := list(differences(recorded[key], virtual)):
            print(f"{name}/{key}\n{describe(found, ('real', 'virtual'))}", flush=True)
        verdicts.append(not found)
    return verdicts


def _twin(machine: Machine, flags: list[str]) -> Target:
    alike = [card for card in cards().values() if list(card.capability) == machine["capability"]]
    if not alike:
        raise RecorderError(f"no virtual card has the compute capability of {machine['name']}")
    card = min(
        alike, key=lambda card: (card.name != machine["name"], abs(card.memory - machine["memory"]))
    )
    sizes = [f"--{key}={machine[key]}" for key in ("gpus", "memory", "overhead")]
    return Target([sys.executable, "-m", "gputwin", "run", f"--gpu={card.id}", *sizes, *flags])


def _with_close_sums(virtual: Any, real: Any) -> Any:
    """The virtual result, with the real sums in the place of those that are close to them."""
    if isinstance(virtual, list) and isinstance(real, list) and len(virtual) == len(real):
        return list(map(_with_close_sums, virtual, real))
    if not (isinstance(virtual, dict) and isinstance(real, dict)):
        return virtual
    if "scale" not in virtual or "scale" not in real:
        return {key: _with_close_sums(each, real.get(key)) for key, each in virtual.items()}
    room = _TOLERANCES.get(real["dtype"], _TOLERANCE) * max(real["scale"], 1)
    close = [key for key in ("sum", "scale") if math.isclose(virtual[key], real[key], abs_tol=room)]
    return virtual | {key: real[key] for key in close}

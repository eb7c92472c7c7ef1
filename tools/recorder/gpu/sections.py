"""The files of a recording, the most valuable first."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from probes.operators import CUDNN_OPERATORS, OPERATORS
from tools.recorder.gpu import call_cases, questions
from tools.recorder.gpu.programs.sizes import SIZES
from tools.recorder.jobs import Job
from tools.recorder.target import DATA, Target

_HERE = "tools.recorder.gpu"
Calls = dict[str, list[Any]]
Machine = dict[str, Any]  # What `machine.describe` gives.

_PROGRAM_IMPORTS = ["timm", "torchvision", "peft", "transformers.modeling_utils", "torch._dynamo"]


class Section(NamedTuple):
    function: str
    calls: Callable[[Target, Machine], Calls]
    isolated: bool = False  # Whether each call needs a process of its own.
    timed: bool = False  # If so, it has the GPU to itself.
    # The flags of `gputwin run` for the comparison, or None if gputwin has nothing to compare.
    flags: list[str] | None = None
    env: dict[str, str] | None = None
    imports: list[str] | None = None

    def jobs(self, calls: Calls, workers: int) -> list[Job]:
        keys = list(calls)
        groups = (
            [[key] for key in keys] if self.isolated else [keys[n::workers] for n in range(workers)]
        )
        job = partial(Job, self.function, env=self.env or {}, imports=self.imports or [])
        return [job({key: calls[key] for key in group}, gib=_gib(group)) for group in groups]


def _gib(keys: list[str]) -> float:
    """A program's own size, or else enough for any single call."""
    sizes = {name: gib for programs in SIZES.values() for name, gib in programs.items()}
    return sizes.get(keys[0], 4) if keys else 0


def _checks(target: Target, machine: Machine) -> Calls:
    return {
        "contract": ["-m", "pytest", "-q", "tests/contract"],
        "cupy": ["-m", f"{_HERE}.cupy_check"],
        "microseconds": ["-m", f"{_HERE}.allocation_speed"],
    }


def _bugs(target: Target, machine: Machine) -> Calls:
    cases = json.loads((DATA / "bugs/cases.json").read_text())
    names = [case["name"] for case in cases if case["gpus"] <= machine["gpus"]]
    return {
        " ".join([name, *words]): [str(DATA / f"bugs/{name}.py"), *words]
        for name in names
        for words in ([], ["fixed"])
    }


def _models(target: Target, machine: Machine) -> Calls:
    return {name: [name] for name in machine["models"]}


def _programs(target: Target, machine: Machine) -> Calls:
    """Those that fit the card."""
    return {
        name: [module, name]
        for module, programs in SIZES.items()
        for name, gib in programs.items()
        if gib << 30 <= machine["memory"]
    }


def _opinfo(target: Target, machine: Machine) -> Calls:
    return {name: [name] for name in target.call("tools.recorder.opinfo:names")}


def _lines(lines: Callable[[], Iterable[str]]) -> Callable[[Target, Machine], Calls]:
    return lambda target, machine: {line: [line] for line in lines()}


def _cases(cases: Callable[[], Iterable[tuple[str, str]]]) -> Callable[[Target, Machine], Calls]:
    return lambda target, machine: {"; ".join(case): list(case) for case in cases()}


_answers = partial(Section, f"{_HERE}.answers:answer", flags=[])
_sizes = partial(Section, f"{_HERE}.calls:sizes", flags=["--dry"])
_times = partial(Section, f"{_HERE}.calls:times", timed=True)
_program = partial(
    Section,
    calls=_programs,
    isolated=True,
    imports=_PROGRAM_IMPORTS,
    env={"PYTORCH_NVML_BASED_CUDA_CHECK": "1"},  # Or a library's `is_available()` spoils the fork.
)

SECTIONS = {
    "checks": Section(
        f"{_HERE}.commands:check",
        _checks,
        timed=True,
        env={"GPUTWIN_DRIVER": "nvidia", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    ),
    "bugs": Section(f"{_HERE}.commands:outcome", _bugs, flags=[]),
    "models": Section(
        "probes.memory:model_marks",
        _models,
        isolated=True,
        flags=["--dry"],
        imports=["torch._dynamo"],
    ),
    "operators": _sizes(_cases(lambda: [*CUDNN_OPERATORS, *OPERATORS])),
    "cudnn_device": Section(f"{_HERE}.machine:cudnn_device", lambda target, machine: {"json": []}),
    "corner_cases": _answers(_lines(questions.corner_cases)),
    "assertions": _answers(_lines(questions.assertions), isolated=True),
    "random_numbers": _answers(_lines(questions.random_numbers)),
    "program_memory": _program(f"{_HERE}.steps:marks", flags=["--dry"]),
    "program_times": _program(f"{_HERE}.steps:times", timed=True),
    "program_events": _program(f"{_HERE}.steps:events"),
    "convolution_memory": _sizes(_cases(call_cases.convolutions)),
    "convolution_times": _times(_cases(call_cases.convolutions)),
    "kernel_memory": _sizes(_cases(call_cases.kernels)),
    "kernel_times": _times(_cases(call_cases.kernels)),
    "opinfo": Section(f"{_HERE}.samples:operator", _opinfo, flags=[]),
}

"""What a stack says about an allocation: whose line it is, and what the memory is for."""

import enum
import re
from pathlib import Path
from typing import NamedTuple

from gputwin._runtime.allocator.stacks import Frame


class Category(enum.StrEnum):
    PARAMETERS = "parameters"
    GRADIENTS = "gradients"
    OPTIMIZER_STATE = "optimizer_state"
    ACTIVATIONS = "activations"
    WORKSPACES = "workspaces"
    OTHER = "other"
    UNKNOWN = "unknown"


class Origin(NamedTuple):
    line: Frame | None
    category: Category


_OURS = re.escape(str(Path(__file__).parents[1]))
_FRAMEWORK = re.compile(rf"(^|/)(torch|gputwin/(_\w+|cuda))/|^{_OURS}/|^<frozen |^<eval_with_key")
_LIBRARY = re.compile(r"(site|dist)-packages/|/[lL]ib/python3[.\d]*/|/Lib/")
_WORKSPACE = re.compile(r"[wW]orkspace|BlasHandle|BlasLtHandle|run_conv_plan")
_BACKWARD = re.compile(r"autograd::(python::Python)?Engine|^(_engine_run_)?backward$")
_LOADING = {"_apply", "load_state_dict", "from_pretrained", "to_empty", "flatten_parameters"}


def origin_of(stack: list[Frame]) -> Origin:
    frames = [(file.replace("\\", "/"), line, name) for file, line, name in stack]
    python = [f for f in frames if f[0].endswith((".py", ".ipynb", ">")) and "::" not in f[2]]
    outside = [frame for frame in python if not _FRAMEWORK.search(frame[0])]
    users = [frame for frame in outside if not _LIBRARY.search(frame[0])]
    return Origin(next(iter(users or outside or python), None), _category(frames, python))


def _category(frames: list[Frame], python: list[Frame]) -> Category:
    """The innermost telling frame decides: a recomputed forward pass is inside a backward."""
    if any(_WORKSPACE.search(name) for _, _, name in frames if "::" in name):
        return Category.WORKSPACES
    for file, _, name in frames:
        if name == "forward" and python:
            return Category.ACTIVATIONS
        if _BACKWARD.search(name):
            return Category.GRADIENTS
        if "torch/optim/" in file:
            return Category.OPTIMIZER_STATE
        if name in _LOADING or (
            name == "__init__" and "/data/" not in file and not re.search("gputwin/(_|cuda)", file)
        ):
            return Category.PARAMETERS
    if any("torch/nn/" in file for file, _, _ in python):
        return Category.ACTIVATIONS
    return Category.OTHER if python else Category.UNKNOWN

"""The public names that need PyTorch."""

import importlib
import importlib.util
from typing import Any

from gputwin._pytorch import activation
from gputwin._runtime.runtime import RUNTIME
from gputwin._system import SetupError


def lookup(module: str, name: str) -> Any:
    if name.startswith("_"):  # Tools probe modules for such names.
        raise AttributeError(f"module 'gputwin.cuda.{module}' has no attribute {name!r}")
    if importlib.util.find_spec("torch") is None:
        raise SetupError(f"gputwin.cuda.{module}.{name} needs PyTorch. {activation.NO_TORCH}")
    if RUNTIME.driver.name == "virtual":  # Without a GPU, torch would turn autocast off.
        activation.activate(None, None, None, None)
    return getattr(importlib.import_module(f"torch.cuda.{module}"), name)


def reductions() -> Any:
    if importlib.util.find_spec("torch") is None:
        raise SetupError(f"Sharing a tensor needs PyTorch. {activation.NO_TORCH}")
    return importlib.import_module("gputwin._pytorch.tensor_sharing")

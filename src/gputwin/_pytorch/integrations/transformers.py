"""Transformers, which on a GPU may download compiled kernels from the Hub."""

import importlib.util
import os

from gputwin._imports import when_imported
from gputwin._pytorch.errors import caveat


def apply() -> None:
    when_imported("transformers.integrations.hub_kernels", _note_hub_kernels)


def _note_hub_kernels() -> None:
    if importlib.util.find_spec("kernels") and os.environ.get("USE_HUB_KERNELS") == "0":
        caveat("Transformers uses PyTorch's kernels, where on a GPU it may download its own")

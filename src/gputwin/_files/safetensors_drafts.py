"""Letting safetensors save under the preloaded library, whose redirection it would bypass."""

import os
import sys
from typing import Any

from gputwin._files import preload
from gputwin._imports import when_imported


def patch() -> None:
    if preload.is_loaded():
        when_imported("safetensors", _patch_safetensors)


def _patch_safetensors() -> None:
    """It renames its draft without libc, so it is told where the preloaded library keeps a file."""
    module: Any = sys.modules["safetensors"]
    serialize = module.serialize_file

    def serialize_file(tensor_dict: Any, filename: Any, *args: Any, **kwargs: Any) -> None:
        with open(draft := f"{os.fspath(filename)}.{os.urandom(4).hex()}.tmp", "xb") as file:
            stored = os.readlink(f"/proc/self/fd/{file.fileno()}")
        serialize(tensor_dict, stored, *args, **kwargs)
        os.replace(draft, filename)  # Tensors that were loaded from the old file still map it.

    module.serialize_file = serialize_file

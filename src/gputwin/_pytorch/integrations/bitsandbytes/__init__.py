"""bitsandbytes, tested with 0.50.2. Only its compiled CUDA library is replaced.

Its CUDA back end chooses the kernels and allocates in Python, so that code runs as it is. The
compiled library allocates nothing but the paged optimizers' managed memory.
"""

import sys
from typing import Any

import torch

from gputwin._forkserver import hooks
from gputwin._imports import when_imported
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.patcher import lookup, override
from gputwin._runtime.runtime import RUNTIME


def apply() -> None:
    if "bitsandbytes.cextension" in sys.modules:
        caveat(
            "bitsandbytes was imported before gputwin.activate(), so it has not loaded its CUDA "
            "back end. Its plain PyTorch kernels take more memory, and some are missing"
        )
    else:
        when_imported("bitsandbytes.cuda_specs", _load_cpu_library_instead)


def _load_cpu_library_instead() -> None:
    """`cextension` is about to load a library. With no CUDA specs, it takes the CPU's."""
    if not torch.cuda.is_available():
        return
    specs = sys.modules["bitsandbytes.cuda_specs"]
    get_cuda_specs = lookup(specs, "get_cuda_specs")

    def get_no_specs() -> None:
        """The original initialises CUDA, which fixes the allocator's settings."""
        if hooks.is_shared():  # The runs of `fit` can share the imports that follow.
            _ = RUNTIME.settings
        else:
            get_cuda_specs()

    override(specs, "get_cuda_specs", get_no_specs)

    def add_cuda_functions() -> None:
        from gputwin._pytorch.integrations.bitsandbytes.library import Library

        extension: Any = sys.modules["bitsandbytes.cextension"]
        for module in specs, extension:
            override(module, "get_cuda_specs", get_cuda_specs)
        on_cpu = vars(lookup(extension, "lib")).get("_lib")
        extension.lib = lookup(extension, "CudaBNBNativeLibrary")(Library(on_cpu))

    when_imported("bitsandbytes.cextension", add_cuda_functions)

"""`torch.compile`: Inductor makes its real CUDA code, whose kernels run as Triton's do."""

import importlib.util
import os
import sys
from typing import Any

import torch

from gputwin import _disk
from gputwin._imports import when_imported
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, unsupported
from gputwin._pytorch.integrations.inductor import tuning
from gputwin._pytorch.patcher import Patcher, lookup, override, wrap

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_DEFAULTS = {
    "compile_threads": 1,  # A worker takes longer to start than these kernels take to compile.
    "use_static_cuda_launcher": False,  # It would load machine code through the real driver.
    "autotune_in_subproc": False,
    "bundle_triton_into_fx_graph_cache": False,
    # These hold tuned configurations by a kernel's source alone, or are shared with real GPUs.
    "autotune_local_cache": False,
    "autotune_remote_cache": False,
    "bundled_autotune_remote_cache": False,
    "fx_graph_remote_cache": False,
}


def apply(patcher: Patcher) -> None:
    lookup(torch._C, "_jit_override_can_fuse_on_gpu")(False)
    if not (patcher.is_cuda_wheel and importlib.util.find_spec("triton")):
        when_imported("torch._inductor.compile_fx", _run_eagerly)
        return
    if interfaces := sys.modules.get("torch._dynamo.device_interface"):
        patcher.classes.append(lookup(interfaces, "CudaInterface"))
    _separate_cache()
    # The original goes straight to the real allocator.
    override(torch._C._dynamo.guards, "_empty_strided_cuda", _empty_strided)
    when_imported("torch._inductor.config", _configure)
    when_imported("torch._inductor.codecache", _tag_cache_keys)
    when_imported("torch._inductor.compile_fx", _note_compilations)
    tuning.apply()


def _separate_cache() -> None:
    """Each card has its own, unless the program names another later."""
    start = os.path.join(_disk.cache_folder(), "compiled", "torchinductor_")
    os.environ[_CACHE_VARIABLE] = start

    def name_card() -> None:
        if os.environ.get(_CACHE_VARIABLE, "").startswith(start):
            os.environ[_CACHE_VARIABLE] = start + BRIDGE.planned_card.id

    BRIDGE.for_each_card(name_card)


def _empty_strided(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _configure() -> None:
    """Defaults are changed, since an assignment holds only in the thread that makes it."""
    entries = lookup(sys.modules["torch._inductor.config"], "_config")
    for name, value in _DEFAULTS.items():
        entries[name].default = value


def _tag_cache_keys() -> None:
    """For a program that names a cache of its own, or ships one with `save_cache_artifacts`."""

    @wrap(sys.modules["torch._inductor.codecache"].FxGraphHashDetails, "__init__")
    def tag(initialise: Any, details: Any, *args: Any, **kwargs: Any) -> None:
        initialise(details, *args, **kwargs)
        card = BRIDGE.card  # A card file may change, and keep its name.
        details.virtual_gpu = card.id, card.capability, card.multiprocessors


def _note_compilations() -> None:
    @wrap(sys.modules["torch._inductor.compile_fx"], "compile_fx")
    def compile_fx(inductor: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if _uses_cuda(graph, inputs):
            patches = kwargs.get("config_patches") or {}

            def is_set(name: str) -> bool:
                return bool(patches.get(name, getattr(torch._inductor.config, name)))

            if is_set("cpp_wrapper"):
                unsupported("AOTInductor or Inductor's C++ wrapper")()
            tuning.note_caveats(is_set("max_autotune") or is_set("max_autotune_gemm"))
        return inductor(graph, inputs, *args, **kwargs)


def _run_eagerly() -> None:
    @wrap(sys.modules["torch._inductor.compile_fx"], "compile_fx")
    def compile_fx(inductor: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not _uses_cuda(graph, inputs):
            return inductor(graph, inputs, *args, **kwargs)
        caveat(
            "torch.compile traces but does not fuse, so its memory is eager mode's, which is "
            "higher. Inductor's own code needs torch's CUDA wheel, which brings Triton and needs "
            "no GPU (`pip install torch` gives it)",
            "graph",
        )
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _uses_cuda(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([inputs, values])
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)

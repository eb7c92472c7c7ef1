"""Kernels that would be compiled for the GPU or downloaded. PyTorch's own run in their place."""

import functools
import importlib.util
import os
import sys
from typing import Any

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import caveat


def apply() -> None:
    torch._C._jit_override_can_fuse_on_gpu(False)
    when_imported("torch._inductor.compile_fx", _replace_inductor)
    when_imported("transformers.integrations.hub_kernels", _note_hub_kernels)


def _note_hub_kernels() -> None:
    if importlib.util.find_spec("kernels") and os.environ.get("USE_HUB_KERNELS") == "0":
        caveat("Transformers uses PyTorch's kernels, where on a GPU it may download its own")


def _replace_inductor() -> None:
    """Inductor would emit Triton kernels, so CUDA code is traced and then run eagerly."""
    module: Any = sys.modules["torch._inductor.compile_fx"]
    inductor = module.compile_fx

    @functools.wraps(inductor)
    def compile_fx(graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not _uses_cuda(graph, inputs):
            return inductor(graph, inputs, *args, **kwargs)
        caveat("torch.compile traces but does not fuse, so its memory is eager mode's", "graph")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    module.compile_fx = compile_fx


def _uses_cuda(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([inputs, values])
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)

"""`torch.compile` and the JIT's fuser, which would compile kernels for the GPU."""

import sys
from typing import Any

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.patcher import lookup, wrap


def apply() -> None:
    lookup(torch._C, "_jit_override_can_fuse_on_gpu")(False)
    when_imported("torch._inductor.compile_fx", _replace_inductor)


def _replace_inductor() -> None:
    """Inductor would emit Triton kernels, so CUDA code is traced and then run eagerly."""

    @wrap(sys.modules["torch._inductor.compile_fx"], "compile_fx")
    def compile_fx(inductor: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not _uses_cuda(graph, inputs):
            return inductor(graph, inputs, *args, **kwargs)
        caveat("torch.compile traces but does not fuse, so its memory is eager mode's", "graph")
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def _uses_cuda(graph: Any, inputs: Any) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([inputs, values])
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in leaves)

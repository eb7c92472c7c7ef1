"""Triton's compiler, which needs no GPU. It is made to keep the IR that the host runs."""

import re
import tempfile
from collections.abc import Callable
from typing import Any

from triton._C.libtriton import ir, passes
from triton.backends.nvidia.compiler import CUDABackend

from gputwin._pytorch.patcher import wrap

IR_KEY = "gputwin_ir"  # In a compiled kernel's metadata.
_CACHE_TAG = "gputwin-1"  # So that a real GPU never finds these kernels, even in a shared cache.
# Inductor's kernels need no machine code. Only its templates can lack shared memory.
_INDUCTORS = re.compile(r"triton_(poi|red|per|spl|for|unk)_(fused|\d+$)|triton_$")
_INDUCTORS_TEMPLATE = re.compile(r"triton_tem_(fused|\d+$)")
_NO_RESOURCES = {
    **dict.fromkeys(("shared", "tmem_size", "global_scratch_size", "profile_scratch_size"), 0),
    **dict.fromkeys(("global_scratch_align", "profile_scratch_align"), 1),
    "tensordesc_meta": None,
}

_Stage = Callable[[Any, dict[str, Any]], Any]


def patch() -> None:
    @wrap(CUDABackend, "hash")
    def tagged_hash(usual: Any, backend: Any) -> str:
        return f"{usual(backend)}-{_CACHE_TAG}"

    @wrap(CUDABackend, "add_stages")
    def add_stages(usual: Any, backend: Any, stages: dict[str, _Stage], *args: Any) -> None:
        usual(backend, stages, *args)
        if "ttir" in stages:  # Gluon has none.
            stages.update({name: _adapted(name, stage) for name, stage in stages.items()})


def _adapted(name: str, stage: _Stage) -> _Stage:
    def run(source: Any, metadata: dict[str, Any]) -> Any:
        if name == "ttir":
            module = stage(source, metadata)
            metadata |= {IR_KEY: _generic_form(module), "name": module.get_entry_func_name()}
            if _INDUCTORS.match(metadata["name"]):
                metadata |= _NO_RESOURCES
            return module
        is_machine_code = name in ("ptx", "cubin")
        kernel = metadata.get("name", "")
        if _INDUCTORS.match(kernel) or (is_machine_code and _INDUCTORS_TEMPLATE.match(kernel)):
            return b"" if name == "cubin" else ""
        return stage(source, metadata)

    return run


def _generic_form(module: Any) -> str:
    """Of a copy, with tensor descriptors turned into pointers, as for a card without TMA."""
    context = module.context
    with tempfile.NamedTemporaryFile("w", suffix=".ttir") as file:
        file.write(text := str(module))
        file.flush()
        copy = ir.parse_mlir_module(file.name, context)
    if "tensordesc" in text:
        manager = ir.pass_manager(context)
        passes.ttir.add_rewrite_tensor_descriptor_to_pointer(manager)
        passes.common.add_canonicalizer(manager)
        passes.common.add_cse(manager)
        manager.run(copy, "gputwin")
    # The bindings cannot ask for the generic syntax, but MLIR uses it for a module that is invalid,
    # as a function with no terminator makes this one.
    builder = ir.builder(context)
    signature = builder.get_function_ty([], [])
    unfinished = builder.get_or_insert_function(copy, "unfinished", signature, "private", False)
    copy.push_back(unfinished)
    unfinished.add_entry_block()
    return str(copy)

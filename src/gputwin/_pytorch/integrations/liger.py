"""Liger, tested with 0.8.7. Its Triton kernels run as any do, but it has others that cannot."""

import sys
from typing import Any

from gputwin._imports import when_imported
from gputwin._pytorch.errors import caveat, unsupported
from gputwin._pytorch.patcher import lookup, wrap

_DISPATCH = "liger_kernel.backends.dispatch"
_NEED_A_GPU = "nvidia-cutedsl", "nvidia-cutile"  # Liger prefers them where they are installed.


def apply() -> None:
    when_imported(_DISPATCH, _prefer_triton)


def _prefer_triton() -> None:
    dispatch = sys.modules[_DISPATCH]

    @wrap(dispatch, "resolve_impl")
    def resolve(usual: Any, op_name: str, *args: Any, **kwargs: Any) -> Any:
        chosen = usual(op_name, *args, **kwargs)
        if not chosen.impl_name.startswith(_NEED_A_GPU):
            return chosen
        in_triton = lookup(dispatch, "get_registered")(op_name, "nvidia-triton")
        if in_triton is None:
            unsupported(f"Liger's {chosen.impl_name} kernel for {op_name}")()
        caveat(
            f"Liger ran its Triton kernel for {op_name}, where on a GPU it takes that of "
            f"{chosen.impl_name}, which may need more or less memory"
        )
        return in_triton

"""Which dtypes PyTorch's CUDA kernels refuse. Their host code decides, so no GPU is needed."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tools.recorder import opinfo

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2"),
    )
]
REFUSAL = re.compile(r"\"([^\"]+)\" not implemented for '(\w+)'")
SAMPLES = 6

# An operator, the dtypes of its inputs, and the kernel that refused them (None: accepted).
Outcome = tuple[str, str, str | None]


class Watcher(TorchDispatchMode):
    """Notes how each operator on dense CUDA tensors ends."""

    def __init__(self) -> None:
        super().__init__()
        self.outcomes: set[Outcome] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        plain = all(t.is_cuda and t.layout == torch.strided and t.numel() for t in tensors)
        if not tensors or not plain or any(isinstance(leaf, torch.dtype) for leaf in leaves):
            return func(*args, **kwargs)
        names = ",".join(a.name for a in func._schema.arguments if not a.is_out)
        operator = f"{func._schema.name.removeprefix('aten::').rstrip('_')}({names})"
        dtypes = ",".join(dict.fromkeys(str(t.dtype).removeprefix("torch.") for t in tensors))
        try:
            result = func(*args, **kwargs)
        except NotImplementedError as error:
            if refusal := REFUSAL.search(str(error)):
                self.outcomes.add((operator, dtypes, ":".join(refusal.groups())))
            raise
        if tensors[0].numel() > 1:  # Kernels often skip one-element inputs before they dispatch.
            self.outcomes.add((operator, dtypes, None))
        return result


def attempt(watcher: Watcher, operator: Any, sample: Any, dtype: torch.dtype) -> None:
    def upload(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return (value.to(dtype) if value.is_floating_point() else value).cuda()

    try:
        moved = sample.transform(upload)
        with watcher:
            operator(moved.input, *moved.args, **moved.kwargs)
    except Exception:  # Only the refusals that the watcher has noted matter.
        return


def outcomes(name: str) -> Iterator[dict[str, list[Outcome]]]:
    """Yields all that is known after each dtype, since some kernels crash on the stand-in."""
    operator, watcher = opinfo.operators()[name], Watcher()
    for dtype in DTYPES:
        # The database cannot make samples of a dtype that it does not list, so convert others.
        source = dtype if dtype in operator.supported_dtypes("cpu") else torch.float32
        samples = opinfo.cpu_samples(operator, source, 4 * SAMPLES)
        for sample in samples[:: -max(1, len(samples) // SAMPLES)]:
            attempt(watcher, operator, sample, dtype)
        yield {"outcomes": list(watcher.outcomes)}

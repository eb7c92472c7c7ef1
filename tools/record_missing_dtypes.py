"""Record which dtypes PyTorch's CUDA kernels refuse: `python record_missing_dtypes.py OUT.json`.

Run it with a CUDA build of torch and a CUDA driver, not under gputwin. The refusals come from the
kernels' host code, so a driver that launches nothing serves as well as a GPU. The result is
`src/gputwin/_pytorch/missing_dtypes.json`.
"""

import collections
import itertools
import json
import multiprocessing
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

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
SECONDS = 120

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


def work_from(first: int, pipe: Any) -> None:
    warnings.simplefilter("ignore")
    for index, operator in enumerate(op_db[first:], first):
        print(f"{index + 1}/{len(op_db)} {operator.name}", file=sys.stderr, flush=True)
        pipe.send((index, set()))
        signal.alarm(SECONDS)
        for dtype in DTYPES:
            # The database cannot make samples of a dtype that it does not list, so convert others.
            source = dtype if dtype in operator.supported_dtypes("cpu") else torch.float32
            try:
                samples = list(itertools.islice(operator.sample_inputs("cpu", source), 4 * SAMPLES))
            except Exception:
                continue
            watcher = Watcher()
            for sample in samples[:: -max(1, len(samples) // SAMPLES)]:
                attempt(watcher, operator, sample, dtype)
            pipe.send((index, watcher.outcomes))


def all_outcomes() -> Iterator[Outcome]:
    """A worker that crashes or hangs is replaced by one that starts at the next operator."""
    context, index = multiprocessing.get_context("spawn"), -1
    while index + 1 < len(op_db):
        here, there = context.Pipe(duplex=False)
        worker = context.Process(target=work_from, args=(index + 1, there))
        worker.start()
        there.close()
        try:
            while True:
                index, outcomes = here.recv()
                yield from outcomes
        except EOFError:
            worker.join()


def main() -> None:
    seen = collections.defaultdict(set)
    for name, dtypes, refusal in all_outcomes():
        seen[name, dtypes].add(refusal)
    table: dict[str, dict[str, list[str]]] = {}
    for (name, dtypes), refusals in sorted(seen.items()):
        if None not in refusals:
            table.setdefault(name, {}).setdefault(min(refusals), []).append(dtypes)
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(row)}" for name, row in table.items())
    Path(sys.argv[1]).write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()

"""Inductor's choices that rest on timing a GPU. Each takes the first candidate that works."""

import sys
from typing import Any

from gputwin._imports import when_imported
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.patcher import override, wrap


def apply() -> None:
    when_imported("torch._inductor.runtime.benchmarking", _time_nothing)
    when_imported("torch._inductor.runtime.triton_heuristics", _take_first_configuration)
    when_imported("torch._inductor.select_algorithm", _take_first_algorithm)
    when_imported("torch._inductor.fx_passes.pad_mm", _never_pad)


def note_caveats(max_autotune: bool) -> None:
    caveat(
        "torch.compile timed nothing, so the figures lack what tuning takes on a kernel's first "
        "call, and the padded copies that it may choose for matrices of odd sizes"
    )
    if max_autotune:
        caveat(
            "max-autotune picked without timing: cuBLAS or cuDNN where they are candidates, and "
            "else the first Triton template that compiles"
        )


def _time_nothing() -> None:
    benchmarker = sys.modules["torch._inductor.runtime.benchmarking"].benchmarker
    override(benchmarker, "benchmark_gpu", lambda *args, **kwargs: 1.0)


def _take_first_configuration() -> None:
    """A user's configurations are all kept, since the first may need too much shared memory."""
    module: Any = sys.modules["torch._inductor.runtime.triton_heuristics"]

    @wrap(module.CachingAutotuner, "__init__")
    def create(initialise: Any, tuner: Any, *args: Any, **kwargs: Any) -> None:
        initialise(tuner, *args, **kwargs)
        tuner.inductor_meta = {**tuner.inductor_meta, "coordinate_descent_tuning": False}
        if tuner.heuristic_type != module.HeuristicType.USER_AUTOTUNE:
            tuner.configs = tuner.configs[:1]


def _take_first_algorithm() -> None:
    module: Any = sys.modules["torch._inductor.select_algorithm"]

    @wrap(module.AlgorithmSelectorCache, "__call__")
    def select(
        usual: Any, cache: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any
    ) -> Any:
        if len(choices) > 1 and choices[0].layout.device.type == "cuda":
            libraries = [c for c in choices if isinstance(c, module.ExternKernelCaller)]
            choices = libraries[:1] or [next(filter(_compiles, choices), choices[0])]
        return usual(cache, name, choices, *args, **kwargs)


def _compiles(choice: Any) -> bool:
    """A real tuner passes over a template that fails, for whatever reason."""
    try:
        choice.precompile()
    except Exception:
        return False
    return True


def _never_pad() -> None:
    """Inductor times a padded product only if this holds."""
    module = sys.modules["torch._inductor.fx_passes.pad_mm"]
    override(module, "is_mm_compute_bound", lambda *args, **kwargs: False)

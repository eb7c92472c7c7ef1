"""Triton on the virtual GPU: its real compiler runs for the card, and `_triton` runs the result."""

import os
import sys
from typing import Any

from gputwin import _disk
from gputwin._imports import when_imported
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.patcher import wrap


def apply() -> None:
    when_imported("triton", _patch)


def _patch() -> None:
    from gputwin._pytorch.integrations.triton import compiler, driver

    triton: Any = sys.modules["triton"]
    os.environ["TRITON_CACHE_DIR"] = os.path.join(_disk.cache_folder(), "compiled", "triton")
    compiler.patch()
    triton.runtime.driver.set_active(driver.Driver())

    @wrap(triton.runtime.autotuner.Autotuner, "_bench")
    def try_configuration(bench: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.do_bench = driver.repeat_untimed
        return bench(tuner, *args, **kwargs)

    when_imported("triton.runtime.interpreter", _note_interpreter)


def _note_interpreter() -> None:
    @wrap(sys.modules["triton.runtime.interpreter"].GridExecutor, "__call__")
    def launch(interpret: Any, *args: Any, **kwargs: Any) -> Any:
        caveat("TRITON_INTERPRET is set, so Triton's kernels are not compiled or checked", "call")
        return interpret(*args, **kwargs)

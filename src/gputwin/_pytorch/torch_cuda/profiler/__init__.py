"""`torch.profiler`, whose CUDA half would need CUPTI and a driver.

Only its CPU half runs. Under `--time`, the kernels are added to that from the predicted clock.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import wrap
from gputwin._runtime.record import TIME_VARIABLE, Prediction


def apply() -> None:
    has_clock = os.environ.get(TIME_VARIABLE) == Prediction.CLOCK

    @wrap(torch.autograd.profiler.profile, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        on_cpu: dict[str, object] = {"use_cuda": False} if kwargs.get("use_cuda") else {}
        if wants_gpu := bool(on_cpu) or kwargs.get("use_device") == "cuda":
            on_cpu |= {"use_device": None, "use_cpu": True}
        original(self, *args, **kwargs | on_cpu)
        if not self.enabled:
            return
        self.kineto_activities.discard(ProfilerActivity.CUDA)
        if wants_gpu and has_clock:
            self.use_device, self.use_cpu = "cuda", kwargs.get("use_cpu", True)
        elif wants_gpu:
            caveat(
                "torch.profiler records the host's operators only, and no kernels or GPU memory. "
                "With --time it has the kernels"
            )

    if has_clock:
        _follow_clock()


def _follow_clock() -> None:
    from gputwin._pytorch.torch_cuda.profiler.results import Results
    from gputwin._pytorch.torch_cuda.profiler.timeline import Recording

    running: list[Recording] = []  # PyTorch allows one profiler at a time.

    @wrap(torch.autograd, "_supported_activities")
    def supported(original: Any) -> set[Any]:
        return {*original(), ProfilerActivity.CUDA}

    @wrap(torch.autograd.profiler.profile, "_start_trace")
    def start(original: Any, self: Any) -> None:
        original(self)
        if self.use_device == "cuda" and (schedule := BRIDGE.session().monitor.schedule):
            caveat(
                "torch.profiler shows predicted times, in which data loading and other work on "
                "the CPU take none" + ", and it does not record GPU memory" * self.profile_memory
            )
            running.append(Recording(schedule, shows_operators=self.use_cpu))
            native.set_profiling(True)

    @wrap(torch.autograd.profiler.profile, "toggle_collection_dynamic")
    def toggle(original: Any, self: Any, enabled: bool, activities: Iterable[Any]) -> Any:
        chosen = set(activities)
        if running and ProfilerActivity.CUDA in chosen:
            running[-1].set_listening(enabled)
        return original(self, enabled, chosen - {ProfilerActivity.CUDA})

    @wrap(torch.autograd.profiler, "_disable_profiler")
    def stop(original: Any) -> Any:
        if not running:
            return original()
        native.set_profiling(False)
        recording = running.pop()
        recording.set_listening(False)
        return Results(original(), recording)

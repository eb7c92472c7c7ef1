"""`torch.profiler`, whose CUDA half would need CUPTI and a driver."""

import functools
from typing import Any

import torch

from gputwin._pytorch.bridge import caveat


def apply() -> None:
    profile, activity = torch.autograd.profiler.profile, torch.profiler.ProfilerActivity
    usual = profile.__init__

    @functools.wraps(usual)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("use_device") == "cuda":
            caveat("torch.profiler records the host's operators only, and no kernels or GPU memory")
            kwargs |= {"use_device": None, "use_cpu": True}
        usual(self, *args, **kwargs)
        if self.enabled:
            self.kineto_activities.discard(activity.CUDA)

    profile.__init__ = init

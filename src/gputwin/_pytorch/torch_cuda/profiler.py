"""`torch.profiler`, whose CUDA half would need CUPTI and a driver."""

from typing import Any

import torch

from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.patcher import wrap


def apply() -> None:
    @wrap(torch.autograd.profiler.profile, "__init__")
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("use_device") == "cuda":
            caveat("torch.profiler records the host's operators only, and no kernels or GPU memory")
            kwargs |= {"use_device": None, "use_cpu": True}
        original(self, *args, **kwargs)
        if self.enabled:
            self.kineto_activities.discard(torch.profiler.ProfilerActivity.CUDA)

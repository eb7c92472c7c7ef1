"""Putting the bridge in place, in a process that has imported torch."""

import torch

from gputwin._drivers.virtual.machine import Machine
from gputwin._pytorch import build
from gputwin._system import SetupError


def install(machine: Machine) -> None:
    native, entries = build.load()
    if native.autograd_has_started():
        raise SetupError(
            "gputwin.activate() must come before the first backward pass, which is when PyTorch's "
            "autograd engine counts its devices"
        )
    if torch.cuda.is_initialized():
        raise SetupError("gputwin.activate() must come before PyTorch starts to use a real GPU")

    from gputwin._pytorch import patches, registration
    from gputwin._pytorch.backend import Backend
    from gputwin._pytorch.bridge import BRIDGE

    BRIDGE.open(native, machine.card)
    backend = Backend(entries)
    native.install(backend, torch._C._dynamo.eval_frame.set_eval_frame)
    registration.register(entries)
    patches.apply(backend)

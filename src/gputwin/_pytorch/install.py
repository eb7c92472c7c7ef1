"""Putting the bridge in place, in a process that has imported torch."""

import os

import torch

from gputwin._drivers.virtual.machine import Machine
from gputwin._pytorch import catalog, compat
from gputwin._pytorch.native import build
from gputwin._runtime.record import TIME_VARIABLE
from gputwin._system import SetupError, keep_freed_memory


def install(machine: Machine) -> None:
    profile = compat.profile()
    entries = build.load()
    try:
        _connect(machine, profile, entries)
    except (AttributeError, ImportError, RuntimeError, TypeError) as error:
        if isinstance(error, SetupError) or not compat.is_newer_than_known():
            raise
        raise compat.MismatchError(f"patching it failed ({error!r})") from error


def _connect(machine: Machine, profile: compat.Profile, entries: list[catalog.Entry]) -> None:
    # All of these import the compiled module, which only now exists.
    from gputwin._pytorch import attribution, dry_run, integrations, resuming, steps, torch_cuda
    from gputwin._pytorch.backend import Backend
    from gputwin._pytorch.bridge import BRIDGE
    from gputwin._pytorch.errors import caveat
    from gputwin._pytorch.native import bridge as native
    from gputwin._pytorch.ops.families import FAMILIES
    from gputwin._pytorch.ops.registration import Registration
    from gputwin._pytorch.ops.registry import Registry
    from gputwin._pytorch.options import OPTIONS
    from gputwin._pytorch.patcher import Patcher, lookup

    if native.autograd_has_started():
        raise SetupError(
            "gputwin.activate() must come before the first backward pass, which is when PyTorch's "
            "autograd engine counts its devices"
        )
    if torch.cuda.is_initialized():
        raise SetupError("gputwin.activate() must come before PyTorch starts to use a real GPU")

    registry = Registry(FAMILIES, entries, profile)
    registration = Registration(registry, entries, compat.missing_dtypes(profile))
    BRIDGE.open(machine.card, profile)
    backend, patcher = Backend(registry), Patcher()
    native.install(backend, lookup(torch._C._dynamo.eval_frame, "set_eval_frame"))
    predicts_time = bool(os.environ.get(TIME_VARIABLE))
    registration.register(bool(OPTIONS.dry), predicts_time)
    torch_cuda.apply(patcher, backend)
    integrations.apply(patcher, registration)
    attribution.apply()
    if predicts_time:  # Before a step limit, which ends the program from the same hook.
        steps.tell_schedule()
    dry_run.apply()
    patcher.finish()
    resuming.prepare()
    if not OPTIONS.dry:
        keep_freed_memory()
    if compat.is_newer_than_known():
        caveat(
            f"torch {compat.version()} is newer than this gputwin, which imitates {profile}: "
            "figures and errors may differ from those of its CUDA build"
        )

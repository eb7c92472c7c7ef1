"""Switching the bridge on. Every process under `gputwin run` imports this, so it stays light."""

import functools
import os
import sys
from types import TracebackType
from typing import TYPE_CHECKING, Any

from gputwin._files import renames, safetensors_drafts
from gputwin._forkserver import hooks
from gputwin._imports import when_imported
from gputwin._pytorch import flash_attn_finder
from gputwin._pytorch.environment import child_environment, share_cores
from gputwin._pytorch.options import OPTIONS
from gputwin._system import SetupError

if TYPE_CHECKING:
    from gputwin._drivers.virtual.machine import Machine

_NO_TRITON = "torch's CPU wheel has no Triton: pip install triton, which needs no GPU here"
_installed = False


def _serve_nvml() -> None:
    from gputwin._management import nvml

    nvml.patch()


def _without_torch() -> str:
    """What to do about it, if there is no torch."""
    import importlib.util

    from gputwin import _installation

    return "" if importlib.util.find_spec("torch") else _installation.no_torch()


def require_torch(purpose: str = "") -> None:
    if advice := _without_torch():
        raise SetupError(f"{purpose} needs PyTorch. {advice}" if purpose else advice)


def import_torch() -> Any:
    """Raises SetupError with what to do, where that fails."""
    require_torch()
    try:
        import torch
    except (ImportError, OSError) as error:
        raise SetupError(f"torch is installed, but importing it fails: {error}") from error
    return torch


def activate(
    gpu: str | None, gpus: int | None, memory: int | str | None, overhead: int | str | None
) -> None:
    from gputwin._drivers.virtual.machine import Machine

    hooks.before_using_card()
    asked = Machine.from_environment(gpu, gpus, memory, overhead)
    require_torch()
    import torch  # noqa: F401  # Under `gputwin run`, this installs the bridge.

    _install(asked)
    os.environ.update(child_environment(asked))
    when_imported("pynvml", _serve_nvml)
    flash_attn_finder.install()


def activate_lazily(machine: "Machine") -> None:
    """As `activate`, for a process that may never import torch."""
    os.environ.update(child_environment(machine))
    _watch_imports()


def _watch_imports() -> None:
    when_imported("pynvml", _serve_nvml)
    flash_attn_finder.install()
    when_imported("torch", _install_or_exit)


@functools.cache
def activate_on_import() -> None:
    """`gputwin.pth` and `sitecustomize` both call this, since Python may pass over either."""
    renames.patch()
    safetensors_drafts.patch()
    if OPTIONS.dry:
        from gputwin._pytorch.dry_run import weights

        weights.watch_imports()
    if os.environ.get(hooks.VARIABLE):
        from gputwin._forkserver import client

        client.start()
    _watch_imports()
    usual = sys.excepthook

    def explain(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        # Another of the program's libraries may come before torch.
        advice = missing and (_without_torch() or _NO_TRITON * (missing == "triton"))
        if not (advice and missing == "torch"):
            usual(kind, error, trace)
        if advice:
            print(f"gputwin: {advice}", file=sys.stderr)

    sys.excepthook = explain


def _install_or_exit() -> None:
    """An exception would look like a failed import, which many programs pass over."""
    from gputwin._drivers.virtual.machine import Machine

    try:
        _install(Machine.from_environment())
    except (SetupError, ValueError) as error:
        print(f"gputwin: {error}", file=sys.stderr)
        raise SystemExit(2) from None


def _install(machine: "Machine") -> None:
    global _installed
    from gputwin._drivers.virtual.driver import VirtualDriver
    from gputwin._runtime.runtime import RUNTIME

    driver = (
        RUNTIME.driver
        if _installed
        else RUNTIME.use_driver(VirtualDriver(machine, bool(OPTIONS.dry)))
    )
    if not isinstance(driver, VirtualDriver):
        raise SetupError("this process already uses a real GPU, so it cannot have virtual ones")
    if driver.machine != machine:
        raise SetupError(f"this process already has {driver.machine}, so it cannot have {machine}")
    if not _installed:
        from gputwin._pytorch import install

        install.install(machine)
        share_cores()
        _installed = True

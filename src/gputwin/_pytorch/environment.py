"""The environment in which child processes get the virtual GPUs. This module stays light."""

import os
import sys
from typing import TYPE_CHECKING

from gputwin import _disk
from gputwin._pytorch.options import MACHINE_VARIABLE

if TYPE_CHECKING:
    from gputwin._drivers.virtual.machine import Machine

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def child_environment(machine: "Machine") -> dict[str, str]:
    """The variables with which every Python process gets this machine's GPUs."""
    defaults = {
        MACHINE_VARIABLE: os.urandom(8).hex(),
        "USE_HUB_KERNELS": "0",  # Transformers would download compiled CUDA kernels.
    }
    chosen = {name: os.environ.get(name) or value for name, value in defaults.items()}
    paths = {"PYTHONPATH": _put_first(_STARTUP, "PYTHONPATH"), "PATH": _put_first(_tools(), "PATH")}
    return machine.environment() | chosen | paths | {"GPUTWIN_ACTIVE": "1"}  # See gputwin.pth.


def other_pythons(records: str) -> list[str]:
    """Those without gputwin that imported torch, as `sitecustomize` has noted."""
    if not os.path.exists(path := os.path.join(records, "other-pythons")):
        return []
    with open(path, errors="replace") as file:
        return sorted(set(file.read().splitlines()))


def _put_first(folder: str, variable: str) -> str:
    others = [path for path in os.environ.get(variable, "").split(os.pathsep) if path != folder]
    return os.pathsep.join(filter(None, [folder, *others]))


def _tools() -> str:
    """A folder with an `nvidia-smi` that runs in this Python."""
    import contextlib
    import shlex
    import zlib

    folder = os.path.join(
        _disk.cache_folder(), f"tools-{zlib.crc32(os.fsencode(sys.executable)):08x}"
    )
    path = os.path.join(folder, "nvidia-smi")
    command = f"{shlex.quote(sys.executable)} -m gputwin._management.smi"
    if not os.access(path, os.X_OK):
        with contextlib.suppress(OSError):  # The bridge, which needs the cache more, says why.
            os.makedirs(folder, exist_ok=True)
            _disk.write_atomically(path, os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            os.chmod(path, 0o755)
    return folder


def share_cores() -> None:
    """OpenMP's idle workers spin, which makes processes side by side ten times slower.

    OpenMP reads this as torch is imported, so a process that has torch sets it for its children.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")

"""Which driver a process gets."""

import os

from gputwin._drivers.protocol import Driver
from gputwin._system import SetupError


def choose_driver() -> Driver:
    name = os.environ.get("GPUTWIN_DRIVER") or "virtual"
    if name != "virtual":
        raise SetupError(f"GPUTWIN_DRIVER must be 'virtual', not {name!r}")
    from gputwin._drivers.virtual.driver import VirtualDriver
    from gputwin._drivers.virtual.machine import Machine

    return VirtualDriver(Machine.from_environment())

"""Who uses how much of each virtual card."""

import os
from typing import NamedTuple

from gputwin._drivers.protocol import DeviceProperties
from gputwin._drivers.virtual.machine import Machine
from gputwin._runtime.record import FOLDER_VARIABLE, read_records
from gputwin._runtime.runtime import RUNTIME

DRIVER_VERSION, CUDA_VERSION = "580.95.05", (13, 0)


class Reading(NamedTuple):
    slot: int
    card: DeviceProperties
    processes: dict[int, int]  # Bytes, by process id.

    @property
    def uuid(self) -> str:
        return f"GPU-{self.card.uuid}"

    @property
    def bus_id(self) -> str:
        return f"00000000:{self.card.pci_bus_id:02X}:00.0"

    @property
    def used(self) -> int:
        return min(sum(self.processes.values()), self.card.total_memory)


def read() -> list[Reading]:
    """All of the machine's cards, whatever CUDA_VISIBLE_DEVICES says."""
    machine, folder = Machine.from_environment(), os.environ.get(FOLDER_VARIABLE, "")
    users: dict[str, dict[int, int]] = {machine.uuid(slot): {} for slot in range(machine.gpus)}
    for record in read_records(folder) if os.path.isdir(folder) else ():
        for device in record.devices if os.path.exists(f"/proc/{record.pid}") else ():
            users.get(device.uuid, {})[record.pid] = machine.card.overhead + device.reserved_now
    for index in range(RUNTIME.session().device_count) if RUNTIME.initialized else ():
        users.get(RUNTIME.driver.properties(index).uuid, {}).update(
            RUNTIME.driver.process_memory(index)
        )
    return [Reading(slot, machine.properties(slot), own) for slot, own in enumerate(users.values())]

"""Finding ranks that take memory on another rank's GPU."""

from collections.abc import Iterator

from gputwin._checks.findings import Finding, Location
from gputwin._drivers.virtual.machine import Machine
from gputwin._runtime.record import GpuUse
from gputwin._runtime.record_reader import ProcessRecord
from gputwin._units import format_size


def findings(
    records: list[ProcessRecord], machine: Machine
) -> Iterator[tuple[ProcessRecord, Finding]]:
    """A rank's own GPUs are those on which it runs collectives."""
    taken = {slot for record in records for slot in _uses(record, GpuUse.COLLECTIVES)}
    for record in records:
        own = _uses(record, GpuUse.COLLECTIVES)
        meant = own | _uses(record, GpuUse.INTENDED)
        peaks = {device.uuid: device.reserved for device in record.devices}
        for slot, place in _uses(record, GpuUse.CONTEXT).items() if own else ():
            if slot in taken and slot not in meant:
                size = machine.card.overhead + peaks.get(machine.uuid(slot), 0)
                finding = Finding(
                    "stray-context",
                    f"the rank of GPU {min(own)} takes {format_size(size)} of GPU {slot}, which "
                    "is another rank's",
                    "call torch.cuda.set_device() first, in each thread that uses CUDA, and give "
                    "torch.load() a map_location",
                    (place._replace(role=f"first use of GPU {slot}"),),
                )
                yield record, finding


def _uses(record: ProcessRecord, use: GpuUse) -> dict[int, Location]:
    return {slot: place for (kind, slot), place in record.gpu_uses.items() if kind == use}

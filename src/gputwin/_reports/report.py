"""What a run found, merged from the records of all its processes."""

import collections
import dataclasses
import json
from collections.abc import Iterable

from gputwin._drivers.virtual.machine import Machine
from gputwin._runtime.record import DevicePeaks, ProcessRecord, spell_caveat

SCHEMA = 1


@dataclasses.dataclass
class Device:
    index: int  # In the machine, whatever CUDA_VISIBLE_DEVICES made a process call it.
    name: str
    capacity: int
    overhead: int
    out_of_memory: bool
    peak_allocated: int
    peak_requested: int
    peak_reserved: int


@dataclasses.dataclass
class Process:
    pid: int
    command: list[str]
    devices: list[Device]


@dataclasses.dataclass
class Report:
    exit_code: int
    signal: str | None
    seconds: float
    devices: list[Device]
    processes: list[Process]
    findings: list[dict[str, object]]
    caveats: list[str]

    def to_json(self) -> bytes:
        return json.dumps({"schema": SCHEMA, **dataclasses.asdict(self)}, indent=1).encode() + b"\n"


def merge(
    machine: Machine,
    records: Iterable[ProcessRecord],
    exit_code: int,
    signal: str | None,
    seconds: float,
) -> Report:
    slots = {machine.uuid(slot): slot for slot in range(machine.gpus)}
    users: dict[int, list[DevicePeaks]] = {slot: [] for slot in slots.values()}
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    processes = []
    for record in records:
        used = sorted((slots[peaks.uuid], peaks) for peaks in record.devices if peaks.uuid in slots)
        for slot, peaks in used:
            users[slot].append(peaks)
        if used:
            devices = [_device(machine, slot, [peaks]) for slot, peaks in used]
            processes.append(Process(record.pid, record.command, devices))
        for text, unit, count in record.caveats:
            counts[text, unit] += count
    caveats = [spell_caveat(text, unit, count) for (text, unit), count in counts.items()]
    for slot, group in users.items():
        if (sharers := sum(peaks.reserved > 0 for peaks in group)) > 1:
            caveats.append(
                f"{sharers} processes used GPU {slot}. Each had all of its memory, "
                "and its peaks are the largest process's"
            )
    devices = [_device(machine, slot, group) for slot, group in users.items()]
    return Report(exit_code, signal, round(seconds, 3), devices, processes, [], caveats)


def _device(machine: Machine, slot: int, users: list[DevicePeaks]) -> Device:
    return Device(
        index=slot,
        name=machine.card.name,
        capacity=machine.card.memory,
        overhead=machine.card.overhead,
        out_of_memory=any(peaks.failures for peaks in users),
        peak_allocated=max((peaks.allocated for peaks in users), default=0),
        peak_requested=max((peaks.requested for peaks in users), default=0),
        peak_reserved=max((peaks.reserved for peaks in users), default=0),
    )

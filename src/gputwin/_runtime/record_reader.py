"""Reading the records that `record.py` writes, in the launcher."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from gputwin import _disk
from gputwin._checks.findings import Finding, Location
from gputwin._runtime.allocator.ledger import (
    DEVICE_SLOTS,
)
from gputwin._runtime.record import GpuUse, Progress


class DevicePeaks(NamedTuple):
    uuid: str
    settings: str
    journal: str  # The start of its parts' names.
    allocated: int
    requested: int
    reserved: int
    failures: int


class ProcessRecord(NamedTuple):
    pid: int
    command: list[str]
    prefix: str  # Of its files' names.
    devices: list[DevicePeaks]
    caveats: list[tuple[str, str, int]]  # The text, the unit and the count.
    findings: list[tuple[Finding, int]]
    waits: list[tuple[Location, int]]
    progress: dict[Progress, int]
    card_reads: list[tuple[str, str, int]]  # What was asked about the card, the file and the line.
    gpu_uses: dict[tuple[GpuUse, int], Location]  # The first of each kind, by the GPU's index.


def read_records(folder: str) -> Iterator[ProcessRecord]:
    """The records in a folder, oldest first."""
    for name in sorted(os.listdir(folder)):
        if name.endswith(".jsonl") and (record := read_record(os.path.join(folder, name[:-6]))):
            yield record


def read_record(prefix: str) -> ProcessRecord | None:
    lines = list(_disk.read_json_lines(f"{prefix}.jsonl"))
    with open(f"{prefix}.slots", "rb") as numbers:
        slots = memoryview(numbers.read()).cast("q")
    if not lines:
        return None
    record = ProcessRecord(lines[0]["pid"], lines[0]["command"], prefix, [], [], [], [], {}, [], {})
    for line in lines:
        counts = slots[line["slot"] : line["slot"] + DEVICE_SLOTS]
        if "device" in line:
            journal = f"{prefix}.{line['device']}"
            record.devices.append(DevicePeaks(line["uuid"], line["settings"], journal, *counts))
        elif "caveat" in line:
            record.caveats.append((line["caveat"], line["unit"], counts[0]))
        elif "progress" in line and counts[0]:
            record.progress[Progress(line["progress"])] = counts[0]
        elif "card_read" in line:
            record.card_reads.append(tuple(line["card_read"]))
        elif "gpu_use" in line:
            use, slot, place = line["gpu_use"]
            record.gpu_uses[GpuUse(use), slot] = Location(*place)
        elif "wait" in line:
            record.waits.append((Location(*line["wait"]), counts[0]))
        elif "finding" in line and counts[0]:
            kind, message, fix, places = line["finding"]
            locations = tuple(Location(*place) for place in places)
            record.findings.append((Finding(kind, message, fix, locations), counts[0]))
    with contextlib.suppress(FileNotFoundError):
        record.progress.setdefault(Progress.CRASHED_AT, os.stat(f"{prefix}.failed").st_mtime_ns)
    return record

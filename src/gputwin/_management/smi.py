"""The `nvidia-smi` on a program's PATH: its summary, `-L`, `-q`, `topo -m` and CSV queries."""

import argparse
import os
import sys
import time
from collections.abc import Iterator

from gputwin._management import readings, smi_fields
from gputwin._management.readings import CUDA_VERSION, DRIVER_VERSION, Reading
from gputwin._management.smi_fields import NO_VALUE, Fields
from gputwin._runtime.card_reads import Fact
from gputwin._runtime.runtime import RUNTIME

_CUDA = "{}.{}".format(*CUDA_VERSION)
# Every program on accelerate asks this, to look for cards that cannot reach each other's memory.
# As in `card_reads`, a library's question does not mean that the program sizes itself by the card.
_ACCELERATES_QUERY = "count,name"
_CLOCKS = {"Graphics": "graphics", "SM": "sm", "Memory": "memory"}
# What `-q` prints for a card: the word by which `-d` selects it, a heading, and labelled fields.
_SECTIONS = (
    ("", "", {"Product Name": "name", "Persistence Mode": "persistence_mode", "GPU UUID": "uuid"}),
    ("", "", {"Minor Number": "index", "Fan Speed": "fan.speed"}),
    ("", "MIG Mode", {"Current": "mig.mode.current", "Pending": "mig.mode.pending"}),
    ("", "PCI", {"Bus": "pci.bus", "Device": "pci.device", "Bus Id": "pci.bus_id"}),
    ("PERFORMANCE", "", {"Performance State": "pstate"}),
    (
        "MEMORY",
        "FB Memory Usage",
        {name.title(): f"memory.{name}" for name in ("total", "reserved", "used", "free")},
    ),
    ("COMPUTE", "", {"Compute Mode": "compute_mode"}),
    ("UTILIZATION", "Utilization", {"GPU": "utilization.gpu", "Memory": "utilization.memory"}),
    ("TEMPERATURE", "Temperature", {"GPU Current Temp": "temperature.gpu"}),
    (
        "POWER",
        "GPU Power Readings",
        {"Average Power Draw": "power.draw", "Current Power Limit": "power.limit"},
    ),
    ("CLOCK", "Clocks", {label: f"clocks.current.{name}" for label, name in _CLOCKS.items()}),
    ("CLOCK", "Max Clocks", {label: f"clocks.max.{name}" for label, name in _CLOCKS.items()}),
)


def _query(wanted: str, style: str, model: Fields, rows: list[Fields]) -> Iterator[str]:
    names = []
    for asked in map(str.strip, wanted.split(",")):
        if (name := smi_fields.canonical(asked, model)) is None:
            print(f'Field "{asked}" is not a valid field to query.')
            raise SystemExit(2)
        names.append(name)
    if "noheader" not in style:
        units = (model.get(name, NO_VALUE)[1] for name in names)
        yield ", ".join(n + f" [{unit}]" * bool(unit) for n, unit in zip(names, units, strict=True))
    for row in rows:
        cells = (row.get(name, NO_VALUE) for name in names)
        yield ", ".join(
            f"{value} {unit * ('nounits' not in style)}".strip() for value, unit in cells
        )


def _summary(cards: list[Reading]) -> Iterator[str]:
    yield (
        f"NVIDIA-SMI (gputwin's virtual GPUs)   Driver Version: {DRIVER_VERSION}   CUDA "
        f"Version: {_CUDA}"
    )
    for reading in cards:
        memory = f"{reading.used >> 20}MiB / {reading.card.memory >> 20}MiB"
        yield f"|{reading.slot:4}  {reading.card.name:<28} | {reading.bus_id} | {memory:>21} |"
        yield from (
            f"{'':7}process {pid}: {size >> 20}MiB" for pid, size in reading.processes.items()
        )


def _labelled(depth: int, label: str, value: object) -> str:
    return f"{'    ' * depth + label:<42}: {value}"


def _log(cards: list[Reading], display: str) -> Iterator[str]:
    shown = set(display.upper().split(",")) if display else None
    yield f"\n{'=' * 14}NVSMI LOG{'=' * 14}\n"
    yield _labelled(0, "Timestamp", time.ctime())
    yield _labelled(0, "Driver Version", DRIVER_VERSION)
    yield _labelled(0, "CUDA Version", _CUDA) + "\n"
    yield _labelled(0, "Attached GPUs", cards[0].gpus)
    for reading in cards:
        fields = smi_fields.of_card(reading) | {"temperature.gpu": (readings.TEMPERATURE, "C")}
        yield f"GPU {reading.bus_id}"
        for word, heading, labels in _SECTIONS:
            if shown is None or word in shown:
                yield from [f"    {heading}"] if heading else []
                for label, name in labels.items():
                    value = "{} {}".format(*fields[name]).strip("[] ")
                    yield _labelled(1 + bool(heading), label, value)
        if shown is None or "PIDS" in shown:
            yield "    Processes" if reading.processes else _labelled(1, "Processes", "None")
            for pid, size in reading.processes.items():
                yield _labelled(2, "Process ID", pid)
                yield _labelled(3, "Used GPU Memory", f"{size >> 20} MiB")
        yield ""


def _topology(cards: list[Reading]) -> Iterator[str]:
    """All cards share one switch, or else one host bridge."""
    links = cards[0].card.nvlinks
    link = f"NV{links}" if links else "PHB"
    meaning = f"A bonded set of {links} NVLinks" if links else "PCIe, through a host bridge"
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    names = [f"GPU{reading.slot}" for reading in cards]
    yield "\t".join(["", *names, "CPU Affinity", "NUMA Affinity", "GPU NUMA ID"])
    for name in names:
        cells = (" X " if other == name else link for other in names)
        yield "\t".join([name, *cells, cores, "0", "", "N/A"])
    yield f"\nLegend:\n\n  X    = Self\n  {link:<4} = {meaning}"


def _versions() -> Iterator[str]:
    yield f"NVIDIA-SMI version  : {DRIVER_VERSION}"
    yield f"NVML version        : {DRIVER_VERSION.rpartition('.')[0]}"
    yield f"DRIVER version      : {DRIVER_VERSION}"
    yield f"CUDA Version        : {_CUDA}"


def _answer(options: argparse.Namespace) -> Iterator[str]:
    cards = readings.read()
    if options.id is not None:
        ids = set(options.id.split(","))
        cards = [card for card in cards if ids & {str(card.slot), card.uuid, card.bus_id}]
        if not cards:
            print("No devices were found")
            raise SystemExit(6)
    if "memory." in options.query_gpu or "MEMORY" in options.display.upper():
        RUNTIME.record.note_card_read(Fact.MEMORY, "nvidia-smi", 0)
    for field, fact in ("name", Fact.NAME), ("compute_cap", Fact.CAPABILITY):
        if field in options.query_gpu and options.query_gpu != _ACCELERATES_QUERY:
            RUNTIME.record.note_card_read(fact, "nvidia-smi", 0)
    if options.version:
        return _versions()
    if options.command:
        return _topology(cards)
    if options.query:
        return _log(cards, options.display)
    if options.list_gpus:
        return (f"GPU {card.slot}: {card.card.name} (UUID: {card.uuid})" for card in cards)
    if options.query_gpu:
        rows = list(map(smi_fields.of_card, cards))
        return _query(options.query_gpu, options.format, rows[0], rows)
    if options.query_compute_apps:
        rows = [smi_fields.of_process(c, *user) for c in cards for user in c.processes.items()]
        model = smi_fields.of_process(cards[0], 0, 0)
        return _query(options.query_compute_apps, options.format, model, rows)
    return _summary(cards)


def main() -> None:
    parser = argparse.ArgumentParser("nvidia-smi", description="gputwin's virtual GPUs")
    parser.add_argument("command", nargs="?", choices=["topo"])
    for flags in ("-L", "--list-gpus"), ("-q", "-a", "--query"), ("-m", "--matrix"), ("--version",):
        parser.add_argument(*flags, action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("-d", "--display", default="")
    parser.add_argument("-l", "--loop", type=float, nargs="?", const=5)
    parser.add_argument("-lms", "--loop-ms", dest="loop", type=lambda text: float(text) / 1000)
    for option in "--query-gpu", "--query-compute-apps", "--format":
        parser.add_argument(option, default="")
    options = parser.parse_args()
    if bool(options.command) != options.matrix:
        parser.error("of the topology, only `topo -m` is available")
    while True:
        sys.stdout.writelines(f"{line}\n" for line in _answer(options))
        if not options.loop:
            return
        sys.stdout.flush()
        time.sleep(options.loop)
        options.format += ",noheader"


if __name__ == "__main__":
    main()

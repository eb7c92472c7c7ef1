"""The one value that a run or a replay comes to."""

import dataclasses
import json

from gputwin._analysis.advice import Advice
from gputwin._analysis.explanation import Explainer, Line, Moment
from gputwin._analysis.fit import Fit
from gputwin._analysis.step_time import Time
from gputwin._analysis.study import Failure, Replay
from gputwin._checks.findings import Finding

SCHEMA = 1
FINDINGS_EXIT = 3


@dataclasses.dataclass
class Usage:
    index: int  # In the machine, whatever CUDA_VISIBLE_DEVICES made a process call it.
    name: str
    capacity: int | None  # A snapshot does not say.
    overhead: int
    out_of_memory: bool
    peak_allocated: int
    peak_requested: int
    peak_reserved: int


@dataclasses.dataclass
class Device(Usage):
    peak_used: int | None = None  # By all processes at once, with their contexts and libraries.
    peak: Moment | None = None
    out_of_memory_errors: list[Failure] = dataclasses.field(default_factory=list)
    replay: Replay | None = None
    advice: list[Advice] = dataclasses.field(default_factory=list)  # Only if it does not fit.


@dataclasses.dataclass
class Process:
    pid: int
    command: list[str]
    devices: list[Usage]


@dataclasses.dataclass
class Found:
    finding: Finding
    count: int
    pids: list[int]

    def as_dict(self) -> dict[str, object]:
        places = [place._asdict() for place in self.finding.locations]
        details = {"severity": self.finding.severity, "count": self.count, "pids": self.pids}
        return self.finding._asdict() | details | {"locations": places}


@dataclasses.dataclass
class Wait:
    """A line that made the host wait for a device."""

    location: Line
    count: int


@dataclasses.dataclass
class Discarded:
    """A dry run's change to a file or a whole folder."""

    path: str
    change: str


@dataclasses.dataclass
class Report:
    source: str  # The program or the snapshot.
    exit_code: int
    signal: str | None
    seconds: float | None  # None for a replay.
    devices: list[Device]
    processes: list[Process]
    findings: list[Found]
    caveats: list[str]
    waits: list[Wait] = dataclasses.field(default_factory=list)
    fit: Fit | None = None
    discarded: list[Discarded] = dataclasses.field(default_factory=list)
    time: Time | None = None

    def has_failed(self) -> bool:
        """The program itself, whatever was found in it."""
        return self.exit_code not in (0, FINDINGS_EXIT if self.errors() else 0)

    def used_devices(self) -> list[Device]:
        return [device for device in self.devices if device.peak_reserved or device.out_of_memory]

    def errors(self) -> int:
        return sum(found.finding.severity == "error" for found in self.findings)

    def to_json(self) -> bytes:
        fields = dataclasses.asdict(self) | {
            "findings": [found.as_dict() for found in self.findings]
        }
        return json.dumps({"schema": SCHEMA, **fields}, indent=1).encode() + b"\n"


# The traces behind a report's peaks, by device, for the renderings that need more than it holds.
Evidence = dict[int, Explainer]

"""The one value that a run or a replay comes to."""

import dataclasses
import json

from gputwin._analysis.explanation import Explainer, Moment
from gputwin._analysis.study import Failure, Replay

SCHEMA = 1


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
    peak: Moment | None = None
    out_of_memory_errors: list[Failure] = dataclasses.field(default_factory=list)
    replay: Replay | None = None


@dataclasses.dataclass
class Process:
    pid: int
    command: list[str]
    devices: list[Usage]


@dataclasses.dataclass
class Report:
    source: str  # The program or the snapshot.
    exit_code: int
    signal: str | None
    seconds: float | None  # None for a replay.
    devices: list[Device]
    processes: list[Process]
    findings: list[dict[str, object]]
    caveats: list[str]

    def to_json(self) -> bytes:
        return json.dumps({"schema": SCHEMA, **dataclasses.asdict(self)}, indent=1).encode() + b"\n"


# The traces behind a report's peaks, by device, for the renderings that need more than it holds.
Evidence = dict[int, Explainer]

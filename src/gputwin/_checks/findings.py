"""What the checks report."""

import linecache
import os
from typing import NamedTuple

SEVERITIES = {
    "stream-race": "error",
    "use-after-free": "error",
    "unsynced-host-access": "error",
    "stale-graph-input": "error",
    "ipc-lifetime": "error",
    "collective-mismatch": "error",
    "p2p-deadlock": "error",
    "out-of-bounds": "error",
    "memory-growth": "warning",
    "stray-context": "warning",
    "duplicate-index-write": "warning",
    "unsynced-timing": "warning",
}


class Location(NamedTuple):
    file: str
    line: int
    role: str
    code: str


class Finding(NamedTuple):
    kind: str
    message: str
    fix: str
    locations: tuple[Location, ...]

    @property
    def severity(self) -> str:
        return SEVERITIES[self.kind]

    def identity(self) -> tuple[object, ...]:
        """One fault shows at every later use of the memory, so only its first line counts."""
        return self.kind, self.locations[0][:2], self.locations[-1].file

    def describe(self, count: int) -> list[str]:
        times = f" ({count} times)" if count > 1 else ""
        places = [f"{shorten(place.file)}:{place.line}" for place in self.locations]
        width = max(len(place.role) for place in self.locations), max(map(len, places))
        rows = [
            f"  {place.role:<{width[0]}}   {name:<{width[1]}}   {place.code}".rstrip()
            for place, name in zip(self.locations, places, strict=True)
        ]
        return [f"{self.severity}[{self.kind}]: {self.message}{times}", *rows, f"  fix: {self.fix}"]


def source_line(file: str, line: int) -> str:
    return linecache.getline(file, line).strip()[:200]


def shorten(file: str) -> str:
    file = file.removeprefix(os.getcwd() + os.sep).rpartition("-packages/")[2]
    return file if len(file) <= 50 else "..." + file[-47:]


def known_kind(kind: object) -> str:
    name = str(kind).strip().lower().replace("_", "-")
    if name not in SEVERITIES:
        raise ValueError(f"{kind!r} is no kind of finding: choose from {', '.join(SEVERITIES)}")
    return name

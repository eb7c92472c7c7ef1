"""Following the records of a process and its children while they run."""

import collections
import os

from gputwin._checks.findings import Finding
from gputwin._runtime.record_reader import read_record


class NewRecords:
    def __init__(self, folder: str) -> None:
        self.caveats: dict[str, None] = {}  # All so far, in order.
        self._folder = folder
        self._seen: dict[tuple[str, object], int] = {}
        self._finished: set[str] = set()  # Records of processes that have ended and been read.

    def findings(self) -> collections.Counter[Finding]:
        """Those since the last call."""
        news: collections.Counter[Finding] = collections.Counter()
        for name in sorted(os.listdir(self._folder)):
            if not name.endswith(".jsonl") or name in self._finished:
                continue
            ended = not os.path.exists(f"/proc/{name[:-6].rpartition('-')[2]}")
            if process := read_record(os.path.join(self._folder, name[:-6])):
                self.caveats |= {text: None for text, _, _ in process.caveats}
                for finding, count in process.findings:
                    key = name, finding.identity()
                    news[finding] += count - self._seen.get(key, 0)
                    self._seen[key] = count
            if ended:
                self._finished.add(name)
        return +news

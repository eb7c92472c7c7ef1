"""A Python in which jobs run: on the stand-in driver, on a real GPU, or under gputwin."""

import contextlib
import json
import os
import subprocess
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tools.recorder.jobs import Job, has_failed

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data"


class RecorderError(Exception):
    """Its text is for the person who ran the recorder."""


@dataclass
class Target:
    command: list[str]  # It takes the arguments that `python` does.
    env: dict[str, str] = field(default_factory=dict)
    workers: int = 1
    gib: float = 0  # The GPU memory that the workers may take together.

    def environment(self) -> dict[str, str]:
        """The caller's allocator and workspace settings would change what is recorded."""
        settings = "PYTORCH_", "CUBLAS_WORKSPACE", "CUBLASLT_WORKSPACE"
        kept = {name: text for name, text in os.environ.items() if not name.startswith(settings)}
        paths = filter(None, [os.environ.get("PYTHONPATH"), str(ROOT), str(ROOT / "src")])
        return kept | {"PYTHONPATH": os.pathsep.join(paths)} | self.env

    def stream(self, jobs: list[Job]) -> Iterator[tuple[str, Any]]:
        """Each call's key and result, as it ends."""
        # torch reads some variables as it is imported, so those need a process of their own.
        groups: dict[str, list[Job]] = {}
        for job in jobs:
            early = {name: text for name, text in job.env.items() if "STANDIN_" not in name}
            groups.setdefault(json.dumps(early), []).append(job)
        for early, group in groups.items():
            yield from self._stream(group, json.loads(early))

    def run(self, jobs: list[Job]) -> dict[str, Any]:
        """The results, in the order of the calls."""
        found = dict(self.stream(jobs))
        return {key: found[key] for job in jobs for key in job.calls}

    def call(self, function: str, *arguments: Any) -> Any:
        result = self.run([Job(function, {"": list(arguments)})])[""]
        if has_failed(result):
            raise RecorderError(result["failed"].strip().splitlines()[-1])
        return result

    def _stream(self, jobs: list[Job], env: dict[str, str]) -> Iterator[tuple[str, Any]]:
        request = {"jobs": [asdict(job) for job in jobs], "workers": self.workers, "gib": self.gib}
        unanswered = dict.fromkeys(key for job in jobs for key in job.calls)
        with subprocess.Popen(
            [*self.command, "-m", "tools.recorder.worker"],
            env=self.environment() | env,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as worker:
            with contextlib.suppress(BrokenPipeError), worker.stdin:
                json.dump(request, worker.stdin)
            for key, result in map(json.loads, worker.stdout):
                del unanswered[key]
                yield key, result
        for key in unanswered:
            yield key, {"failed": f"the worker ended with exit code {worker.returncode}"}

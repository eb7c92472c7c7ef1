"""Runs the jobs of many recordings together, since each new process must import torch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tools.recorder.jobs import has_failed
from tools.recorder.oracle.recordings import Recording
from tools.recorder.target import Target


def make(target: Target, recordings: dict[str, Recording]) -> Iterator[tuple[str, Any]]:
    """Each file's name and contents as soon as it is complete, or its first failure."""
    jobs, pending = [], {}
    for name, recording in recordings.items():
        pending[name] = {key for job in recording.jobs for key in job.calls}
        for job in recording.jobs:
            jobs.append(replace(job, calls={f"{name} {k}": v for k, v in job.calls.items()}))
    found = {}
    for full_key, result in target.stream(jobs):
        name, key = full_key.split(" ", 1)
        found[name, key] = result
        pending[name].remove(key)
        if not pending[name]:
            recording = recordings[name]
            results = {k: found.pop((name, k)) for job in recording.jobs for k in job.calls}
            failure = next(filter(has_failed, results.values()), None)
            yield (
                name,
                failure if failure and not recording.may_crash else recording.assemble(results),
            )

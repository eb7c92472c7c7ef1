"""What one dry run of `fit` shows: whether it fitted, failed, or made do with less."""

import functools
import re

from gputwin._analysis import card_use, step_time
from gputwin._analysis.capacity import Capacities
from gputwin._analysis.fit import CardUse, Outcome
from gputwin._cli import trial
from gputwin._drivers.virtual.machine import Card
from gputwin._reports.report import FINDINGS_EXIT
from gputwin._runtime.record import GpuUse, Progress
from gputwin._runtime.record_reader import ProcessRecord

_ERROR = re.compile(r"(\[rank\d+\]: )?(?!.*ChildFailedError)[\w.]+Error: ")


def of_trial(result: trial.Trial, card: Card, output: str) -> Outcome:
    """This adds to the report what the verdict rests on."""
    report, devices = result.report, result.report.devices
    full = any(device.out_of_memory for device in devices)
    caught = full and not (report.has_failed() or result.progress(Progress.CRASHED_AT))
    if recovered := caught and _trained_after_failures(result):
        report.caveats.append(
            "The program caught an out-of-memory error and went on training. That counts as "
            "fitting, though it may have shrunk or skipped a batch"
        )
    elif caught:
        report.caveats.append(
            "The program caught an out-of-memory error and went on. That counts as not "
            "fitting, though what it tried next may fit"
        )
    full, failure = full and not recovered, ""
    if not full and _has_failed(result):
        failure = _last_error(output) or f"exit code {report.exit_code}"
    used = max(device.peak_used or 0 for device in devices)
    reserved = max(device.peak_reserved for device in devices)
    outcome = Outcome(
        max(device.peak_allocated for device in devices),
        reserved,
        full,
        failure,
        recovered,
        card_use.of_reads(read for record in result.records for read in record.card_reads),
        any(use == GpuUse.COLLECTIVES for r in result.records for use, _ in r.gpu_uses),
        max(used - card.overhead - reserved, 0),
        max(result.progress(Progress.CUDNN_WORKSPACE), default=0),
        functools.partial(step_time.step_seconds, result.steps) if result.steps else None,
    )
    # A replay would miss a workspace that shrinks, or a fraction of the card's memory.
    if not result.journal or outcome.workspace > 1 or outcome.beside or outcome.use.uses_memory:
        return outcome
    capacities = Capacities(
        result.journal, not is_shortened(result.records), _repeats_after(result)
    )
    return outcome._replace(replay=capacities.replay)


def is_shortened(records: list[ProcessRecord]) -> bool:
    return any(Progress.SHORTENED_AT in record.progress for record in records)


def steps_that_matter(result: trial.Trial, outcome: Outcome) -> int:
    """After so many, runs on other cards may end. 0 if this run does not show that."""
    if outcome.out_of_memory or outcome.recovered or outcome.failure or outcome.use != CardUse():
        return 0
    # Whatever started the program may go on to something that needs its results.
    is_alone = [process.pid for process in result.report.processes] == [result.pid]
    were_stopped = all(Progress.STOPPED_AT in r.progress for r in result.records if r.devices)
    return _repeats_after(result) if is_alone or were_stopped else 0


def _repeats_after(result: trial.Trial) -> int:
    steps = [r.progress.get(Progress.REPEATS_AFTER, 0) for r in result.records if r.devices]
    return max(steps) if steps and all(steps) else 0


def _trained_after_failures(result: trial.Trial) -> bool:
    """Whether each process made an optimizer step after its last out-of-memory error."""
    return all(
        sum(device.failures for device in record.devices)
        == record.progress.get(Progress.FAILURES_BY_LAST_STEP, 0)
        for record in result.records
    )


def _has_failed(result: trial.Trial) -> bool:
    """For a reason of its own. This puts in the report what its exit code would not tell."""
    report = result.report
    stopped = min(result.progress(Progress.STOPPED_AT), default=None)
    ends = {Progress.STARTED_AT, Progress.EXITED_AT, Progress.CRASHED_AT}
    crashed = any(stopped is None or at < stopped for at in result.progress(Progress.CRASHED_AT))
    killed = any(
        record.devices and record.progress.keys() & ends == {Progress.STARTED_AT}
        for record in result.records
    )
    if crashed or (killed and stopped is None):
        if not report.has_failed():
            report.exit_code = 1
            end = "failed" if crashed else "was killed, or was still running"
            report.caveats.append(f"The command exited with 0, but a process with a GPU {end}")
        return True
    if stopped is not None and report.has_failed() and not report.signal:
        report.caveats.append(
            f"After that stop, the command exited with code {report.exit_code}. Its later stages "
            "may need what the stopped one would have written, and are not counted"
        )
        report.exit_code = FINDINGS_EXIT if report.errors() else 0
    return report.has_failed()


def _last_error(output: str) -> str:
    lines = output.strip().splitlines()
    errors = [line for line in lines if _ERROR.match(line)]
    return next(reversed(errors or lines), "")[:200]

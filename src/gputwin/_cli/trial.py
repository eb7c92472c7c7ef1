"""One run of a program on virtual GPUs, from its options to its report."""

import argparse
import contextlib
import importlib
import os
import shlex
import signal
import time
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, NamedTuple

from gputwin import _disk, _installation, _system
from gputwin._checks.ignores import ignores
from gputwin._cli import program
from gputwin._cli.launcher import Ending, launch
from gputwin._cli.options import UsageError
from gputwin._drivers.virtual.machine import Machine
from gputwin._files import scratch
from gputwin._forkserver.hooks import VARIABLE as FORK_SERVER_VARIABLE
from gputwin._pytorch.environment import child_environment, other_pythons
from gputwin._pytorch.options import Options
from gputwin._units import format_size

if TYPE_CHECKING:
    from gputwin._analysis.trace import Trace
    from gputwin._files.guard import Guard
    from gputwin._forkserver.launcher import Forks
    from gputwin._reports.report import Evidence, Report
    from gputwin._runtime.record import Progress
    from gputwin._runtime.record_reader import ProcessRecord
    from gputwin._timing.step import Step

_LONG_JOURNAL = 1_000_000  # Events. A page or a replay is worth a longer wait than a summary.
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}


class Trial(NamedTuple):
    report: "Report"
    evidence: "Evidence"
    timeline: bytes
    records: list["ProcessRecord"]
    interrupted: bool  # gputwin got a signal, whatever the program made of it.
    pid: int  # Of the process that the launcher started.
    notices: list[str]  # Those of the report's caveats that may tell why the program failed.
    steps: list["Step"]  # Each process's, if time was predicted.
    journal: Callable[[], "Trace | None"] | None = (
        None  # In `fit`, that of the only GPU's only user.
    )

    def progress(self, name: "Progress") -> list[int]:
        return [record.progress[name] for record in self.records if name in record.progress]


class Fitting(NamedTuple):
    """One of the many runs of `fit`. It reads nothing, and leaves nothing behind."""

    output: IO[bytes]
    least_steps: int
    repeats_after: int
    stubs: dict[str, bytes]  # Of weights on the Hub, so that only the first run fetches them.
    folder: str  # The scratch folder, whose name a fork server keeps.
    forks: "Forks | None"
    # Whether the peak of a run with these records is to be explained.
    explains: Callable[[list["ProcessRecord"]], bool] = lambda records: True


def run(
    options: argparse.Namespace,
    words: list[str],
    machine: Machine,
    detailed: bool,
    fitting: Fitting | None = None,
) -> Trial:
    from gputwin._runtime.record import TIME_VARIABLE, Progress
    from gputwin._runtime.record_reader import read_records

    try:
        ignored = ignores(options.ignore, os.getcwd())
    except ValueError as error:
        raise UsageError(str(error)) from None
    dry = options.dry or bool(options.world_size)
    command = program.command_for(words)
    environment = _environment(options, machine, dry, detailed, fitting)
    with contextlib.ExitStack() as cleanup:
        folder, guard = _prepare(cleanup, options.writable if dry else None, words, fitting)
        environment |= {_system.FOLDER_VARIABLE: folder} | (guard.environment if guard else {})
        started = time.monotonic()
        status, interrupted, pid = _launch(command, environment, folder, guard, fitting)
        seconds = round(time.monotonic() - started, 3)
        from gputwin._reports import of_files, of_run, perfetto
        from gputwin._reports.report import FINDINGS_EXIT, Report

        code, killer = (status, None) if status >= 0 else (128 - status, _signal_name(-status))
        report = Report(shlex.join(words), code, killer, seconds, [], [], [], [])
        records = list(read_records(folder))
        explains = not fitting or fitting.explains(records)
        evidence = of_run.fill(report, machine, records, ignored, folder, explains)
        steps = of_run.add_time(report, machine, records) if environment[TIME_VARIABLE] else []
        timeline = perfetto.render(records)
        journal = of_run.only_journal(records) if fitting else None
        trial = Trial(report, evidence, timeline, records, interrupted, pid, [], steps, journal)
        report.exit_code = code or (FINDINGS_EXIT if report.errors() else 0)
        trial.notices.extend(_circumstances(trial, folder, dry, detailed))
        if guard:
            real_until = min(trial.progress(Progress.REAL_UNTIL), default=None)
            outcome = guard.settle(real_until, keep_results=not fitting)
            of_files.fill(report, outcome, new_files_matter=not fitting)
            trial.notices.extend(outcome.caveats)
    report.caveats += trial.notices
    return trial


def _launch(
    command: list[str],
    environment: dict[str, str],
    records: str,
    guard: "Guard | None",
    fitting: Fitting | None,
) -> Ending:
    enter = guard.view.enter if guard else None
    if not (fitting and fitting.forks and guard):
        return launch(
            command, environment, fitting.output if fitting else None, enter, _import_reports
        )
    from gputwin._forkserver.launcher import Start

    forks, namespaces = fitting.forks, guard.view.namespaces
    environment = environment | forks.next_run()
    forks.expect(Start(command, environment, records, namespaces, guard.changes_to_carry))
    ending = launch(command, environment, fitting.output, enter, _import_reports, forks)
    if not ending.interrupted:
        forks.finish_run()
    return ending


def _environment(
    options: argparse.Namespace,
    machine: Machine,
    dry: bool,
    detailed: bool,
    fitting: Fitting | None,
) -> dict[str, str]:
    from gputwin._runtime.allocator.journal import LENGTH_VARIABLE
    from gputwin._runtime.record import TIME_VARIABLE, TRACE_VARIABLE, Prediction

    os.environ["PATH"] = program.search_path()
    size = options.world_size
    settle_after = fitting.least_steps if fitting and not options.steps else 0
    environment = os.environ | child_environment(machine)
    repeats_after = fitting.repeats_after if fitting else 0
    environment |= Options(dry, options.steps, size, settle_after, repeats_after).environment()
    environment.pop(FORK_SERVER_VARIABLE, None)  # That of a `fit` which runs this command.
    environment[TRACE_VARIABLE] = "1" if options.trace else ""
    environment[TIME_VARIABLE] = (
        Prediction.CLOCK if options.time else Prediction.REPORT if fitting else ""
    )
    if size:
        environment |= _ALONE | {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(machine.gpus)}
    if detailed:
        environment.setdefault(LENGTH_VARIABLE, str(_LONG_JOURNAL))
    return environment


def _prepare(
    cleanup: contextlib.ExitStack,
    writable: list[str] | None,
    words: list[str],
    fitting: Fitting | None,
) -> tuple[str, "Guard | None"]:
    """The folder for the processes' records, and for a dry run the guard of the user's files."""
    if writable is None:
        return cleanup.enter_context(scratch.scratch_folder()), None
    from gputwin._files.guard import Guard, folder_for_copies

    if fitting:
        folder = cleanup.enter_context(scratch.emptied_afterwards(fitting.folder))
        stubs, namespace = fitting.stubs, fitting.forks.user_namespace() if fitting.forks else None
    else:
        folder = cleanup.enter_context(scratch.scratch_folder(folder_for_copies()))
        stubs, namespace = {}, None
    os.mkdir(records := os.path.join(folder, "records"))
    guard = Guard(folder, records, writable, words, stubs, namespace)
    cleanup.callback(guard.view.close)
    return records, guard


def _circumstances(trial: Trial, folder: str, dry: bool, detailed: bool) -> list[str]:
    """Caveats that only the launcher can know of."""
    report = trial.report
    caveats = [
        f"{python} imported torch, but gputwin is not installed in that Python, so it saw no "
        f"virtual GPU. Install it there with: {_installation.command_for(python)}"
        for python in other_pythons(folder)
    ]
    reserved, host = sum(device.peak_reserved for device in report.devices), _system.host_memory()
    if report.signal == signal.SIGKILL.name and reserved > host // 2 and not dry:
        caveats.append(
            f"This machine's {format_size(host)} holds the GPUs' memory too, and may have run out. "
            "--dry needs almost none"
        )
    if scratch.is_full(folder):
        full = _disk.describe_full_folder(folder.rpartition(f"/{scratch.PREFIX}")[0])
        caveats.append(f"The program may have been unable to write, since {full}")
    if detailed and any(e.playback.trace.is_excerpt for e in trial.evidence.values()):
        caveats.append("The run was long, so only the part with the peak is shown or replayed")
    return caveats


def _import_reports() -> None:
    """While the program starts, on another core."""
    for name in "of_run", "perfetto", "terminal":
        importlib.import_module(f"gputwin._reports.{name}")


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"

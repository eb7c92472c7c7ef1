"""A run's report, merged from the records of all its processes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable

from gputwin._analysis import step_time, stray_contexts, study
from gputwin._analysis.advice import advise, revise
from gputwin._analysis.explanation import Explainer, Line
from gputwin._analysis.journal import journal_parts, read_journal, read_stacks
from gputwin._analysis.playback import Playback
from gputwin._analysis.trace import Trace
from gputwin._checks.findings import Location, source_line
from gputwin._checks.ignores import Ignore
from gputwin._drivers.virtual import occupancy
from gputwin._drivers.virtual.machine import Machine
from gputwin._reports.report import Device, Evidence, Found, Process, Report, Usage, Wait
from gputwin._runtime.labels import Labels, read_labels
from gputwin._runtime.record import spell_caveat
from gputwin._runtime.record_reader import DevicePeaks, ProcessRecord
from gputwin._timing import rough
from gputwin._timing.speeds import speeds_of
from gputwin._timing.step import Step

_MOST_WAITS = 20
Users = list[tuple[ProcessRecord, DevicePeaks]]


def merge_findings(records: Iterable[ProcessRecord], ignores: list[Ignore]) -> list[Found]:
    """A finding that several processes share stands once. Errors come first."""
    merged: dict[object, Found] = {}
    for record in records:
        for finding, count in record.findings:
            if not any(ignore.covers(finding) for ignore in ignores):
                found = merged.setdefault(finding.identity(), Found(finding, 0, []))
                found.count += count
                found.pids.append(record.pid)
    return sorted(merged.values(), key=lambda found: found.finding.severity)


def _waits(records: list[ProcessRecord]) -> list[Wait]:
    counts: collections.Counter[Location] = collections.Counter()
    for record in records:
        counts.update(dict(record.waits))
    return [
        Wait(Line(place.file, place.line, "", place.code), count)
        for place, count in counts.most_common(_MOST_WAITS)
    ]


def fill(
    report: Report,
    machine: Machine,
    records: list[ProcessRecord],
    ignores: list[Ignore],
    folder: str,
    explains: bool,
) -> Evidence:
    for record, finding in stray_contexts.findings(records, machine):
        record.findings.append((finding, 1))
    report.findings, report.waits = merge_findings(records, ignores), _waits(records)
    slots = {machine.uuid(slot): slot for slot in range(machine.gpus)}
    users: dict[int, Users] = {slot: [] for slot in slots.values()}
    counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for record in records:
        used = sorted((slots[peaks.uuid], peaks) for peaks in record.devices if peaks.uuid in slots)
        for slot, peaks in used:
            users[slot].append((record, peaks))
        if used:
            devices = [_usage(machine, slot, [peaks]) for slot, peaks in used]
            report.processes.append(Process(record.pid, record.command, devices))
        for text, unit, count in record.caveats:
            counts[text, unit] += count
    report.caveats += [spell_caveat(text, unit, count) for (text, unit), count in counts.items()]

    evidence = {}
    for slot, group in users.items():
        device = Device(**dataclasses.asdict(_usage(machine, slot, [peaks for _, peaks in group])))
        report.devices.append(device)
        totals = occupancy.read_totals(folder, slot)
        device.peak_used = totals.peak
        device.out_of_memory |= bool(totals.refusals)
        if (sharers := sum(peaks.reserved > 0 for _, peaks in group)) > 1:
            report.caveats.append(
                f"{sharers} processes used GPU {slot}. Its allocated and reserved peaks are the "
                "largest process's, and how far their peaks coincide depends on timing"
            )
        if explains and (explainer := _explain(device, group, report.caveats, report.has_failed())):
            evidence[slot] = explainer
    return evidence


def add_time(report: Report, machine: Machine, records: list[ProcessRecord]) -> list[Step]:
    """Returns the steps, for other cards. A program that failed must have made a whole one."""
    steps = step_time.read_steps(records)
    is_cut_short = report.has_failed() or any(device.out_of_memory for device in report.devices)
    if not steps or (is_cut_short and steps[0].number < 2):
        return []
    report.time = step_time.explain(steps, machine.card)
    report.caveats.append(
        "Data loading and other work on the CPU are left out of predicted times, so a real step "
        "may take longer"
    )
    report.caveats += rough.caveats(steps[0], report.time.step_seconds, speeds_of(machine.card))
    return steps


def only_journal(records: list[ProcessRecord]) -> Callable[[], Trace | None] | None:
    """Its first part, if one process used one GPU."""
    users = [(record, peaks) for record in records for peaks in record.devices]
    if len(users) != 1:
        return None
    [(record, peaks)] = users
    stacks = read_stacks(f"{record.prefix}.stacks")
    return next(journal_parts(peaks.journal, stacks, Labels(), peaks.settings), None)


def advise_from_whole_run(report: Report, whole: Evidence) -> None:
    """Replace estimates that end at the error by those from a run that had enough memory."""
    for device in report.devices:
        explainer = whole.get(device.index)
        if device.out_of_memory_errors and explainer and not explainer.playback.failures:
            room = device.out_of_memory_errors[-1].available
            device.advice = revise(device.advice, explainer, room)


def _usage(machine: Machine, slot: int, users: list[DevicePeaks]) -> Usage:
    return Usage(
        index=slot,
        name=machine.card.name,
        capacity=machine.card.memory,
        overhead=machine.card.overhead,
        out_of_memory=any(peaks.failures for peaks in users),
        peak_allocated=max((peaks.allocated for peaks in users), default=0),
        peak_requested=max((peaks.requested for peaks in users), default=0),
        peak_reserved=max((peaks.reserved for peaks in users), default=0),
    )


def _explain(
    device: Device, users: Users, caveats: list[str], has_failed: bool
) -> Explainer | None:
    highest: Explainer | None = None
    stacks, labels, failures = functools.cache(read_stacks), functools.cache(read_labels), 0
    for record, peaks in users:
        failures += peaks.failures
        if not peaks.failures and (highest or peaks.allocated < device.peak_allocated):
            continue
        tables = stacks(f"{record.prefix}.stacks"), labels(f"{record.prefix}.labels")
        for trace in read_journal(peaks.journal, *tables, peaks.settings):
            explainer = Explainer(Playback(trace))
            device.out_of_memory_errors += study.failures(explainer)
            if has_failed and explainer.playback.failures:
                device.advice = advise(explainer)
            if not highest and explainer.playback.peak_allocated == device.peak_allocated:
                highest = explainer
                if not peaks.failures:
                    break
    if highest:
        device.peak = highest.moment(highest.playback.peak)
    elif device.peak_allocated:
        caveats.append(f"GPU {device.index}'s peak is not explained: its journal could not be kept")
    if missed := failures - sum(error.count for error in device.out_of_memory_errors):
        caveats.append(
            f"{missed} further out-of-memory errors on GPU {device.index} are not explained"
        )
    _quote_source(device)
    return highest


def _quote_source(device: Device) -> None:
    """Only a run's files are read: the names in a snapshot are a stranger's."""
    moments = [device.peak, *(error.memory for error in device.out_of_memory_errors)]
    places = [holder.location for moment in moments if moment for holder in moment.lines]
    places += [tensor.location for moment in moments if moment for tensor in moment.tensors]
    for place in places + [error.location for error in device.out_of_memory_errors]:
        if place.file:
            place.code = source_line(place.file, place.line)

"""The short summary that ends a run or a replay."""

from collections.abc import Iterable

from rich.table import Table
from rich.text import Text

from gputwin._analysis.advice import Advice
from gputwin._analysis.explanation import Line, Moment, Tensor
from gputwin._analysis.fit import Fit
from gputwin._analysis.module_paths import NO_MODULE
from gputwin._analysis.step_time import LineTime, OperatorTime, Time
from gputwin._analysis.study import Failure, Replay
from gputwin._reports import console, wording
from gputwin._reports.report import Device, Report, Usage
from gputwin._units import format_duration, format_size

_BAR = 12
_MOST_LINES = 3
_MOST_FAILURES = 3
_MOST_FINDINGS = 10


def show(report: Report) -> None:
    shared = report.seconds is not None and not report.fit  # Standard output is the program's.
    out = console.plain(stderr=shared)
    if shared:
        out.print()
    style = "bold red" if report.exit_code else "bold green"
    title = (
        ("gputwin: ", "bold"),
        (wording.outcome(report), style),
        f" {wording.circumstances(report)}".rstrip(),
    )
    out.print(Text.assemble(*title), soft_wrap=True)
    if report.fit:
        console.print_table(out, _cards(report.fit))
        legend = "".join(f"  {note}\n" for note in wording.fit_notes(report.fit))
        out.print(legend, style="dim", soft_wrap=True)
    used = report.used_devices()
    if used:
        console.print_table(out, _devices(_rows(report, used), out.options.ascii_only))
        highest = max(used, key=lambda device: device.peak_allocated)
        for device in used:
            for failure in device.out_of_memory_errors[:_MOST_FAILURES]:
                console.print_table(out, _failure(device, failure))
            if device.peak and (device.replay or (device is highest and not device.out_of_memory)):
                console.print_table(
                    out, _moment(_notes(), f"GPU {device.index} peak:", device.peak)
                )
            if device.advice and device is next(d for d in used if d.advice):
                console.print_table(out, _advice(device.advice))
            if device.replay:
                console.print_table(out, _replay(device, device.replay))
    if report.time:
        console.print_table(out, _time(report.time))
    notes = _notes()
    if hidden := sum(max(len(device.out_of_memory_errors) - _MOST_FAILURES, 0) for device in used):
        notes.add_row(
            "also:", f"{hidden} other out-of-memory errors, which --json and --html explain"
        )
    waits = [wait for wait in report.waits[:_MOST_LINES] if wait.count > 1]
    if waits and not (report.time and _costly_waits(report.time)):
        notes.add_row(
            "host waits:",
            _lines((f"{w.count:,} times", wording.place(w.location), w.location) for w in waits),
        )
    for caveat in report.caveats:
        notes.add_row(Text("caveat:", "yellow"), wording.printable(caveat))
    if notes.rows:
        console.print_table(out, notes)
    for found in report.findings[:_MOST_FINDINGS]:
        headline, *rest = wording.finding(found)
        kind, _, message = headline.partition(":")
        colour = "bold red" if found.finding.severity == "error" else "bold yellow"
        out.print(Text.assemble("\n", (kind, colour), (f":{message}", "bold")), soft_wrap=True)
        out.print("\n".join(rest), soft_wrap=True)
    if report.findings[_MOST_FINDINGS:]:
        out.print(f"\n{len(report.findings) - _MOST_FINDINGS} more are in --json and --html.")


def _notes() -> Table:
    notes = Table.grid(padding=(0, 1))
    notes.add_column(no_wrap=True, style="bold")
    notes.add_column()
    return notes


def _lines(rows: Iterable[tuple[str, str, Line]]) -> Table:
    return _columns((figure, place, wording.detail(line)) for figure, place, line in rows)


def _tensor(tensor: Tensor) -> tuple[str, str, str]:
    module = f", in {wording.printable(tensor.module)}" if tensor.module else ""
    return format_size(tensor.bytes), wording.tensor(tensor), wording.name(tensor.category) + module


def _columns(rows: Iterable[tuple[str, str, str]]) -> Table:
    lines = Table.grid(padding=(0, 2))
    lines.add_column(justify="right", no_wrap=True, min_width=11)
    lines.add_column(style="cyan", no_wrap=True)
    lines.add_column(style="dim", max_width=70, overflow="crop")
    for figure, name, detail in rows:
        lines.add_row(figure, name, Text(detail, no_wrap=True))
    return lines


def _moment(notes: Table, title: str, moment: Moment) -> Table:
    notes.add_row(title, wording.shares(moment))
    if holders := moment.lines[:_MOST_LINES]:
        rows = ((format_size(h.bytes), wording.holder_place(h), h.location) for h in holders)
        notes.add_row("", _lines(rows))
    if moment.modules.keys() - {NO_MODULE}:
        groups = wording.module_groups(moment)[:_MOST_LINES]
        notes.add_row("modules:", _columns((format_size(size), path, "") for path, size in groups))
    if tensors := [tensor for tensor in moment.tensors if tensor.operator][:_MOST_LINES]:
        notes.add_row("tensors:", _columns(map(_tensor, tensors)))
    if moment.before_recording:
        notes.add_row("earlier:", wording.before_recording(moment))
    notes.add_row("unused:", wording.unused(moment))
    return notes


def _failure(device: Device, failure: Failure) -> Table:
    notes = _notes()
    notes.add_row(
        Text("out of memory:", "red"), f"on GPU {device.index}, {wording.request(failure)}"
    )
    notes.add_row(
        "asked for at:",
        Text.assemble(
            (wording.place(failure.location), "cyan"),
            "  ",
            (wording.detail(failure.location), "dim"),
        ),
    )
    _moment(notes, "held:", failure.memory).add_row("fix:", wording.remedy(failure))
    return notes


def _time(time: Time) -> Table:
    notes = _notes()
    notes.add_row("step time:", wording.step_time(time))
    notes.add_row("", wording.time_shares(time))
    operators = time.operators[:_MOST_LINES]
    rows = ((format_duration(o.seconds), wording.printable(o.name), _calls(o)) for o in operators)
    notes.add_row("operators:", _columns(rows))
    notes.add_row("lines:", _line_times(time.lines))
    if waits := _costly_waits(time):
        notes.add_row(Text("idle after:", "yellow"), _line_times(waits))
        notes.add_row("", "The host waits for the GPU there, as .item() and .cpu() make it do")
    notes.add_row("", Text(wording.time_basis(time), "dim"))
    return notes


def _calls(operator: OperatorTime) -> str:
    return f"{operator.calls:,} call{'s' * (operator.calls > 1)}"


def _line_times(lines: list[LineTime]) -> Table:
    shown = lines[:_MOST_LINES]
    return _lines(
        (format_duration(t.seconds), wording.place(t.location), t.location) for t in shown
    )


def _costly_waits(time: Time) -> list[LineTime]:
    return [wait for wait in time.waits if wait.seconds > time.step_seconds / 100]


def _advice(changes: list[Advice]) -> Table:
    notes = _notes()
    for position, one in enumerate(changes):
        notes.add_row("" if position else Text("try:", "green"), wording.advice(one))
    return notes


def _replay(device: Device, replay: Replay) -> Table:
    notes, trials = _notes(), Table.grid(padding=(0, 2))
    trials.add_column(justify="right", no_wrap=True, min_width=11)
    for trial in replay.trials:
        served = trial.fits or trial.gets_past
        size = format_size(trial.peak_reserved) if served else Text("does not fit", "red")
        note = f" {wording.trial_note(trial)}".rstrip()
        trials.add_row(size, Text.assemble(wording.setting(trial.alloc_conf), (note, "bold")))
    notes.add_row("replay:", wording.fidelity(replay))
    notes.add_row("reserved:", trials)
    colour = "red" if not replay.best else "green" if replay.best.fits else "yellow"
    notes.add_row("result:", Text(wording.verdict(device, replay), colour))
    return notes


def _cards(fit: Fit) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for position, title in enumerate(wording.fit_columns(fit)):
        table.add_column(
            title, justify="right" if position and title else "left", no_wrap=bool(title)
        )
    for card in fit.cards:
        *cells, verdict = wording.fit_row(fit, card)
        style = "bold" if card.id == fit.chosen else ""
        table.add_row(*cells, Text(verdict, "green" if card.fits else "red"), style=style)
    return table


def _rows(report: Report, used: list[Device]) -> list[tuple[list[str], Usage]]:
    """Each with the names for its first columns."""
    rows = [
        ([str(usage.index), str(process.pid)], usage)
        for process in report.processes
        for usage in process.devices
        if usage.peak_reserved or usage.out_of_memory
    ]
    if len({names[1] for names, _ in rows}) > 1:
        return sorted(rows, key=lambda row: row[1].index)
    return [([str(device.index)], device) for device in used]


def _devices(rows: list[tuple[list[str], Usage]], ascii_only: bool) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False)
    for title in *("GPU", "process")[: len(rows[0][0])], "peak allocated", "peak reserved":
        table.add_column(title, justify="right", no_wrap=True)
    if rows[0][1].capacity:
        table.add_column("capacity", justify="right", no_wrap=True)
        table.add_column("used, with the context", no_wrap=True)
    full, empty = "#-" if ascii_only else "█░"
    for names, device in rows:
        sizes = map(format_size, (device.peak_allocated, device.peak_reserved))
        if not device.capacity:
            table.add_row(*names, *sizes)
            continue
        in_all = device.peak_used if isinstance(device, Device) else None
        share = (in_all or device.peak_reserved + device.overhead) / device.capacity
        filled = min(max(round(share * _BAR), 1), _BAR)
        colour = "red" if device.out_of_memory else "yellow" if share > 0.9 else "green"
        label = ("out of memory", "bold red") if device.out_of_memory else f"{share:.1%}"
        bar = Text.assemble((full * filled, colour), (empty * (_BAR - filled), "dim"), " ", label)
        table.add_row(*names, *sizes, format_size(device.capacity), bar)
    return table

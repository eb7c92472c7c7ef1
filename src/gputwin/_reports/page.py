"""A report as one HTML file, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gputwin._analysis.explanation import Explainer, Moment
from gputwin._analysis.study import Failure, Replay
from gputwin._reports import charts, wording
from gputwin._reports.charts import escape
from gputwin._reports.report import Device, Evidence, Report
from gputwin._units import format_size

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_NONE = '<p class="faint">None.</p>'
_MOST_MAPS = 8
_MOST_FAILURES = 100


def render(report: Report, evidence: Evidence) -> str:
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>gputwin: {escape(report.source[:200])}</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text()}</style>"
    )
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n'
        + "\n".join(_body(report, evidence))
        + "\n</body></html>\n"
    )


def _body(report: Report, evidence: Evidence) -> Iterator[str]:
    yield "<h1>GPU memory</h1>"
    subject = "" if report.seconds is None else f"<code>{escape(report.source[:500])}</code> "
    yield (
        f'<p class="faint">{subject}{escape(wording.outcome(report))} '
        f"{escape(wording.circumstances(report))}</p>"
    )
    if report.fit:
        yield _table(wording.FIT_COLUMNS, map(wording.fit_row, report.fit.cards))
        yield f'<p class="faint">{wording.ESTIMATES}</p>'
    used = [device for device in report.devices if device.peak_reserved or device.out_of_memory]
    mapped = [d.index for d in sorted(used, key=lambda d: -d.peak_reserved)[:_MOST_MAPS]]
    for device in used:
        yield from _device(
            device,
            evidence.get(device.index),
            device.index in mapped,
            _MOST_FAILURES // len(used) + 1,
        )
    if len(report.processes) > 1:
        yield from _processes(report)
    findings = ["\n".join(map(escape, wording.finding(found))) for found in report.findings]
    caveats = "".join(f"<li>{escape(caveat)}</li>" for caveat in report.caveats)
    yield "<h2>Findings</h2>" + ("".join(f"<pre>{text}</pre>" for text in findings) or _NONE)
    yield "<h2>Caveats</h2>" + (f"<ul>{caveats}</ul>" if caveats else _NONE)


def _table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["".join(f"<th>{column}</th>" for column in columns)]
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _processes(report: Report) -> Iterator[str]:
    rows = (
        (process.pid, usage.index, *map(format_size, (usage.peak_allocated, usage.peak_reserved)))
        for process in report.processes
        for usage in process.devices
    )
    yield "<h2>Processes</h2>" + _table(("Process", "GPU", "Peak allocated", "Peak reserved"), rows)


def _device(
    device: Device, explainer: Explainer | None, with_map: bool, failures: int
) -> Iterator[str]:
    yield f"<h2>GPU {device.index}{f': {escape(device.name)}' if device.capacity else ''}</h2>"
    figures = {
        "Peak allocated": device.peak_allocated,
        "Peak reserved": device.peak_reserved,
        "Capacity": device.capacity,
    }
    entries = (
        f"<div><dt>{title}</dt><dd>{format_size(size)}</dd></div>"
        for title, size in figures.items()
        if size is not None
    )
    yield f'<dl class="figures">{"".join(entries)}</dl>'
    if explainer:
        playback = explainer.playback
        room = device.capacity - device.overhead if device.capacity else None
        yield charts.timeline(
            playback,
            room or (playback.room_at(playback.failures[0]) if playback.failures else None),
        )
        yield _legend(
            [("parameters", "allocated"), ("unknown", "reserved")],
            "The dotted line is the peak. Allocator events are evenly spaced.",
        )
    for failure in device.out_of_memory_errors[:failures]:
        yield from _failure(failure)
    if device.peak:
        yield "<h3>At the peak</h3>"
        yield from _moment(device.peak, 12)
    if explainer and with_map:
        yield from _segments(explainer)
    if device.replay:
        yield from _replay(device, device.replay)


def _key(colour: str, label: str) -> str:
    return f'<span class="key"><i style="background:var(--{colour})"></i>{escape(label)}</span>'


def _legend(keys: list[tuple[str, str]], note: str = "") -> str:
    return (
        f'<div class="legend">{"".join(_key(*key) for key in keys)}<span class="faint">'
        f"{note}</span></div>"
    )


def _moment(moment: Moment, most: int) -> Iterator[str]:
    parts = [
        (str(category), wording.name(category), size)
        for category, size in moment.categories.items()
    ]
    parts += [
        ("faint", "awaiting streams", moment.awaiting_streams),
        ("bad", "fragmentation", moment.fragmentation),
        ("free", "cached", moment.cached),
    ]
    parts = [part for part in parts if part[2]]
    yield charts.bar(parts)
    yield _legend([(colour, f"{label} {format_size(size)}") for colour, label, size in parts])
    if moment.before_recording:
        yield f'<p class="faint">{escape(wording.before_recording(moment))}.</p>'
    yield (
        '<table><tr><th class="number">Held</th><th class="number">Blocks</th><th>Mostly</th><th>'
        "Line</th></tr>"
    )
    for holder in moment.lines[:most]:
        place = escape(wording.holder_place(holder))
        detail = escape(wording.detail(holder.location))
        yield (
            f'<tr><td class="number">{format_size(holder.bytes)}</td><td class="number">'
            f"{holder.blocks:,}</td>"
            f"<td>{_key(holder.category, wording.name(holder.category))}</td>"
            f'<td><code>{place}</code> <code class="faint">{detail}</code></td></tr>'
        )
    if rest := moment.allocated - sum(holder.bytes for holder in moment.lines[:most]):
        yield (
            f'<tr><td class="number">{format_size(rest)}</td><td></td><td></td><td class="faint">'
            "other lines</td></tr>"
        )
    yield "</table>"


def _failure(failure: Failure) -> Iterator[str]:
    yield f'<div class="failure"><h3 class="bad">Out of memory: {wording.request(failure)}</h3>'
    place = escape(wording.place(failure.location))
    detail = escape(wording.detail(failure.location))
    yield f'<p><code>{place}</code> <code class="faint">{detail}</code></p>'
    yield f"<p><b>Fix:</b> {escape(wording.remedy(failure))}.</p>"
    yield from _moment(failure.memory, 5)
    yield "</div>"


def _segments(explainer: Explainer) -> Iterator[str]:
    row = explainer.playback.peak
    layouts = sorted(explainer.layouts(row), key=lambda layout: -layout.extent.size)
    shown = layouts[: charts.MOST_SEGMENTS]
    count = (
        f"The largest {len(shown)} of {len(layouts):,}" if shown != layouts else f"All {len(shown)}"
    )
    yield (
        f'<h3>Segments at the peak</h3><p class="faint">{count}. Point at a block to see '
        "its line.</p>"
    )
    yield f'<div class="scroll">{charts.segments(explainer, shown, row)}</div>'


def _replay(device: Device, replay: Replay) -> Iterator[str]:
    yield (
        f"<h3>Replay</h3><p>{wording.fidelity(replay)}; "
        f"{escape(wording.verdict(device, replay))}.</p>"
    )
    yield '<table><tr><th class="number">Peak reserved</th><th>Settings</th></tr>'
    for trial in replay.trials:
        size = (
            format_size(trial.peak_reserved)
            if trial.fits or trial.gets_past
            else '<span class="bad">does not fit</span>'
        )
        yield (
            f'<tr><td class="number">{size}</td><td><code>'
            f"{escape(wording.setting(trial.alloc_conf))}</code> "
            f"<b>{wording.trial_note(trial)}</b></td></tr>"
        )
    yield "</table>"

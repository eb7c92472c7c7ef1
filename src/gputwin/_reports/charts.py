"""The page's pictures, as SVG. Their size does not depend on the length of the trace."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence

from gputwin._analysis.explanation import Explainer, Layout, Line
from gputwin._analysis.playback import Playback
from gputwin._reports import wording
from gputwin._units import format_size

_WIDTH, _LEFT = 960, 84
_SPAN = _WIDTH - _LEFT
_TOP, _BOTTOM = 18, 218
_ROW = 15
MOST_SEGMENTS = 200


def escape(text: object) -> str:
    return html.escape(wording.printable(str(text)))


def _svg(height: int, label: str, parts: Iterator[str]) -> str:
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">'
        f"{''.join(parts)}</svg>"
    )


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} fill="var(--{colour})"><title>{escape(tip)}</title></rect>'


def _text(x: float, y: float, anchor: str, words: str, kind: str = "") -> str:
    return (
        f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">'
        f"{escape(words)}</text>"
    )


def _rule(x1: float, y1: float, x2: float, y2: float, kind: str) -> str:
    return f'<line class="{kind}" x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"/>'


def bar(parts: Sequence[tuple[str, str, int]]) -> str:
    """Shares of a whole, each with a colour, a label and a size."""

    def boxes() -> Iterator[str]:
        total, x = sum(size for *_, size in parts) or 1, 0.0
        for colour, label, size in parts:
            yield _box(x, 0, size / total * _WIDTH, 22, colour, f"{label}: {format_size(size)}")
            x += size / total * _WIDTH

    return _svg(22, "Shares of reserved memory", boxes())


def timeline(playback: Playback, room: int | None) -> str:
    return _svg(_BOTTOM + 24, "Memory over time", _timeline(playback, room))


def _timeline(playback: Playback, room: int | None) -> Iterator[str]:
    """Events are evenly spaced, and each column shows the most that any of its events reached."""
    rows, first = playback.trace.rows, min(playback.trace.start, len(playback.trace.rows) - 1)
    count, highest = len(rows) - first, max(playback.peak_reserved, playback.peak_allocated, 1)
    in_view = room is not None and room <= 4 * highest  # Or the curves would be too flat to read.
    ceiling = max(highest, room if room and in_view else 0) * 1.04

    def x(row: float) -> float:
        return _LEFT + (max(row, first) - first) / count * _SPAN

    def y(size: float) -> float:
        return _BOTTOM - size / ceiling * (_BOTTOM - _TOP)

    step = 1 << max(math.ceil(math.log2(ceiling / 5)), 0)
    for level in range(0, int(ceiling) + 1, step):
        yield _rule(_LEFT, y(level), _WIDTH, y(level), "grid")
        yield _text(_LEFT - 8, y(level) + 4, "end", format_size(level).replace(".00", ""))
    columns = min(count, _SPAN)
    edges = [first + column * count // columns for column in range(columns + 1)]
    for values, colour, opacity in (
        (playback.reserved, "unknown", 0.4),
        (playback.allocated, "parameters", 0.9),
    ):
        steps = "".join(
            f"V{y(max(values[a:b])):.1f}H{x(b):.1f}" for a, b in itertools.pairwise(edges)
        )
        yield (
            f'<path d="M{_LEFT},{_BOTTOM}{steps}V{_BOTTOM}Z" fill="var(--{colour})" '
            f'opacity="{opacity}"/>'
        )
    if room is not None:
        height = y(room) if in_view else _TOP
        yield _rule(_LEFT, height, _WIDTH, height, "limit") if in_view else ""
        note = f"capacity, less the context: {format_size(room)}" + (
            "" if in_view else " (above the chart)"
        )
        yield _text(_LEFT + 4, height - 6, "start", note, "bad" if in_view else "")
    yield _rule(x(playback.peak + 0.5), _TOP, x(playback.peak + 0.5), _BOTTOM, "mark")
    for column in {round(x(row + 0.5)) for row in playback.failures}:
        yield _rule(column, _TOP, column, _BOTTOM, "limit")
    for quarter, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        row = first + (count - 1) * quarter // 4
        began, now = rows[first][6], rows[row][6]
        label = (
            f"{(now - began) / 1e6:.2f} s" if began and now >= began else f"event {row - first:,}"
        )
        yield _text(_LEFT + _SPAN * quarter / 4, _BOTTOM + 18, anchor, label)


def segments(explainer: Explainer, layouts: list[Layout], row: int) -> str:
    """One bar for each segment, at the full width whatever its size."""

    def parts() -> Iterator[str]:
        for index, layout in enumerate(layouts):
            yield _text(
                _LEFT - 8,
                index * _ROW + 11,
                "end",
                format_size(layout.extent.size).replace(".00", ""),
            )
            yield _box(
                _LEFT,
                index * _ROW,
                _SPAN,
                _ROW - 3,
                "free",
                f"free, for stream {layout.extent.stream:#x}",
            )
            yield from _blocks(explainer, layout, index * _ROW, row)

    return _svg(max(len(layouts), 1) * _ROW, "Segments at the peak", parts())


def _blocks(explainer: Explainer, layout: Layout, top: int, row: int) -> Iterator[str]:
    scale, drawn = _SPAN / layout.extent.size, 0.0
    least = (
        1.0 if len(layout.blocks) < 60 else _SPAN / 60
    )  # A block this thin covers its neighbours.
    for life in layout.blocks:
        start, end = (
            (address - layout.extent.address) * scale
            for address in (life.address, life.address + life.size)
        )
        if end > drawn:
            start = max(start, drawn)
            drawn = min(max(end, start + least), _SPAN)
            line, category = explainer.label(life)
            what = "freed, awaiting a stream" if life.released <= row else wording.name(category)
            tip = f"{format_size(life.size)}, {what}: {wording.place(Line.of(line))}"
            yield _box(_LEFT + start, top, max(drawn - start - 0.6, 0.4), _ROW - 3, category, tip)

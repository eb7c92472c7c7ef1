"""A report as one HTML file that fetches nothing."""

import jinja2
from markupsafe import Markup

from gputwin._reports import wording
from gputwin._reports.page import assets, history
from gputwin._reports.report import Evidence, Report
from gputwin._units import format_duration, format_size

_MOST_FAILURES = 100
_DATA_BYTES = 768 << 10  # For the histories of all devices together, compressed.


def render(report: Report, evidence: Evidence) -> str:
    used = report.used_devices()
    traced = [device.index for device in used if device.index in evidence]
    is_run = report.seconds is not None  # The files that a snapshot names are never opened.
    histories = {
        index: history.pack(evidence[index], _DATA_BYTES // len(traced), quote_source=is_run)
        for index in traced
    }
    return (
        _environment()
        .get_template("page.html")
        .render(
            report=report,
            devices=used,
            first=max(used, key=lambda d: (d.out_of_memory, d.peak_allocated), default=None),
            histories=histories,
            most_failures=_MOST_FAILURES // max(len(used), 1) + 1,
            assets=assets.load(with_charts=bool(histories)),
        )
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["wording"] = wording
    environment.filters.update(size=format_size, duration=format_duration, thousands="{:,}".format)
    return environment


def _printable(value: object) -> object:
    is_text = isinstance(value, str) and not isinstance(value, Markup)
    return wording.printable(str(value)) if is_text else value

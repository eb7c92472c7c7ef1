"""What a report says of the changes that a dry run made to files, and that were discarded."""

import os
from typing import TYPE_CHECKING

from gputwin._files.changes import Kind, is_folder
from gputwin._reports.report import Discarded, Report

if TYPE_CHECKING:
    from gputwin._files.settling import Settlement

_MOST_NAMED = 5  # For each kind of change. The report's `discarded` has them all.


def fill(report: Report, outcome: "Settlement", new_files_matter: bool) -> None:
    report.discarded = [Discarded(change.path, change.kind) for change in outcome.discarded]
    parts = []
    for kind in Kind.CHANGED, Kind.REMOVED, *[Kind.CREATED] * new_files_matter:
        names = sorted(
            (
                _shorten(c.path) + "/" * is_folder(c.copy or c.path)
                for c in outcome.discarded
                if c.kind == kind
            ),
            key=os.path.isabs,
        )
        if names:
            more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
            parts.append(f"{kind} {', '.join(names[:_MOST_NAMED])}{more}")
    if parts:
        report.caveats.append(
            f"The dry run's changes to files were discarded: it {'; '.join(parts)}. "
            "--writable PATH keeps those under a path"
        )


def _shorten(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))

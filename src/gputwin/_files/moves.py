"""Finding the files that a program moved out of `--writable`.

Their new place is discarded at the end of a dry run, so their old one has to stay as it was.
"""

import os
from collections.abc import Collection, Iterator

from gputwin._files.changes import Change, Kind
from gputwin._files.mounts import is_within


def losing_data(allowed: list[Change], discarded: Collection[Change], log: str) -> list[Change]:
    """Those allowed changes that would destroy a file whose new place is about to be discarded."""
    arrivals = [change for change in discarded if change.kind != Kind.REMOVED]
    sources = [change.moved_from for change in arrivals if change.moved_from]
    sources += _logged_sources(log, {change.path for change in arrivals})
    copies = {_identity(change.copy) for change in arrivals} - {None}
    new = (c for c in arrivals if c.kind == Kind.CREATED and os.path.isfile(c.copy))
    names = {os.path.basename(change.path) for change in new}

    def loses_data(change: Change) -> bool:
        path = change.path
        if any(is_within(path, source) or is_within(source, path) for source in sources):
            return True
        # Other programs, such as `mv`, leave no log. A move keeps a file's time, or else its name.
        inside = (os.path.join(root, name) for root, _, own in os.walk(path) for name in own)
        is_removed = change.kind == Kind.REMOVED
        return any(
            _identity(file) in copies or (is_removed and os.path.basename(file) in names)
            for file in (path, *inside)
        )

    return [change for change in allowed if change.kind != Kind.CREATED and loses_data(change)]


def _logged_sources(log: str, targets: set[str]) -> Iterator[str]:
    """The paths whose files have come to one of these, by one rename or by several."""
    if not os.path.exists(log):
        return
    with open(log, "rb") as file:
        paths = os.fsdecode(file.read()).split("\0")
    for source, target in reversed(list(zip(paths[::2], paths[1::2], strict=False))):
        if target in targets:
            targets.remove(target)
            targets.add(source)
            yield source


def _identity(path: str) -> tuple[int, int] | None:
    if not os.path.isfile(path):
        return None
    status = os.lstat(path)
    return status.st_size, status.st_mtime_ns

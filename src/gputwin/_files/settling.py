"""At the end of a dry run, applying to the real files those of its changes that may stay."""

import contextlib
import os
import shutil
from collections.abc import Collection
from typing import NamedTuple

from gputwin._files import keeping, moves
from gputwin._files.caches import Caches, is_bytecode
from gputwin._files.changes import Change, Kind, is_folder
from gputwin._files.mounts import is_within

_MOST_FAILURES = 5


class Settlement(NamedTuple):
    discarded: list[Change]  # Of a folder that went whole, only the folder.
    caveats: list[str]


def settle(
    changes: list[Change],
    *,
    writable: list[str],
    caches: Caches,
    withheld: Collection[str],
    results_under: str | None,
    rename_log: str,
) -> Settlement:
    """Carry out what the user allowed, and keep what is new in caches.

    `withheld` has the stubs of weights, and what would vouch for them. With `results_under`, the
    working directory, new logs and results are kept too.
    """
    allowed, cached, others = [], [], []
    for change in changes:
        if change.path in withheld:
            if not caches.holds(change.path):  # The caveats say what a cache still lacks.
                others.append(change)
        elif is_within(change.path, *writable) or caches.is_gputwins(change.path):
            allowed.append(change)
        elif caches.holds(change.path) or is_bytecode(change.path):
            cached.append(change)
        else:
            others.append(change)
    new = [c for c in cached if c.kind == Kind.CREATED and c.copy and not is_folder(c.copy)]
    kept = [change for change in new if caches.may_keep(change)]
    kept += keeping.logs_and_results(others, results_under) if results_under else []
    kept = [change for change in kept if change.path not in withheld]
    # Nobody misses a cache's locks, folders or bytecode.
    notable = others + [
        change
        for change in cached
        if not (is_bytecode(change.path) or is_folder(change.copy) or _is_empty(change))
    ]
    done = set()
    moved_out = moves.losing_data(allowed, others + cached, rename_log)
    failures = [
        f"{change.path} is left as it was, since the program moved it to where it may not write"
        for change in moved_out
    ]
    allowed = [change for change in allowed if change not in moved_out]
    for group in allowed, kept:
        for change in group:
            try:
                _carry_out(change, may_replace=group is allowed)
                done.add(change.path)
            except OSError as error:
                failures.append(f"The change to {change.path} is lost: {error.strerror}")
    return Settlement(_outermost(notable, done), failures[:_MOST_FAILURES])


def _is_empty(change: Change) -> bool:
    with contextlib.suppress(OSError):
        return not os.lstat(change.copy or change.path).st_size
    return True


def _carry_out(change: Change, may_replace: bool) -> None:
    path, folder = change.path, os.path.dirname(change.path)
    if os.path.realpath(folder) != folder:  # The program had put a folder in a link's place.
        raise OSError(0, "a link leads elsewhere")
    if may_replace and os.path.lexists(path):
        if is_folder(path):
            shutil.rmtree(path)
        elif change.kind == Kind.REMOVED or is_folder(change.copy):
            os.unlink(path)
    if is_folder(change.copy):
        os.makedirs(path)
    elif os.path.isfile(change.copy) or os.path.islink(change.copy):
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".gputwin-{os.urandom(4).hex()}.tmp")
        try:
            shutil.move(change.copy, draft)
            if may_replace or not os.path.lexists(path):  # A real run may have made it since.
                os.replace(draft, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)


def _outermost(changes: list[Change], done: set[str]) -> list[Change]:
    staying = set(done)
    for path in done:
        while (path := os.path.dirname(path)) not in staying:
            staying.add(path)
    discarded = {change.path: change for change in changes if change.path not in staying}
    return [c for path, c in discarded.items() if os.path.dirname(path) not in discarded]

"""Telling when a program's steps only repeat, so that its runs on other cards can end there."""

from typing import Any, NamedTuple

from gputwin._pytorch.exits import on_exit
from gputwin._pytorch.options import FIRST_STEPS
from gputwin._runtime.runtime import RUNTIME
from gputwin._units import KIB

_SMALL_ENDING = 64 * KIB  # After its last step, a program may still average its losses.


class _Totals(NamedTuple):
    """Of all devices' allocators."""

    requests: int = 0
    requested: int = 0
    retries: int = 0
    state: tuple[int, ...] = ()  # What is in use and cached.


class Repeats:
    """A step is new if its requests, or the state they leave, are unlike any earlier step's."""

    def __init__(self) -> None:
        self.known_after = 0  # The last new step of another run.
        self.is_enough = False
        self._seen: set[object] = set()
        self._last_new = 0
        self._totals = _Totals()
        on_exit(self._note_exit)

    def note_step(self, steps: int) -> None:
        before, now = self._totals, _totals()
        step = now.requests - before.requests, now.requested - before.requested, now.state
        self._totals = now
        if step not in self._seen:
            self._seen.add(step)
            self._last_new = steps
        elif 0 < self.known_after < steps and not now.retries:
            self.is_enough = True  # An allocator that is short of memory may still fail later.

    def _note_exit(self, failed: bool) -> None:
        if failed or not (RUNTIME.initialized and self._last_new):
            return
        if 0 <= _totals().requested - self._totals.requested <= _SMALL_ENDING:
            RUNTIME.record.note_repeats_after(max(self._last_new, FIRST_STEPS))


def _totals() -> _Totals:
    if not RUNTIME.initialized:
        return _Totals()
    session = RUNTIME.session()
    used = filter(session.driver.has_context, range(session.device_count))
    devices: list[dict[str, Any]] = [session.allocator.stats(device) for device in used]
    held = "requested_bytes", "allocated_bytes", "reserved_bytes", "inactive_split_bytes"
    return _Totals(
        sum(stats["allocation"]["all"]["allocated"] for stats in devices),
        sum(stats["requested_bytes"]["all"]["allocated"] for stats in devices),
        sum(stats["num_alloc_retries"] for stats in devices),
        tuple(stats[name]["all"]["current"] for stats in devices for name in held),
    )

"""Trying other settings of the allocator on a trace."""

from typing import NamedTuple

from gputwin._analysis.playback import Playback
from gputwin._analysis.replay import BOUNDLESS, AddressDriver, Advance, Replayer, emptying_rows
from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.device import DeviceAllocator
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.errors import OutOfMemoryError

CANDIDATES = (
    "",
    "expandable_segments:True",
    "max_split_size_mb:128",
    "max_split_size_mb:512",
    "roundup_power2_divisions:4",
    "roundup_power2_divisions:16",
)


class SettingsOutcome(NamedTuple):
    settings: str
    peak_reserved: int
    completed: bool  # Every allocation that succeeded in the trace did so here.
    rescued: set[int]  # The rows of recorded failures that succeeded here.


def try_settings(
    playback: Playback, settings: str, capacity: int | None, advance: Advance
) -> SettingsOutcome:
    """From an empty device.

    With no capacity, the rows before a recorded failure get the memory that was available at it.
    """
    replayer, rescued = Replayer(playback, settings, capacity or BOUNDLESS), set()
    rows, allocator = replayer.rows, replayer.allocator
    rooms = [] if capacity else [playback.room_at(row) for row in reversed(playback.failures)]
    reserved = allocator.stats.reserved_bytes.all
    emptied = emptying_rows(playback)
    try:
        for batch in replayer.indices(0, advance):
            with GATE:
                for index in batch:
                    action, address, size, _, stream, _, _ = rows[index]
                    if rooms:  # It can be no less than the trace shows to have been reserved.
                        replayer.driver.capacity = max(rooms[-1], playback.reserved[index])
                    if replayer.serve(action, address):
                        continue
                    if index in emptied:
                        replayer.driver.spend(len(allocator.pools))
                        allocator.empty_cache()
                    elif action == events.OOM:
                        replayer.driver.spend(len(allocator.pools))
                        if _would_fit(allocator, size, stream, replayer.driver):
                            rescued.add(index)
                        del rooms[-1:]
                        replayer.driver.capacity = capacity or BOUNDLESS
    except OutOfMemoryError:
        return SettingsOutcome(settings, reserved.peak, False, rescued)
    return SettingsOutcome(settings, reserved.peak, True, rescued)


def least_reserved(playback: Playback, settings: str, row: int) -> int:
    """What these settings would hold just before a row, with the cache emptied."""
    replayer = Replayer(playback, settings, BOUNDLESS)
    for batch in replayer.indices(0, lambda rows: None):
        with GATE:
            for action, address, *_ in replayer.rows[batch.start : min(batch.stop, row)]:
                replayer.serve(action, address)
    with GATE:
        replayer.allocator.empty_cache()
    return replayer.driver.used


def _would_fit(allocator: DeviceAllocator, size: int, stream: int, driver: AddressDriver) -> bool:
    allocator.routes = []
    if size > driver.capacity:
        return False
    if driver.used > driver.capacity:  # A memory fraction came into force on the way.
        allocator.empty_cache()
    try:
        allocator.free(allocator.allocate(max(size, 1), stream))
    except OutOfMemoryError:
        return False
    return True

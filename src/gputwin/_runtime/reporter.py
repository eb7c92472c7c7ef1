"""Turning what the checks see into findings that name the user's lines."""

import os
from collections.abc import Callable

from gputwin._checks.findings import Finding, Location, source_line
from gputwin._checks.history import Access
from gputwin._runtime.allocator.stacks import Stack, Stacks
from gputwin._runtime.places import users_frame
from gputwin._runtime.record import Record
from gputwin._units import format_size


class Reporter:
    def __init__(self, record: Callable[[], Record], stacks: Stacks) -> None:
        self.stream_names: dict[int, str] = {}
        self._record = record
        self._stacks = stacks
        self._places: dict[Stack | None, Location] = {}
        self._waits: dict[Location, memoryview] = {}

    def place(self, site: int | Stack, role: str) -> Location:
        stack = self._stacks.at(site) if isinstance(site, int) else site
        if stack not in self._places:
            if len(self._places) > 10_000:
                self._places.clear()
            file, line, _ = users_frame(stack.frames() if stack else []) or ("<unknown>", 0, "")
            file = file if file.startswith("<") else os.path.abspath(file)
            self._places[stack] = Location(file, line, "", source_line(file, line))
        return self._places[stack]._replace(role=role) if role else self._places[stack]

    def report(self, kind: str, message: str, fix: str, *places: Location) -> memoryview:
        known = [place for place in places if place.line] or places[:1]
        return self._record().finding(Finding(kind, message, fix, tuple(known)))

    def count_wait(self) -> None:
        place = self.place(self._stacks.current(), "")
        if place not in self._waits:
            self._waits[place] = self._record().waits_at(place)
        self._waits[place][0] += 1

    def race(self, old: Access, new: Access) -> None:
        if self._is_fsdps_own(old):
            return
        first, second = self.stream_names[old.stream], self.stream_names[new.stream]
        before = self.place(old.site, f"{_verb(old)} on {first}")
        tensor = f"a {format_size(old.region.size())} tensor"
        if old.life and old.life.freed and old.life is not new.life:
            self.report(
                "use-after-free",
                f"{tensor} was reused while {first} may still {_verb(old)} it",
                f"call record_stream() on the tensor with {first} before dropping it, or make "
                f"{second} wait for {first} before it reuses the memory",
                before,
                self.place(old.life.site, "freed"),
                self.place(new.site, f"reused on {second}"),
            )
        else:
            self.report(
                "stream-race",
                f"{second} {_verb(new)}s {tensor} that {first} may still {_verb(old)}",
                f"between these lines, make {second} wait for {first}: with wait_stream(), "
                "wait_event(), or a collective's wait()",
                before,
                self.place(new.site, f"{_verb(new)} on {second}"),
            )

    def ipc_race(self, before: Location, wrote: bool, new: Access) -> None:
        stream, verb = self.stream_names[new.stream], "write" if wrote else "read"
        self.report(
            "stream-race",
            f"{stream} {_verb(new)}s a shared {format_size(new.region.size())} tensor that another "
            f"process may still {verb}",
            "after the first line, synchronize() before telling the other process to go on, or "
            "record an Event(interprocess=True) that it waits for",
            before._replace(role=f"{verb} in another process"),
            self.place(new.site, f"{_verb(new)} on {stream}"),
        )

    def unsynced_timing(self, stream: int, recorded: int, read: int) -> None:
        self.report(
            "unsynced-timing",
            "elapsed_time() reads an event that nothing has waited for, and raises on a GPU if "
            "the event has not happened yet",
            "call synchronize() on that event first",
            self.place(recorded, f"recorded on {self.stream_names[stream]}"),
            self.place(read, "timed"),
        )

    def unsynced(self, copy: Access, deed: str, place: Location) -> None:
        stream, way = self.stream_names[copy.stream], "download" if copy.write else "upload"
        self.report(
            "unsynced-host-access",
            f"the host {deed} pinned memory while its {format_size(copy.region.size())} {way} on "
            f"{stream} may be in flight",
            "record an event after the copy and synchronize() it first, or drop non_blocking=True",
            self.place(copy.site, f"{way} on {stream}"),
            place,
        )

    def stale_input(self, use: Access, freed: int, replay: int) -> None:
        self.report(
            "stale-graph-input",
            f"a graph {_verb(use)}s a {format_size(use.region.size())} tensor that has been freed",
            "keep the captured tensor alive and refill it with copy_(), rather than "
            "rebinding its name",
            self.place(use.site, f"captured {_verb(use)}"),
            self.place(freed, "freed"),
            self.place(replay, "replayed"),
        )

    def _is_fsdps_own(self, access: Access) -> bool:
        """FSDP1 clears a dropped gradient on a stream that it never waits for.

        That stream is idle, so the write is over long before the next use. No program can mend it.
        """
        stack = self._stacks.at(access.site)
        file, _, function = next(iter(stack.frames() if stack else []), ("", 0, ""))
        return function == "_writeback_tensor" and file.endswith("/fsdp/_flat_param.py")


def _verb(access: Access) -> str:
    return "write" if access.write else "read"

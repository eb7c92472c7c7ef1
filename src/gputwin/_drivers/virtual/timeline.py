"""When a virtual stream is busy.

Kernels run at launch, so only a sleep leaves a backlog. It drains with the wall clock, and waiting
for it ends it at once. Events are stamped by a second clock, which jumps over the skipped time.
"""

import time


class Work:
    """A sleep, or a wait for one."""

    def __init__(self, seconds: float, after: list["Work"], now: float, stamp: float) -> None:
        self.seconds = seconds
        self.after = after
        self.queued = now
        self.end: float = self.due()
        self.stamp: float = max([stamp, *(work.stamp for work in after)]) + seconds

    def due(self) -> float:
        return max([self.queued, *(work.end for work in self.after)]) + self.seconds


def is_done(work: Work | None) -> bool:
    return work is None or work.end <= time.perf_counter()


class Timeline:
    def __init__(self) -> None:
        self._pending: list[Work] = []  # In order of submission, so each follows what it awaits.
        self._skipped = 0.0

    def add(self, seconds: float, *after: Work | None) -> Work:
        self._forget_finished()
        now = time.perf_counter()
        awaited = [work for work in after if work and not is_done(work)]
        self._pending.append(Work(seconds, awaited, now, now + self._skipped))
        return self._pending[-1]

    def stamp(self, after: Work | None) -> float:
        return max(time.perf_counter() + self._skipped, after.stamp if after else 0.0)

    def finish(self, target: Work | None) -> None:
        """End some work and all that it waits for. What follows it moves up."""
        if target is None or is_done(target):
            return
        now = time.perf_counter()
        self._skipped = max(self._skipped, target.stamp - now)
        needed = {target}
        for work in reversed(self._pending):
            if work in needed:
                work.end = min(work.end, now)
                needed.update(work.after)
        for work in self._pending:
            work.end = min(work.end, work.due())
        self._forget_finished()

    def _forget_finished(self) -> None:
        for work in self._pending:
            if is_done(work):
                work.after = []
                work.queued, work.seconds = work.end, 0.0
        self._pending = [work for work in self._pending if not is_done(work)]

"""Letting the ranks of a job agree on the step at which `fit` stops them."""

import time

import torch

from gputwin._runtime.runtime import RUNTIME


def let_peers_catch_up(seconds: float) -> None:
    """A rank that never reads its collectives' results can be many steps ahead of the others."""
    if RUNTIME.initialized:
        session, limit = RUNTIME.session(), time.monotonic() + seconds
        clock = session.monitor.mark(session.current_stream(session.current_device()).key)
        while not session.streams.backlog.has_ended(clock) and time.monotonic() < limit:
            pass  # Each call waits a little.


class Ranks:
    """The ranks of a job must stop at one step, or those that go on would wait for the others."""

    _VOTES, _LAST_STEP = "gputwin/settled", "gputwin/last_step"

    def __init__(self, alone: bool) -> None:
        self._alone = alone
        self.has_voted = False
        self._last_step: int | None = None

    def agree_on_last_step(self, steps: int) -> int | None:
        """Tell the others that this rank could stop now. None until all of them have said so."""
        dist = torch.distributed
        if self._alone or not (dist.is_available() and dist.is_initialized()):
            return steps
        if self._last_step is None:
            store = dist.distributed_c10d._get_default_store()
            try:
                if not self.has_voted and store.add(self._VOTES, 1) == dist.get_world_size():
                    store.set(self._LAST_STEP, str(steps + 2))  # Another may be a step ahead.
                self.has_voted = True
                if store.check([self._LAST_STEP]):
                    self._last_step = int(store.get(self._LAST_STEP))
            except dist.DistError:  # The store has gone with rank 0.
                self._last_step = steps
        return self._last_step

"""Allocations and frees at random, with streams, pools and graphs as the profile asks."""

import math


class RandomWalk:
    def __init__(self, program, rng, profile):
        self.program, self.rng, self.profile = program, rng, profile
        self._recent_sizes = []
        self._owners = []  # The `MemPool`s or graphs that exist.
        self._pool_of_owner = {}
        self._capturing = None  # The stream.

    def run(self, length):
        rounds = {None: self._step, "pools": self._use_pool, "graphs": self._capture_graph}
        while self.program.length < length:
            rounds[self.profile.private_pools]()

    def _step(self):
        program, rng, profile = self.program, self.rng, self.profile
        roll, may_wait = rng.random(), self._capturing is None
        if profile.side_streams and roll < 0.25:
            stream = rng.randint(0, profile.side_streams)
            if roll < 0.15 and program.live:
                program.do("record_stream", self._some_tensor(), stream)
            elif may_wait:
                program.do("busy" if roll < 0.21 else "sync", stream)
        elif roll > 1 - profile.empty_cache_rate and may_wait:
            program.do("empty_cache")
        elif 0.5 < roll < 0.5015:
            program.do(rng.choice(["reset_peak", "reset_peak", "reset_accumulated"]))
        elif 0.6 < roll < 0.606 and profile.later_fractions:
            program.do("set_fraction", rng.choice(profile.later_fractions))
        elif 0.7 < roll < 0.7 + profile.mass_free_rate:
            program.free(*rng.sample(list(program.live), len(program.live) * 4 // 5))
        elif not program.live or rng.random() < (0.7 if self._has_room() else 0.3):
            self._allocate()
        else:
            program.free(self._some_tensor())

    def _steps(self, fewest, most):
        for _ in range(self.rng.randint(fewest, most)):
            self._step()

    def _has_room(self):
        """The limits rise and fall, so that the cache both grows and lies idle."""
        live, profile = self.program.live, self.profile
        share = 0.65 + 0.35 * math.sin(self.program.length / 70)
        fits = sum(live.values()) < profile.live_bytes * share
        return fits and len(live) < profile.live_tensors * share

    def _some_tensor(self):
        tensors = list(self.program.live)
        return self.rng.choice(tensors[-8:] if self.rng.random() < 0.5 else tensors)

    def _allocate(self):
        rng, recent, stream = self.rng, self._recent_sizes, self._capturing
        size = rng.choice(recent) if recent and rng.random() < 0.25 else self.profile.request(rng)
        self._recent_sizes = [*recent[-15:], size]
        if stream is None:
            stream = rng.choice([0, rng.randint(0, self.profile.side_streams)])
        self.program.alloc(size, stream)

    def _use_pool(self):
        program, rng = self.program, self.rng
        if not self._owners or rng.random() < 0.35:
            flags = [self.profile.pool_flags and rng.random() < odds for odds in (0.5, 0.3)]
            program.do("pool_new", self._new_owner(), *flags)
        program.pool = rng.choice(self._owners)
        program.do("pool_begin", program.pool)
        self._steps(10, 70)
        program.do("pool_end", program.pool)
        program.pool = None
        self._steps(20, 90)
        self._maybe_release("pool_release")

    def _capture_graph(self):
        program, rng = self.program, self.rng
        other = rng.choice(self._owners) if self._owners and rng.random() < 0.4 else None
        program.synchronize()
        if rng.random() < 0.5:
            program.do("empty_cache")
        graph = self._new_owner(other)
        self._capturing = rng.randint(1, self.profile.side_streams)
        program.pool = self._pool_of_owner[graph]
        program.do("capture_begin", graph, self._capturing, other)
        self._steps(20, 80)
        program.do("capture_end", graph)
        if self.profile.sync_after_capture:
            program.do("sync", self._capturing)
        self._capturing = program.pool = None
        self._steps(30, 100)
        self._maybe_release("graph_release")

    def _new_owner(self, sharing_with=None):
        owner = len(self._pool_of_owner)
        self._pool_of_owner[owner] = self._pool_of_owner.get(sharing_with, owner)
        self._owners.append(owner)
        return owner

    def _maybe_release(self, op):
        program, owners = self.program, self._owners
        if self.rng.random() < 0.12 * len(owners):
            owner = owners.pop(self.rng.randrange(len(owners)))
            if self.profile.drain_pools:
                pool = self._pool_of_owner[owner]
                program.free(*[t for t in program.live if program.pool_of_tensor[t] == pool])
            program.do(op, owner)

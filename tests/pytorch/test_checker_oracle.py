"""The checks against a brute-force model, on random streams, events, views and frees."""

import random

import pytest
import torch

from gputwin._runtime.runtime import RUNTIME

SIDE = 6


class Model:
    """Every launch keeps the whole set of those before it, and every access its set of bytes."""

    def __init__(self, streams):
        self.behind = [set() for _ in range(streams)]
        self.host, self.accesses, self.launches = set(), [], 0

    def launch(self, stream, uses):
        """The kinds of the races that a launch has with earlier ones."""
        before, kinds = self.behind[stream] | self.host, set()
        for places, write, life in uses:
            for launch, old_places, old_write, old_life in self.accesses:
                if launch not in before and (write or old_write) and places & old_places:
                    kinds.add("stream-race" if life is old_life else "use-after-free")
        self.launches += 1
        self.accesses += [(self.launches, *use) for use in uses]
        self.behind[stream].add(self.launches)
        return kinds

    def fence(self, places, stream):
        covered = self.behind[stream]
        self.accesses = [
            (launch, old - places if launch in covered else old, *rest)
            for launch, old, *rest in self.accesses
        ]


def places_of(view):
    start, (down, across) = view.data_ptr(), view.stride()
    rows, columns = map(range, view.shape)
    return {start + 4 * (row * down + column * across) for row in rows for column in columns}


def random_view(rng, tensor, shape):
    def part(size):
        step = rng.choice([1, 2]) if size <= SIDE // 2 else 1
        start = rng.randint(0, SIDE - 1 - (size - 1) * step)
        return slice(start, start + (size - 1) * step + 1, step)

    return (tensor.t() if rng.random() < 0.3 else tensor)[part(shape[0]), part(shape[1])]


class Program:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.streams = [torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        self.model, self.events, self.current = Model(3), [], 0
        self.tensors = []  # Each with its life, which lists its home stream and the recorded ones.

    def allocate(self, stream):
        self.tensors.append((torch.empty(SIDE, SIDE, device="cuda"), [stream]))

    def free(self, stream):
        tensor, life = self.tensors.pop(self.rng.randrange(len(self.tensors)))
        places = places_of(tensor)
        del tensor
        torch.cuda.memory_allocated()
        for user in set(life) - {life[0]}:
            self.model.fence(places, user)

    def record_stream(self, stream):
        tensor, life = self.rng.choice(self.tensors)
        tensor.record_stream(self.streams[stream])
        life.append(stream)

    def compute(self, stream):
        shape = [self.rng.randint(1, SIDE) for _ in range(2)]
        (target, life), (source, other) = self.rng.sample(self.tensors, 2)
        target, source = (random_view(self.rng, tensor, shape) for tensor in (target, source))
        self.rng.choice([target.add_, target.copy_])(source)
        uses = (places_of(target), True, life), (places_of(source), False, other)
        return self.model.launch(stream, uses)

    def record(self, stream):
        self.events.append((self.streams[stream].record_event(), set(self.model.behind[stream])))

    def wait(self, stream):
        if self.events:
            event, covered = self.rng.choice(self.events[-3:])
            event.wait()
            self.model.behind[stream] |= covered

    def wait_stream(self, stream):
        other = self.rng.randrange(3)
        self.streams[stream].wait_stream(self.streams[other])
        self.model.behind[stream] |= self.model.behind[other]

    def synchronize(self, stream):
        waited, covered = self.rng.choice(
            [(self.streams[stream], self.model.behind[stream]), *self.events[-1:]]
        )
        self.rng.choice([waited.synchronize, waited.query])()
        self.model.host |= covered

    def step(self):
        weights = {"allocate": 2, "free": 2, "record_stream": 1, "compute": 9, "record": 2}
        weights |= {"wait": 2, "wait_stream": 2, "synchronize": 0.5}
        (name,) = self.rng.choices(list(weights), list(weights.values()))
        if self.rng.random() < 0.35:
            self.current = self.rng.randrange(3)
        with torch.cuda.stream(self.streams[self.current]):
            return getattr(self, name if len(self.tensors) > 1 else "allocate")(self.current)


@pytest.mark.parametrize("seeds", [range(30), range(30, 60)], ids=str)
def test_a_launch_is_reported_exactly_when_it_races(seeds):
    outcomes = []
    for seed in seeds:
        program = Program(seed)
        for step in range(120):
            expected = program.step() or set()
            found = {finding.kind for finding, _ in RUNTIME.record.take_findings()}
            assert bool(found) == bool(expected) and found <= expected, (seed, step)
            outcomes += found or [None]
        torch.cuda.synchronize()
    assert all(outcomes.count(kind) > 20 for kind in ("stream-race", "use-after-free", None))

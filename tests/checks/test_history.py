import itertools
import random

from gputwin._checks.history import Access, History
from gputwin._checks.regions import Region


def random_region(rng):
    repeats = sorted((rng.randint(2, 40), rng.randint(2, 4)) for _ in range(rng.randrange(4)))
    return Region(0, rng.randrange(100), rng.randint(1, 6), repeats)


def bytes_of(region):
    steps = [range(0, stride * count, stride) for stride, count in region.repeats]
    return {region.address + sum(p) for p in itertools.product(range(region.run), *steps)}


def test_views_overlap_exactly_when_they_share_a_byte():
    rng, outcomes = random.Random(0), []
    for _ in range(5000):
        first, second = random_region(rng), random_region(rng)
        outcomes.append(first.overlaps(second))
        assert outcomes[-1] == bool(bytes_of(first) & bytes_of(second))
    assert 500 < sum(outcomes) < 4500


def test_two_halves_of_a_million_rows_are_told_apart_at_once():
    left, right = (Region(0, start, 8, [(16, 10**6)]) for start in (0, 8))
    assert not left.overlaps(right) and left.overlaps(Region(0, 16 * 999_999, 1))


def test_history_stays_bounded_when_nothing_ever_waits():
    history, sizes = History(), []
    for serial in range(1, 100_000):
        history.add(Access(serial % 2, serial, 0, True, Region(0, serial * 8, 4), None))
        sizes.append(len(history))
    assert max(sizes[50_000:]) <= max(sizes[:50_000]) < 25_000

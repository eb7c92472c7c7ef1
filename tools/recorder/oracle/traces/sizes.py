"""Distributions of request sizes. Each is a function of a `random.Random`."""

import math

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def between(low, high):
    """Uniform in the logarithm."""
    return lambda rng: min(high, int(math.exp(rng.uniform(math.log(low), math.log(high + 1)))))


def blend(*weighted):
    weights, distributions = zip(*weighted, strict=True)
    return lambda rng: rng.choices(distributions, weights)[0](rng)


def near(*sizes):
    offsets = [0, 0, 0, -1, 1, -511, 511, -512, 512, -513, 513]
    return lambda rng: max(0, rng.choice(sizes) + rng.choice(offsets))


def whole_mib(rng):
    """These make many blocks of equal size."""
    return rng.choice([1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 64]) * MIB


def _mib(*sizes):
    return [size * MIB for size in sizes]


small = between(1, MIB)
medium = between(MIB + 1, 10 * MIB - 1)
large = between(10 * MIB, 300 * MIB)
boundaries = near(
    0, 512, 1024, MIB // 2, *_mib(1, 1, 2, 9, 10, 10, 11, 12, 18, 19, 20, 20, 21, 22, 40)
)
mixed = blend((4, small), (3, medium), (2, large), (1, boundaries), (1, whole_mib))
heavy = blend((2, small), (2, medium), (5, large), (1, whole_mib))
oversize = blend(
    (1, small),
    (2, medium),
    (4, large),
    (3, near(*_mib(12, 20, 30, 32, 44, 52, 62, 64, 84, 104, 128))),
)
_EIGHTHS = [(1 << power) * n // 8 for power in range(9, 29) for n in (8, 9, 10, 12, 14)]
powers = blend((3, mixed), (2, near(*_EIGHTHS)))

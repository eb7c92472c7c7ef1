"""From what `gputwin calibrate` has timed on a GPU to the numbers of its card file."""

from collections.abc import Sequence
from typing import NamedTuple

from gputwin._drivers.virtual.card_file import FITTED
from gputwin._drivers.virtual.card_table import Card
from gputwin._timing import fitting
from gputwin._timing.costs.products import on_tensor_cores
from gputwin._timing.fitting import Measurement, Unknown
from gputwin._timing.host import host_seconds
from gputwin._timing.kernels import Kernel
from gputwin._timing.speeds import speeds_of

_NUMBERS = "latency_us", "memory", "operands", "ramp_us", "float32", "burst", "feed", "waves"
_OF_TENSOR_CORES = "tensor", "store", "few_rows", "overlap", "small_tiles"


class Timings(NamedTuple):
    kernels: Sequence[tuple[Kernel, float]]  # With the seconds on the GPU.
    calls: Sequence[Kernel]  # One for each of some calls,
    host_seconds: float  # and the time that the host took for them all.


class Calibration(NamedTuple):
    numbers: dict[str, float]
    error: float  # The mean, over the kernels that were fitted.


def calibrate(card: Card, timings: Timings) -> Calibration:
    start = speeds_of(card)
    names = *_NUMBERS, *_OF_TENSOR_CORES * on_tensor_cores("float16", start), "pcie"
    measurements = [Measurement(card, {kernel: 1}, seconds) for kernel, seconds in timings.kernels]
    found = fitting.fit(measurements, {card: start}, [Unknown(card, n) for n in names], 0.002, 30)
    numbers = {unknown.name: value for unknown, value in found.items()}
    modelled = sum(host_seconds([kernel], start) for kernel in timings.calls)
    numbers["host"] = start.fitted.host * timings.host_seconds / modelled
    for name, value in numbers.items():
        least, most = FITTED[name]
        numbers[name] = float(f"{min(max(value, least), most):.3g}")
    speeds = start._replace(fitted=start.fitted._replace(**numbers))
    errors = [abs(one.predicted(speeds) / one.seconds - 1) for one in measurements]
    return Calibration(numbers, sum(errors) / len(errors))

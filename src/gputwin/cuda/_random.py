"""The devices' random state. Before initialisation, changes to it are deferred."""

import operator
from collections.abc import Callable, Iterable

from gputwin._runtime.generators import Generator
from gputwin._runtime.runtime import RUNTIME
from gputwin.cuda._devices import Device, _get_device_index, device_count


def get_rng_state(device: Device = "cuda") -> bytes:
    """The seed and the offset, in the 16 bytes that PyTorch uses."""
    return _generator(device).get_state()


def get_rng_state_all() -> list[bytes]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state(new_state: bytes, device: Device = "cuda") -> None:
    state = memoryview(new_state).tobytes()
    RUNTIME.lazy_call(lambda: _generator(device).set_state(state))


def set_rng_state_all(new_states: Iterable[bytes]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)


def manual_seed(seed: int) -> None:
    seed = operator.index(seed)
    RUNTIME.lazy_call(lambda: _generator(None).manual_seed(seed), replaces="seed")


def manual_seed_all(seed: int) -> None:
    seed = operator.index(seed)
    _seed_every_device(lambda: seed)


def seed() -> None:
    """Seed the current device from the operating system."""
    RUNTIME.lazy_call(lambda: _generator(None).seed(), replaces="seed")


def seed_all() -> None:
    """Give all devices one seed from the operating system."""
    _seed_every_device(lambda: _generator(0).seed())


def initial_seed() -> int:
    return _generator(None).initial_seed()


def _generator(device: Device) -> Generator:
    session = RUNTIME.session()
    return session.generators[session.checked(_get_device_index(device, optional=True))]


def _seed_every_device(draw: Callable[[], int]) -> None:
    def apply() -> None:
        value = draw()
        for generator in RUNTIME.session().generators:
            generator.manual_seed(value)

    RUNTIME.lazy_call(apply, replaces="seed_all")

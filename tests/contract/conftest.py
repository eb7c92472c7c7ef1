"""One suite for every driver: the virtual one, unless GPUTWIN_DRIVER says `nvidia`."""

import gc
import os

import pytest
from contract.receiver import Receiver

from gputwin import cuda
from gputwin._runtime.runtime import RUNTIME


@pytest.fixture(autouse=True)
def session(request):
    if os.environ.get("GPUTWIN_DRIVER") != "nvidia":
        request.getfixturevalue("fresh")
    session = RUNTIME.session()
    yield session
    RUNTIME.configure_allocator("expandable_segments:False")
    cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    for device in range(min(session.device_count, 2)):
        cuda.synchronize(device)
    cuda.empty_cache()
    session.allocator.empty_pinned_cache()


@pytest.fixture
def driver(session):
    return session.driver


@pytest.fixture
def cycles(driver):
    """A sleep that outlasts the next few calls. Only on hardware does waiting for it take time."""
    return 10**13 if driver.name == "virtual" or cuda.get_device_name() == "Double" else 10**9


@pytest.fixture
def two_devices():
    if cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.fixture(params=["False", "True"], ids=["segments", "expandable"])
def either_memory(request, session):
    RUNTIME.configure_allocator(f"expandable_segments:{request.param}")


@pytest.fixture
def receiver(driver, monkeypatch):
    monkeypatch.setenv("GPUTWIN_DRIVER", driver.name)
    receiver = Receiver()
    yield receiver
    receiver.kill()

import gc
import os

import pytest

from gputwin._drivers.virtual.driver import VirtualDriver
from gputwin._drivers.virtual.machine import Machine
from gputwin._pytorch.environment import share_cores
from gputwin._runtime.runtime import RUNTIME, Runtime

share_cores()


def pytest_collection_finish():
    """Many tests collect garbage, which takes half a second if it goes through the imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    if os.environ.get("GPUTWIN_DRIVER") != "nvidia":  # Real GPUs that are hidden must stay so.
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def make_runtime(monkeypatch):
    """Builds runtimes apart from the process's own."""

    def make(memory="1GiB", gpus=1, conf=""):
        monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", conf)
        runtime = Runtime()
        runtime.use_driver(VirtualDriver(Machine.build(None, gpus, memory, 0)))
        return runtime

    return make


@pytest.fixture
def make_current(make_runtime, monkeypatch):
    """Makes the process's own runtime start afresh."""

    def make(*args, **kwargs):
        for name, value in vars(make_runtime(*args, **kwargs)).items():
            monkeypatch.setattr(RUNTIME, name, value)
        return RUNTIME

    return make


@pytest.fixture
def fresh(make_current):
    """Gives `gputwin.cuda` two GPUs of 1 GiB. It fails a test that leaves a finding."""
    runtime = make_current(gpus=2)
    yield
    assert not runtime.record.take_findings()

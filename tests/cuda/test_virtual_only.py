import ctypes

import numpy as np
import pytest
from support import output, python

from gputwin import SetupError, cuda
from gputwin._runtime.runtime import RUNTIME

pytestmark = pytest.mark.usefixtures("fresh")


def saxpy(a, x, y):
    y += a * x


def test_a_python_kernel_works_on_views_of_device_memory():
    x, y = cuda.FloatStorage([1, 2]), cuda.FloatStorage([10, 20, 30])
    tail = y[1:]
    cuda.launch(saxpy, 3, x, tail, reads=[x], writes=[tail])
    assert y.tolist() == [10, 23, 36]


def test_a_kernel_is_held_to_what_it_declares():
    x, elsewhere = cuda.FloatStorage([1]), cuda.FloatStorage([1], device=1)
    with pytest.raises(ValueError, match="read-only"):
        cuda.launch(saxpy, 1, x, x, reads=[x])
    with pytest.raises(ValueError, match="argument 1 of the kernel is in neither"):
        cuda.launch(saxpy, 1, x, x)
    with pytest.raises(RuntimeError, match="is on cuda:1"):
        cuda.launch(saxpy, 1, elsewhere, x, reads=elsewhere, writes=x)
    with pytest.raises(TypeError, match="take storages"):
        cuda.launch(saxpy, reads=[np.zeros(1)])
    assert x.tolist() == [1]


@pytest.mark.parametrize(
    ("code", "touches"),
    [
        ("host[0, 1]", True),
        ("host.sum()", True),
        ("np.concatenate([host, host])", True),
        ("host[::-1, 3].tolist()", True),
        ("host[0] = 0", True),
        ("np.add(1, 2, out=host[0])", True),
        ("host[0, 1:].shape, np.shape(host), host.T", False),
        ("host[1] += host[1, 2]", False),
        ("host[1].fill(0)", False),
    ],
)
def test_numpy_must_keep_off_pinned_memory_until_its_download_is_waited_for(code, touches):
    names = {"np": np, "host": cuda.pinned_empty((2, 4))}
    cuda.FloatStorage([1, 2, 3, 4]).numpy(names["host"][0], non_blocking=True)
    exec(code, names)
    kinds = [finding.kind for finding, _ in RUNTIME.record.take_findings()]
    assert kinds == ["unsynced-host-access"] * touches
    cuda.synchronize()
    exec(code, names)


@pytest.mark.parametrize("call", [cuda.current_blas_handle, cuda.use_for_cupy])
def test_what_needs_hardware_says_so(call):
    with pytest.raises(SetupError, match="virtual"):
        call()


def test_a_blocking_stream_takes_turns_with_the_default_stream():
    slot = ctypes.c_void_p()
    cuda.cudart().cudaStreamCreate(ctypes.addressof(slot))
    cuda._sleep(10**13)
    assert cuda.Stream().record_event().query() and cuda.utilization() == 100
    assert not cuda.ExternalStream(slot.value).record_event().query()


def test_amp_imports_torch_only_when_it_is_used():
    assert (
        output(
            python(
                """
        import sys
        from gputwin import cuda
        print(repr(cuda.amp) and repr(cuda.sparse) and "torch" in sys.modules)
        print(cuda.amp.GradScaler().is_enabled())
    """,
                env={"GPUTWIN_DRIVER": "virtual"},
            )
        )
        == "False\nTrue"
    )

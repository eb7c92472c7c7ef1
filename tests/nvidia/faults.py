"""What only the double can show. `test_on_the_double.py` runs this in a process that has it."""

import ctypes
import gc
import sys
import threading
import types

import pytest
from cuda import pathfinder
from cuda.bindings import driver as cu
from support import assert_books_balance

from gputwin import SetupError, cuda
from gputwin._drivers.nvidia import blas
from gputwin._runtime.runtime import RUNTIME

MIB = 2**20
DOUBLE = ctypes.CDLL("libcuda.so.1")


def fail(name, status=999, skip=0):
    DOUBLE.double_fail(name.encode(), status, skip)


@pytest.fixture(autouse=True)
def _nothing_is_left():
    cuda.init()
    yield
    fail("")
    RUNTIME.configure_allocator("expandable_segments:False")
    gc.collect()
    assert_books_balance(
        [s for s in cuda.memory_snapshot() if not s["device"]], cuda.memory_stats_as_nested_dict(0)
    )
    cuda.empty_cache()
    assert (DOUBLE.double_used(0), DOUBLE.double_used(1), cuda.memory_reserved()) == (0, 0, 0)
    assert int(cu.cuCtxGetCurrent()[1]) == 0


def test_the_context_is_the_primary_one_and_the_callers_stays_current():
    theirs = cu.cuDevicePrimaryCtxRetain(1)[1]
    cu.cuCtxPushCurrent(theirs)
    storages = [cuda.ByteStorage(4, device=device) for device in (0, 1)]
    assert [int(cu.cuMemsetD8Async(s.data_ptr(), 9, 4, 0)[0]) for s in storages] == [1, 0]
    assert storages[1].tolist() == [9] * 4
    assert int(cu.cuCtxPopCurrent()[1]) == int(theirs)


def test_one_refusal_of_memory_is_retried():
    fail("cuMemAlloc", 2)
    retries = cuda.memory_stats()["num_alloc_retries"]
    assert cuda.IntStorage([1]).tolist() == [1]
    assert cuda.memory_stats()["num_alloc_retries"] == retries + 1


@pytest.mark.parametrize(
    "name",
    [
        "cuMemAlloc",
        "cuMemHostAlloc",
        "cuMemcpyAsync",
        "cuMemcpyPeerAsync",
        "cuMemsetD32Async",
        "cuEventCreate",
        "cuEventRecord",
        "cuEventQuery",
        "cuStreamQuery",
        "cuStreamWaitEvent",
        "cuStreamSynchronize",
        "cuLaunchKernel",
        "cuCtxPushCurrent",
        "cuCtxSynchronize",
        "cuMemFree",
        "cuMemGetInfo",
    ],
)
def test_a_failed_call_is_raised_by_name_and_loses_nothing(name):
    def work():
        side, storage = cuda.Stream(), cuda.IntStorage(1).fill_(3)
        cuda._sleep(1)
        assert storage.cuda(1).tolist() == [3]
        storage.numpy(cuda.pinned_empty(1, "int32"))
        storage.record_stream(side)
        del storage
        cuda.IntStorage(1)
        side.query()
        cuda.mem_get_info()
        cuda.empty_cache()
        RUNTIME.session().allocator.empty_pinned_cache()

    fail(name)
    with pytest.raises(cuda.AcceleratorError, match=f"{name} returned 999") as failure:
        work()
    assert failure.value.error_code == 999
    del failure
    work()


def test_a_block_whose_event_cannot_be_recorded_is_not_lost():
    storage = cuda.IntStorage(1)
    storage.record_stream(cuda.Stream())
    fail("cuEventRecord")
    del storage
    with pytest.raises(cuda.AcceleratorError):
        cuda.memory_allocated()
    assert cuda.memory_allocated() == 0


@pytest.mark.parametrize(
    ("name", "skip"),
    [("cuMemAddressReserve", 0), ("cuMemCreate", 2), ("cuMemMap", 2), ("cuMemSetAccess", 2)],
)
def test_mapping_that_fails_halfway_gives_its_pages_back(name, skip):
    RUNTIME.configure_allocator("expandable_segments:True")
    fail(name, skip=skip)
    with pytest.raises(cuda.AcceleratorError, match=name):
        cuda.ByteStorage(100 * MIB)
    assert DOUBLE.double_used(0) == 0
    assert cuda.ByteStorage(100 * MIB).fill_(1)[-1] == 1


def test_events_are_destroyed_from_any_thread():
    before, events = DOUBLE.double_live_events(), [cuda.Stream(1).record_event()]
    assert DOUBLE.double_live_events() == before + 1
    thread = threading.Thread(target=events.clear)
    thread.start()
    thread.join()
    assert DOUBLE.double_live_events() == before


def test_a_copy_turns_peer_access_on():
    cuda.IntStorage([1], device=1).cuda(0)
    assert DOUBLE.double_peers(1)


def test_nvml_finds_a_device_by_its_uuid():
    assert (cuda.utilization(0), cuda.utilization(1), cuda.memory_usage()) == (10, 11, 20)
    assert cuda.get_device_properties(1).uuid == "22222222-2222-2222-2222-222222222222"


def test_without_nvml_its_users_say_so_and_the_allocator_does_without():
    fail("nvmlInitWithFlags", 9)
    with pytest.raises(SetupError, match="NVML failed"):
        cuda.utilization()
    fail("nvmlInitWithFlags", 9)
    with pytest.raises(cuda.OutOfMemoryError, match=r"is free\. Of the allocated"):
        cuda.ByteStorage(2**31)


def test_a_blas_handle_follows_the_thread_the_device_and_the_stream(monkeypatch):
    def absent(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", absent)
    with pytest.raises(SetupError, match="cuBLAS is not installed"):
        cuda.current_blas_handle()
    found = types.SimpleNamespace(abs_path="libcublas.so.13")
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: found)
    side, handles = cuda.Stream(), [cuda.current_blas_handle()]
    with cuda.stream(side):
        assert cuda.current_blas_handle() == handles[0]
    assert ctypes.c_void_p.from_address(handles[0]).value == side.cuda_stream
    with cuda.device(1):
        handles.append(cuda.current_blas_handle())
    thread = threading.Thread(target=lambda: handles.append(cuda.current_blas_handle()))
    thread.start()
    thread.join()
    assert len(set(handles)) == 3
    blas._library.cache_clear()


def test_a_python_kernel_is_refused():
    with pytest.raises(NotImplementedError, match="virtual driver only"):
        cuda.launch(print)


def test_cupy_allocates_on_its_own_device_and_stream(monkeypatch):
    """CuPy's runtime cannot start on the double, so this has the few names that the hook uses."""
    side, hooks = cuda.Stream(1), []
    current = types.SimpleNamespace(ptr=side.cuda_stream)
    api = types.SimpleNamespace(
        runtime=types.SimpleNamespace(getDevice=lambda: 1),
        memory=types.SimpleNamespace(OutOfMemoryError=MemoryError),
        get_current_stream=lambda: current,
        UnownedMemory=lambda *fields: fields,
        MemoryPointer=lambda memory, offset: memory,
        set_allocator=hooks.append,
    )
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(cuda=api))
    cuda.use_for_cupy()
    address, size, owner, device = hooks[0](100)
    (segment,) = cuda.memory_snapshot()
    assert (segment["address"], segment["stream"], size, device) == (
        address,
        side.cuda_stream,
        100,
        1,
    )
    del owner
    assert cuda.memory_allocated(1) == 0
    with pytest.raises(MemoryError):
        hooks[0](2**31)
    current.ptr = 2
    with pytest.raises(RuntimeError, match="per-thread default stream"):
        hooks[0](1)

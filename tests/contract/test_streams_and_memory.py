import ctypes
import threading
import types

import numpy as np
import pytest

from gputwin import cuda

MIB = 2**20


def test_a_busy_stream_holds_back_its_events_and_those_who_wait(cycles):
    busy, waiter, idle = cuda.Stream(), cuda.Stream(priority=-1), cuda.Stream()
    before = busy.record_event()
    before.synchronize()
    with cuda.stream(busy):
        cuda._sleep(cycles)
    after = busy.record_event()
    waiter.wait_event(after)
    waited = waiter.record_event()
    assert [x.query() for x in (before, idle, after, busy, waited)] == [
        True,
        True,
        False,
        False,
        False,
    ]
    waiter.synchronize()
    assert after.query() and busy.query() and waiter.priority == -1


def test_elapsed_time_counts_a_sleep(cycles):
    start, end = cuda.Event(enable_timing=True), cuda.Event(enable_timing=True)
    start.record()
    cuda._sleep(cycles)
    end.record()
    with pytest.raises(RuntimeError, match="must be completed"):
        start.elapsed_time(end)
    end.synchronize()
    assert start.elapsed_time(end) > 0.5 * cycles / cuda.get_device_properties().clock_rate


def test_a_foreign_stream_can_be_used_by_handle_or_by_protocol(cycles):
    slot, cudart = ctypes.c_void_p(), cuda.cudart()
    cuda.check_error(cudart.cudaStreamCreate(ctypes.addressof(slot)))
    external = cuda.ExternalStream(slot.value)
    assert external == cuda.ExternalStream(
        types.SimpleNamespace(__cuda_stream__=lambda: (0, slot.value))
    )
    assert cuda.ExternalStream(1) == cuda.default_stream()
    with cuda.stream(external):
        assert cuda.current_stream().__cuda_stream__() == (0, slot.value)
        cuda._sleep(cycles)
    assert not external.query()
    external.synchronize()
    assert cudart.cudaStreamDestroy(slot.value) == cudart.cudaError.success


def test_a_status_becomes_an_error():
    array = np.zeros(4096)
    with pytest.raises(cuda.CudaError, match=r"registered memory region \(713\)"):
        cuda.check_error(cuda.cudart().cudaHostUnregister(array.ctypes.data))
    assert (
        cuda.cudart().cudaProfilerStart()
        == cuda.cudart().cudaProfilerStop()
        == cuda.cudaStatus.SUCCESS
    )


def test_compiler_flags_suit_the_devices():
    number = "{}{}".format(*cuda.get_device_capability())
    assert f"sm_{number}" in cuda.get_arch_list()
    assert f"-gencode arch=compute_{number},code=sm_{number}" in cuda.get_gencode_flags()


def test_a_freed_block_is_reused_on_its_own_stream_only(either_memory):
    address = cuda.ByteStorage(MIB).data_ptr()
    assert cuda.memory_allocated() == 0 and cuda.memory_reserved() == 2 * MIB
    with cuda.stream(cuda.Stream()):
        assert cuda.ByteStorage(MIB).data_ptr() != address
    assert cuda.ByteStorage(MIB).data_ptr() == address
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0


def test_record_stream_keeps_data_for_a_slow_reader(either_memory, cycles):
    side, source, target = cuda.Stream(), cuda.IntStorage(1024).fill_(1), cuda.IntStorage(1024)
    address = source.data_ptr()
    side.wait_stream(cuda.current_stream())
    with cuda.stream(side):
        cuda._sleep(cycles)
        target.copy_(source)
    source[5:].record_stream(side)
    del source
    other = cuda.IntStorage(1024).fill_(2)
    assert other.data_ptr() != address and other[0] == 2
    side.synchronize()
    assert set(target) == {1} and cuda.IntStorage(1024).data_ptr() == address


def test_running_out_empties_the_cache_first_and_then_raises(either_memory):
    cuda.set_per_process_memory_fraction(100 * MIB / cuda.mem_get_info()[1])
    cuda.ByteStorage(60 * MIB).fill_(0)
    kept = cuda.ByteStorage(80 * MIB)
    with pytest.raises(cuda.OutOfMemoryError, match=r"Tried to allocate 40\.00 MiB"):
        cuda.ByteStorage(40 * MIB)
    assert cuda.memory_allocated() == cuda.memory_reserved() == kept.nbytes()


def test_memory_can_be_freed_and_released_by_a_thread_with_no_context():
    storages = [cuda.ByteStorage(MIB, device=cuda.device_count() - 1)]
    storages[0].record_stream(cuda.Stream())
    thread = threading.Thread(target=lambda: (storages.clear(), cuda.empty_cache()))
    thread.start()
    thread.join()
    assert cuda.memory_snapshot() == []


def test_pinned_copies_do_not_wait_and_their_memory_is_not_reused_early(cycles):
    storage, (source, result) = cuda.FloatStorage(4), (cuda.pinned_empty(n) for n in (5, 4))
    source[:] = 7
    address = source.ctypes.data
    cuda._sleep(cycles)
    storage.copy_(source[1:], non_blocking=True).numpy(result, non_blocking=True)
    del source
    assert not cuda.current_stream().query()
    other = cuda.pinned_empty(5)
    other[:] = 0
    cuda.synchronize()
    assert result.tolist() == [7] * 4
    assert other.ctypes.data != address == cuda.pinned_empty(5).ctypes.data


def test_a_copy_between_devices_follows_both_current_streams(two_devices, either_memory, cycles):
    source, target = cuda.IntStorage(MIB), cuda.IntStorage(MIB, device=1)
    with cuda.stream(cuda.Stream(1)):
        cuda._sleep(cycles)
        target.fill_(1)
        source.fill_(2)
        assert set(target.copy_(source).numpy()) == {2}
    assert target.cuda(0).cuda(1)[-1] == 2 and target.device == "cuda:1"

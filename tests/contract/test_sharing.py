import os
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

from gputwin import cuda
from gputwin._runtime.runtime import RUNTIME
from gputwin.multiprocessing import reductions


def test_both_sides_see_one_memory_and_the_receiver_comes_after_the_sender(receiver):
    values = cuda.IntStorage(4).fill_(1)
    assert receiver("kept = it; kept.tolist()", values) == [1] * 4
    assert receiver("it.data_ptr() - kept.data_ptr()", values[2:]) == 8
    receiver("kept[1:3].fill_(7); cuda.synchronize()")
    assert values.tolist() == [1, 7, 7, 1]
    assert receiver("type(it).__name__, len(it)", cuda.HalfStorage()) == ("HalfStorage", 0)


@pytest.mark.parametrize("ending", ["del", "kill"])
def test_a_block_is_held_until_the_receiver_lets_go(ending, receiver):
    before = cuda.memory_allocated()
    receiver("kept = it; 0", cuda.IntStorage([5] * 128))
    cuda.IntStorage(128).fill_(0), cuda.ipc_collect()
    assert cuda.memory_allocated() == before + 512 and receiver("kept[127]") == 5
    receiver("del kept; 0") if ending == "del" else receiver.kill()
    cuda.ipc_collect()
    assert cuda.memory_allocated() == before


def test_what_a_killed_receiver_never_read_is_taken_back(receiver):
    before, message = cuda.memory_allocated(), bytes(ForkingPickler.dumps(cuda.IntStorage(4)))
    cuda.ipc_collect()
    assert cuda.memory_allocated() > before
    receiver.kill()
    cuda.ipc_collect()
    assert cuda.memory_allocated() == before
    with pytest.raises(cuda.AcceleratorError, match="taken this memory back"):
        pickle.loads(message)


def test_received_memory_cannot_be_sent_on(receiver):
    assert "Consider cloning before sending" in receiver("pipe.send(it[1:])", cuda.IntStorage(4))


def test_a_process_can_receive_from_itself():
    values = cuda.IntStorage([1, 2])
    address, again = values.data_ptr(), pickle.loads(ForkingPickler.dumps(values))
    del values
    cuda.ipc_collect()
    assert cuda.IntStorage(2).data_ptr() != again.data_ptr() == address and again.tolist() == [1, 2]


def test_an_event_crosses_only_if_it_was_made_to(receiver, driver, cycles):
    event = cuda.Event(interprocess=True)
    cuda._sleep(cycles)
    event.record()
    early, late = receiver("early = it.query(); it.synchronize(); early, it.query()", event)
    assert late and (not early or driver.name != "virtual")
    assert event.query() and cuda.current_stream().query()
    with pytest.raises(cuda.AcceleratorError):
        reductions.reduce_event(cuda.Event())


def test_hand_overs_leave_no_memory_or_descriptors_behind(receiver):
    def state():
        receiver("0"), cuda.ipc_collect()
        counts = [len(os.listdir(f"/proc/{pid}/fd")) for pid in ("self", receiver.process.pid)]
        return *counts, cuda.memory_allocated(), cuda.memory_reserved()

    receiver("it[0]", cuda.IntStorage([0]))
    before = state()
    assert all(receiver("it[0]", cuda.IntStorage([n])) == n for n in range(200))
    assert state() == before


def test_use_after_the_sender_has_gone_is_a_finding(receiver, driver):
    if driver.name == "virtual":  # On a GPU, it is undefined.
        values = receiver("cuda.IntStorage([3])")
        assert values.tolist() == [3] and not RUNTIME.record.take_findings()
        receiver.kill()
        assert values.tolist() == [3]
        assert [finding.kind for finding, _ in RUNTIME.record.take_findings()] == ["ipc-lifetime"]


def test_the_cache_forgets_storages_that_have_gone():
    cache, kept = reductions.SharedCache(), cuda.IntStorage(1)
    cache["kept"] = reductions.StorageWeakRef(kept)
    for key in range(1000):
        cache[key] = reductions.StorageWeakRef(cuda.IntStorage())
    assert len(cache) < 200
    cache.free_dead_references()
    assert list(cache) == ["kept"] and not cache.get("kept").expired()

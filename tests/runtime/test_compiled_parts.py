"""The lock and the journal's packer, which only the compiled allocator uses."""

import threading
import time

import pytest
from support import output, python

from gputwin._runtime.allocator._packing import pack_into
from gputwin._runtime.allocator.events import RECORD
from gputwin._runtime.allocator.gate import COMPILED
from gputwin._runtime.allocator.lock import LazyLock

pytestmark = pytest.mark.skipif(not COMPILED, reason="the allocator is interpreted")


def test_the_lock_keeps_threads_apart_while_its_owner_sleeps():
    lock, inside, seen = LazyLock(), [], []

    def work():
        for turn in range(300):
            lock.acquire()
            lock.acquire()
            inside.append(turn)
            lock.release()
            time.sleep(0)
            seen.append(len(inside))
            inside.pop()
            lock.release()
            if turn % 3:
                time.sleep(0)

    threads = [threading.Thread(target=work) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [1] * 1800


def test_a_wait_for_the_lock_can_be_interrupted_and_tried_again():
    code = """
        import signal, threading
        from gputwin._runtime.allocator.lock import LazyLock
        lock, taken, done = LazyLock(), threading.Event(), threading.Event()
        def hold():
            lock.acquire()
            taken.set()
            done.wait()
            print("leaving")
            lock.release()
        threading.Thread(target=hold).start()
        taken.wait()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            lock.acquire()
        except KeyboardInterrupt:
            print("interrupted")
        done.set()
        lock.acquire()
        print("inside")
    """
    assert output(python(code)).split() == ["interrupted", "leaving", "inside"]


def test_a_row_is_packed_as_struct_packs_it():
    row, buffer = (1, 2**47 + 5, 0, -1, 2**63 - 1, -(2**63), 7, 8, 9), bytearray(2 * RECORD.size)
    pack_into(buffer, RECORD.size, *row)
    assert buffer == bytes(RECORD.size) + RECORD.pack(*row)


@pytest.mark.parametrize("offset", [-8, 1, 72])
def test_a_row_outside_the_buffer_is_refused(offset):
    with pytest.raises(ValueError, match="do not fit"):
        pack_into(bytearray(72), offset, *range(9))


def test_a_row_that_cannot_be_packed_is_not_begun():
    buffer = bytearray(16)
    with pytest.raises(OverflowError):
        pack_into(buffer, 0, 1, 2**63)
    assert not any(buffer)

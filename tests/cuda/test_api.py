"""`gputwin.cuda`, with no torch."""

import pytest
from support import fact, output, python

from gputwin import cuda

pytestmark = pytest.mark.usefixtures("fresh")
MIB = 2**20
FOREVER = 10**13


def test_importing_loads_neither_torch_nor_a_driver():
    assert (
        output(
            python("""
        import sys
        sys.modules.pop("cuda", None)  # cuda-bindings 12 makes it as Python starts.
        import gputwin.cuda
        heavy = "torch", "numpy", "cuda", "gputwin._drivers.virtual", "gputwin._drivers.nvidia"
        print([name for name in heavy if name in sys.modules])
    """)
        )
        == "[]"
    )


def test_counting_and_reading_statistics_initialise_nothing():
    assert (cuda.device_count(), cuda.is_available(), cuda.memory_allocated()) == (2, True, 0)
    assert (cuda.memory_stats(), cuda.memory_snapshot(), cuda.default_generators) == ({}, [], ())
    assert not cuda.is_initialized()


def test_deferred_calls_run_in_order_at_initialisation():
    seen = []
    cuda._lazy_call(lambda: seen.append(cuda.current_device()))
    cuda.manual_seed_all(1)
    cuda.manual_seed(2)
    cuda._lazy_call(lambda: seen.append(cuda.initial_seed()))
    assert not seen and not cuda.is_initialized()
    assert cuda.get_rng_state(1)[0] == 1 and seen == [0, 2]
    cuda._lazy_call(lambda: seen.append("at once"))
    assert seen[-1] == "at once"


def test_a_failed_deferred_call_names_its_origin():
    cuda.set_rng_state(b"abc")
    with pytest.raises(cuda.DeferredCudaCallError, match=r"(?s)wrong size.*test_api\.py"):
        cuda.init()


@pytest.mark.parametrize(
    ("before", "outcome"),
    [
        ("cuda.device_count()", "False 0"),
        ("cuda.is_available()", "True Cannot re-initialize CUDA in forked subprocess"),
        ("cuda.init()", "True Cannot re-initialize CUDA in forked subprocess"),
    ],
)
def test_a_fork_can_use_the_device_only_if_the_driver_had_not_started(before, outcome):
    assert output(
        python(
            f"""
        import os
        from gputwin import cuda
        {before}
        if os.fork():
            os.wait()
        else:
            try:
                print(cuda._is_in_bad_fork(), cuda.current_device())
            except RuntimeError as error:
                print(cuda._is_in_bad_fork(), error)
    """,
            env={"GPUTWIN_DRIVER": "virtual"},
        )
    ).startswith(outcome)


def test_contexts_select_and_restore_devices_and_streams():
    side = cuda.Stream("cuda:1", priority=-100)
    with cuda.stream(side), cuda.stream(None), cuda.device(-1):
        assert (cuda.current_device(), cuda.current_stream(), side.priority) == (1, side, -3)
        with cuda.device(0):
            assert cuda.current_stream() == cuda.default_stream(0)
    assert (cuda.current_device(), cuda.current_stream(1)) == (0, cuda.default_stream(1))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: cuda.set_device(2), cuda.AcceleratorError, "invalid device ordinal"),
        (lambda: cuda.set_device("cpu"), ValueError, "Expected a cuda device, but got: cpu"),
        (lambda: cuda.set_device("cuda"), ValueError, "with a specified index"),
        (lambda: cuda.set_device("cuda:-1"), RuntimeError, "Invalid device string"),
        (lambda: cuda.get_device_name(2), AssertionError, "Invalid device id"),
        (lambda: cuda.current_stream(2), RuntimeError, r"out of index range \[0, 2\)"),
        (lambda: cuda.caching_allocator_alloc(-1), ValueError, "Invalid memory size"),
        (
            lambda: cuda.caching_allocator_alloc(8, -1),
            cuda.AcceleratorError,
            "invalid device ordinal",
        ),
        (
            lambda: cuda.caching_allocator_delete(12345),
            RuntimeError,
            "invalid device pointer: 0x3039",
        ),
        (lambda: cuda.set_per_process_memory_fraction(1), TypeError, "must be `float`"),
        (lambda: cuda.Event().elapsed_time(cuda.Event()), ValueError, "enable_timing=True"),
        (
            lambda: cuda.Stream(1).record_event(cuda.Stream(0).record_event()),
            RuntimeError,
            "does not match",
        ),
    ],
)
def test_misuse_fails_as_in_pytorch(call, error, text):
    with pytest.raises(error, match=text):
        call()


def test_statistics_summaries_and_the_error_are_pytorchs():
    addresses = [cuda.caching_allocator_alloc(n) for n in (1000, 3 * MIB, 300 * MIB + 1, 50 * MIB)]
    cuda.caching_allocator_delete(addresses[-1])
    with pytest.raises(cuda.OutOfMemoryError) as failure:
        cuda.caching_allocator_alloc(900 * MIB)
    assert str(failure.value) == fact("oom_message.txt").strip()
    assert cuda.memory_stats() == fact("memory_stats_at_summary.json")
    assert cuda.memory_summary() == fact("memory_summary.txt")
    assert cuda.memory_summary(abbreviated=True) == fact("memory_summary_abbreviated.txt")
    assert cuda.mem_get_info() == (700 * MIB, 1024 * MIB)
    assert cuda.list_gpu_processes().endswith("324.000 MB GPU memory")


def test_random_state_can_be_saved_and_restored():
    cuda.seed_all()
    states = cuda.get_rng_state_all()
    assert states[0] == states[1]
    cuda.manual_seed(-1)
    assert cuda.initial_seed() == 2**64 - 1
    cuda.set_rng_state_all(states)
    assert cuda.get_rng_state() == states[0]


def test_the_sync_debug_mode_objects_to_waiting():
    cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        cuda.current_stream().synchronize()
    assert cuda.get_sync_debug_mode() == 2


def test_waiting_ends_a_streams_work_and_what_it_awaited_but_no_others():
    first, second, third = (cuda.Stream() for _ in range(3))
    for stream in first, third:
        with cuda.stream(stream):
            cuda._sleep(FOREVER)
    second.wait_stream(first)
    with cuda.stream(first):
        before = first.record_event()
        cuda._sleep(FOREVER)
    assert not second.query() and cuda.default_stream().query()
    second.synchronize()
    assert [s.query() for s in (before, first, second, third)] == [True, False, True, False]
    cuda.synchronize()
    assert first.query() and third.query()


def test_a_short_sleep_drains_by_itself_once_a_long_one_is_skipped():
    cuda._sleep(FOREVER)
    event = cuda.current_stream().record_event()
    cuda._sleep(10**6)
    event.synchronize()
    assert any(cuda.current_stream().query() for _ in range(10**7))

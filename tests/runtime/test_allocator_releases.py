"""The allocator as each release of torch, against what the oracle recorded of that release."""

import pytest
from behaviours import BEHAVIOURS
from support import fact

from gputwin import cuda
from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.graphs import Graph, new_pool_id
from gputwin._runtime.runtime import RUNTIME
from gputwin._units import MIB

FOREVER = 10**13


@pytest.fixture(params=BEHAVIOURS)
def release(request, make_current):
    make_current().use_allocator_behaviour(BEHAVIOURS[request.param])
    return request.param


def test_statistics_and_the_out_of_memory_error_are_the_releases(release):
    addresses = [cuda.caching_allocator_alloc(n) for n in (1000, 3 * MIB, 300 * MIB + 1, 50 * MIB)]
    cuda.caching_allocator_delete(addresses[-1])
    with pytest.raises(cuda.OutOfMemoryError) as failure:
        cuda.caching_allocator_alloc(900 * MIB)
    assert str(failure.value) == fact("oom_message.txt", release)
    assert cuda.memory_stats() == fact("memory_stats_at_summary.json", release)
    assert cuda.memory_summary() == fact("memory_summary.txt", release)


def test_a_setting_is_refused_by_the_releases_that_lack_it(release):
    def outcome(text):
        try:
            RUNTIME.settings.update(text)
        except ValueError as error:
            return f"ValueError: {error}"
        return "accepted"

    expected = {k: v for k, v in fact("allocator_settings.json", release).items() if "=" not in k}
    assert {text: outcome(text) for text in expected} == expected


def test_a_snapshot_has_the_releases_keys(release):
    cuda.memory._record_memory_history()
    cuda.caching_allocator_alloc(1000)
    snapshot = cuda.memory._snapshot()
    segment = snapshot["segments"][0]
    parts = {
        "snapshot": snapshot,
        "segment": segment,
        "block": segment["blocks"][0],
        "trace_entry": snapshot["device_traces"][0][-1],
        "allocator_settings": snapshot["allocator_settings"],
    }
    keys = {name: sorted(part) for name, part in parts.items()}
    assert keys == fact("snapshot_keys.json", release)


def test_private_pools_have_statistics_only_in_the_releases_that_give_them(release):
    allocator, pool = RUNTIME.session().allocator, new_pool_id()
    allocator.begin_pool(0, pool, lambda stream: True)
    allocator.allocate(0, 1000, 0)
    allocator.end_pool(0, pool)
    ours = {name: repr(each) for name, each in allocator.stats(0).items() if "pool" in name}
    assert ours == fact("private_pool_stats.json", release)["during"]


def test_pinned_memory_is_counted_as_the_release_counts_it(release):
    session = RUNTIME.session()
    allocator, stream = session.allocator, session.stream(0, 0)

    class Pinned:
        def __init__(self, size):
            self.memory = Allocation(allocator, 0, size, None)

        def cuda(self, non_blocking):
            stream.sleep(FOREVER)
            allocator.record_stream(self.memory.address, 0, stream.handle)

    scope = {"pinned": Pinned, "cuda": cuda, "empty_host_cache": allocator.empty_pinned_cache}
    for step, expected in fact("pinned_memory.json", release).items():
        exec(step, scope)
        stats = allocator.pinned_stats()
        assert {name: stats[name] for name in expected} == expected, step


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_graph_holds_its_random_state_when_the_releases_does(release):
    graph, readings = Graph(), {}
    steps = {
        "begin": lambda: graph.begin(None, "global"),
        "draw": lambda: graph.capture.on_random_draw(),
        "end": graph.end,
        "reset": graph.reset,
    }
    with cuda.stream(cuda.Stream()):
        for name, step in steps.items():
            step()
            readings[name] = cuda.memory_allocated()
    assert readings == fact("graph_rng_state.json", release)
    assert not RUNTIME.record.take_findings()


def test_a_behaviour_that_comes_after_the_start_is_a_caveat(make_current, monkeypatch):
    runtime, caveats = make_current(), []
    runtime.session()
    monkeypatch.setattr(type(runtime.record), "caveat", lambda record, text: caveats.append(text))
    runtime.use_allocator_behaviour(BEHAVIOURS["2.14"])
    assert caveats == []
    runtime.use_allocator_behaviour(BEHAVIOURS["2.10"])
    assert "behaves as in torch 2.14" in caveats[0]
    assert "num_oom_rejections" in cuda.memory_stats()

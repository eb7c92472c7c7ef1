import csv

import pytest

from gputwin import cuda


def test_a_capture_runs_nothing_and_a_replay_uses_the_current_values():
    source, target, graph = cuda.IntStorage([1, 2]), cuda.IntStorage([0, 0]), cuda.CUDAGraph()
    with cuda.graph(graph):
        assert cuda.is_current_stream_capturing()
        target.copy_(source.clone())
    assert target.tolist() == [0, 0] and not cuda.is_current_stream_capturing()
    for value in 5, 6:
        source.fill_(value)
        graph.replay()
        assert target.tolist() == [value, value]


def test_a_capture_takes_in_the_streams_that_fork_from_it():
    values, graph, side = cuda.IntStorage([0, 0]), cuda.CUDAGraph(), cuda.Stream()
    with cuda.graph(graph):
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            assert cuda.is_current_stream_capturing()
            values[1:].copy_(cuda.IntStorage(1).fill_(2))
        values[:1].fill_(1)
        cuda.current_stream().wait_stream(side)
    assert values.tolist() == [0, 0]
    graph.replay()
    assert values.tolist() == [1, 2]
    assert sum(s["segment_pool_id"] == graph.pool() for s in cuda.memory_snapshot()) == 1


def test_graphs_share_a_pool_that_lives_until_the_last_has_gone(either_memory):
    graphs, pool, addresses = [cuda.CUDAGraph(), cuda.CUDAGraph()], cuda.graph_pool_handle(), set()
    for index in range(2):
        with cuda.graph(graphs[index], pool):
            addresses.add(cuda.FloatStorage(100).fill_(1).data_ptr())
    assert len(addresses) == 1 and cuda.FloatStorage(100).data_ptr() not in addresses
    for left in 1, 0:
        graphs.pop()
        cuda.empty_cache()
        assert sum(s["segment_pool_id"] == pool for s in cuda.memory_snapshot()) == left


def test_a_graph_copies_pinned_memory_and_refuses_pageable():
    host, values, graph = cuda.pinned_empty(2, "int32"), cuda.IntStorage(2), cuda.CUDAGraph()
    with cuda.graph(graph):
        values.copy_(host, non_blocking=True)
        with pytest.raises(RuntimeError, match="unless the CPU tensor is pinned"):
            values.copy_([1, 2])
    host[:] = 7
    graph.replay()
    assert values.tolist() == [7, 7]


def test_waiting_spoils_a_capture_and_leaves_the_device_usable():
    graph = cuda.CUDAGraph()
    with pytest.raises(cuda.AcceleratorError) as failure, cuda.graph(graph):
        cuda.synchronize()
    assert (failure.value.__context__.error_code, failure.value.error_code) == (900, 901)
    with pytest.raises(RuntimeError, match="must have been called"):
        graph.replay()
    assert cuda.current_stream() == cuda.default_stream() and cuda.IntStorage([3]).tolist() == [3]


def test_a_fork_that_is_not_joined_fails_the_capture():
    values, side = cuda.IntStorage(1), cuda.Stream()
    with pytest.raises(cuda.AcceleratorError) as failure, cuda.graph(cuda.CUDAGraph()):
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            values.fill_(1)
    assert failure.value.error_code == 904


@pytest.mark.parametrize("mode", ["csv", "key_value"])
def test_the_profiler_logs_what_happens_between_start_and_stop(mode, tmp_path):
    path, values = tmp_path / "profile.log", cuda.IntStorage(4)
    cuda.profiler.init(path, output_mode=mode)
    values.fill_(0)
    with cuda.profiler.profile(), cuda.nvtx.range("step {}", 1):
        values.fill_(1).tolist()
    values.clone()
    lines = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    if mode == "csv":
        names = [row["method"] for row in csv.DictReader(lines)]
    else:
        names = [line.partition("method=[ ")[2].partition(" ]")[0] for line in lines[1:]]
    assert names == ["Memset", "Memcpy DtoH", "step 1"]
    with pytest.raises(RuntimeError, match="key_value and csv"):
        cuda.profiler.init(path, output_mode="xml")

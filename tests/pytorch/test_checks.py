import collections
import gc
import io
import threading

import pytest
import torch
from support import reported
from torch import nn

from gputwin import cuda
from gputwin._runtime import leaks
from gputwin._runtime.runtime import RUNTIME


def test_work_from_before_a_stream_existed_is_remembered(found):
    x = torch.ones(4, device="cuda")
    for _ in range(2000):
        torch.zeros(3, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.sum()
    assert found() == [("stream-race", 'x = torch.ones(4, device="cuda")', "x.sum()")]


def test_an_external_stream_over_a_streams_handle_is_that_stream(found):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(4, device="cuda")
    with torch.cuda.stream(torch.cuda.ExternalStream(side.cuda_stream)):
        x.add_(1)
    with cuda.stream(cuda.ExternalStream(side.cuda_stream)):
        x.add_(1)
    assert found() == []


@pytest.mark.parametrize("careful", [False, True])
def test_an_offloader_needs_record_stream(careful, found):
    side, saved = torch.cuda.Stream(), torch.empty(256, pin_memory=True)
    activation = torch.ones(256, device="cuda")
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        saved.copy_(activation, non_blocking=True)
    if careful:
        activation.record_stream(side)
    del activation
    torch.full((256,), -1.0, device="cuda")
    lines = "saved.copy_(activation, non_blocking=True)", "del activation"
    assert [f[:3] for f in found()] == ([] if careful else [("use-after-free", *lines)])


def test_a_correct_prefetcher_and_training_loop_are_silent():
    model, side = nn.Linear(8, 8).cuda(), torch.cuda.Stream()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(30):
        with torch.cuda.stream(side):
            batch = torch.ones(4, 8).pin_memory().cuda(non_blocking=True).mul_(2)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[model.bias]["step"] == 30


def test_autograds_own_streams_are_ordered_but_its_callers_must_be(found):
    x, side = torch.ones(4, device="cuda", requires_grad=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        loss = (x * 2).sum()
        loss.backward()
        x.grad + 1
    assert not found()
    x.grad + 2
    assert found() == [("stream-race", "loss.backward()", "x.grad + 2")]


def test_a_copy_between_devices_orders_their_current_streams_only(found):
    x = torch.ones(4, device="cuda:0").to("cuda:1")
    x + 1
    assert not found()
    with torch.cuda.stream(torch.cuda.Stream(1)):
        x + 2
    assert [finding[2] for finding in found()] == ["x + 2"]


def test_another_threads_stream_races_too(found):
    x = torch.ones(4, device="cuda")

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            x.zero_()

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert [finding[2] for finding in found()] == ["x.zero_()"]


@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize(
    "code",
    [
        "table[index] = 1",
        "table[index.view(1, 1), index]",
        "table[mask] = table.new_ones(4)",
        "table.T[:, index]",
        "table.index_add_(0, index, table.new_ones(1, 4))",
        "table.scatter_(0, index.expand(1, 4), 1)",
        "table.gather(-2, index.expand(1, 2))",
        "nn.functional.embedding(index.int(), table)",
    ],
)
def test_indexing_races_only_on_the_rows_that_it_names(code, row, found):
    table, index = torch.zeros(4, 4, device="cuda"), torch.tensor([row], device="cuda")
    mask = torch.arange(4, device="cuda") == row
    torch.cuda.synchronize()
    table[1].zero_()
    with torch.cuda.stream(torch.cuda.Stream()):
        exec(code, {"table": table, "index": index, "mask": mask, "nn": nn})
    assert [finding[0] for finding in found()] == ["stream-race"] * row


def test_reading_a_value_waits_for_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones((), device="cuda")
        x.item()
    assert x.add_(1) == 2


READS = "host + 1", "host[0].item()", "host.tolist()", "host.numpy().sum()", "host.clone()"
READS += tuple(f"torch.save(host, io.BytesIO(), _use_new_zipfile_serialization={n})" for n in "01")
LOOKS = "host[1:].view(-1).shape", "host.is_pinned()", "torch.empty_like(host)", "host.detach()"


@pytest.mark.parametrize("code", READS + LOOKS)
def test_the_host_must_not_read_a_download_in_flight(code, found):
    host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    eval(code)
    assert [finding[0] for finding in found()] == ["unsynced-host-access"] * (code in READS)
    torch.cuda.synchronize()
    assert host.tolist() == [1] * 4


def test_saving_a_gpus_tensor_waits_for_the_downloads_that_are_saved_after_it(found):
    x = torch.ones(4, device="cuda")
    torch.save([x, x.to("cpu", non_blocking=True)], io.BytesIO())
    assert not found()


@pytest.mark.parametrize(
    "code",
    ["host[:4].zero_()", "host.numpy().fill(0)", "array.fill(0)", "host.sum()", "host[4:].zero_()"],
)
def test_the_host_may_read_an_upload_in_flight_but_not_refill_it(code, found):
    host = torch.ones(8).pin_memory()
    array = host.numpy()
    host[:4].cuda(non_blocking=True)
    eval(code)
    torch.cuda.synchronize()
    array.fill(5)
    harmless = code in ("host.sum()", "host[4:].zero_()")
    assert [finding[0] for finding in found()] == ["unsynced-host-access"] * (not harmless)


def test_pageable_memory_is_the_hosts_again_at_once():
    host = torch.ones(4)
    x = host.cuda(non_blocking=True)
    host.zero_()
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("kind", [torch.cuda.Event, torch.Event])
@pytest.mark.parametrize(
    ("wait", "enough"),
    [
        ("pass", False),
        ("start.synchronize()", False),
        ("side.synchronize()", False),
        ("end.synchronize()", True),
        ("end.query()", True),
        ("x.item()", True),
        ("torch.cuda.synchronize()", True),
        ("side.wait_stream(torch.cuda.current_stream()); side.synchronize()", True),
    ],
)
def test_an_event_must_be_waited_for_before_it_is_timed(wait, enough, kind, found):
    x, side = torch.ones((), device="cuda"), torch.cuda.Stream()
    start, end = kind(enable_timing=True), kind(enable_timing=True)
    start.record()
    torch.cuda.synchronize()
    end.record()
    exec(wait, {"start": start, "end": end, "side": side, "x": x, "torch": torch})
    start.elapsed_time(end)
    warning = "unsynced-timing", "end.record()", "start.elapsed_time(end)"
    assert found() == [warning] * (not enough)


def test_the_first_of_many_columns_is_remembered(found):
    matrix = torch.empty(4, 600, device="cuda")
    for column in range(600):
        matrix[:, column].fill_(column)
    with torch.cuda.stream(torch.cuda.Stream()):
        matrix[:, 0].sum()
    assert [finding[0] for finding in found()] == ["stream-race"]


def test_processes_race_on_a_shared_tensor_until_the_writer_waits(tmp_path):
    _, report = reported(
        tmp_path,
        """
        import torch, torch.multiprocessing as mp
        def read(pipe):
            weights = pipe.recv()
            while pipe.recv():
                pipe.send(weights.sum().item())
            weights.zero_()
        if __name__ == "__main__":
            here, there = mp.Pipe()
            reader = mp.get_context("fork").Process(target=read, args=(there,))
            reader.start()
            weights = torch.ones(4, device="cuda")
            here.send(weights), here.send(True), here.recv()
            weights.mul_(2)
            torch.cuda.synchronize()
            here.send(True), here.recv()
            weights.mul_(3)
            here.send(True), here.recv()
            torch.cuda.synchronize()
            here.send(False), reader.join()
            assert not weights.any()
        """,
    )
    (finding,) = report["findings"]
    assert finding["kind"] == "stream-race"
    assert [place["line"] for place in finding["locations"]] == [17, 6]


def test_the_standalone_api_is_checked(found):
    side, values = cuda.Stream(), cuda.FloatStorage(4).fill_(1)
    with cuda.stream(side):
        cuda.launch(sum, values, reads=[values])
    del values
    cuda.FloatStorage(4).fill_(2)
    (race, reuse) = found()
    assert race[0] == "stream-race"
    assert reuse[0] == "use-after-free" and reuse[2:] == (
        "del values",
        "cuda.FloatStorage(4).fill_(2)",
    )


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda()


def batch():
    return torch.ones(4, 8, device="cuda")


def test_outputs_kept_with_their_graphs_are_a_leak(found):
    model, x = network(), batch()
    outputs = [model(x) for _ in range(40)]
    assert [finding[0] for finding in found()] == ["memory-growth"] and len(outputs) == 40


@pytest.mark.filterwarnings("ignore:Using backward")
def test_gradients_that_pile_up_graphs_are_a_leak(found):
    model = network()
    for _ in range(40):
        model(batch()).square().sum().backward(create_graph=True)
    model.zero_grad()
    assert [finding[0] for finding in found()] == ["memory-growth"]


def leave_tensors_in_cycles():
    gc.disable()
    try:
        for _ in range(40):
            node = {"tensor": batch()}
            node["self"] = node
    finally:
        gc.enable()


def test_garbage_in_cycles_is_a_leak(found):
    leave_tensors_in_cycles()
    assert found() == [("memory-growth", 'return torch.ones(4, 8, device="cuda")')]


def test_garbage_whose_memory_another_thread_takes_over_meanwhile_is_no_leak(monkeypatch):
    weights, judge = [], leaks.is_garbage

    def judge_and_adopt(group):
        is_garbage = judge(group)
        weights.append(torch.nn.Parameter(group[0]))
        return is_garbage

    monkeypatch.setattr(leaks, "is_garbage", judge_and_adopt)
    leave_tensors_in_cycles()
    assert weights and not RUNTIME.record.take_findings()


def test_a_graph_that_a_backward_pass_uses_is_no_leak():
    model, total = network(), 0
    for _ in range(40):
        total += model(batch()).sum()
    total.backward()
    assert model[2].bias.grad[0] == 160


def test_caches_buffers_and_deep_models_are_no_leak():
    model, cache, buffer = network(), [], collections.deque(maxlen=50)
    for _ in range(80):
        buffer.append((batch(), model(batch()).detach()))
        cache.append(model(batch()).detach())
    deep = nn.Sequential(*(network() for _ in range(40)))
    assert deep(batch()).requires_grad and len(cache) == 80


@pytest.mark.parametrize("clip", [False, True])
def test_many_gradients_and_their_norms_beside_a_recurrent_graph_are_no_leak(clip):
    layers, cell = [network() for _ in range(40)], nn.Linear(8, 8, device="cuda")
    weights = [weight for layer in layers for weight in layer.parameters()]
    for weight in weights:
        weight.register_hook(torch.clone)  # The backward pass then has two stacks, in turns.
    for _ in range(3):
        state = batch()
        for _ in range(20):
            state = cell(state)
        loss = nn.Sequential(*layers)(state).sum()
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(weights, 1.0)
    assert loss.grad_fn

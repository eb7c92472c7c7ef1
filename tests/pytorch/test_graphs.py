import copy
import threading

import pytest
import torch
from torch import nn


def captured(body, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = body()
    return graph, result


def warmed(step):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)


@pytest.fixture(autouse=True)
def _default_stream():
    yield
    torch.cuda.set_stream(torch.cuda.default_stream())  # A failed capture leaves its own selected.


def transformer():
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(10, 16), layer, nn.Linear(16, 10)), torch.randint(10, (2, 5))


def convnet():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*layers), torch.randn(2, 2, 8, 8)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("build", [transformer, convnet])
def test_a_captured_training_step_equals_the_eager_one(build, fused):
    model, x = (part.cuda() for part in build())

    def stepper(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True, fused=fused)

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                loss = model(x).float().square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step

    twin = copy.deepcopy(model)
    eager, step = stepper(twin), stepper(model)
    warmed(step)
    eager()
    graph, loss = captured(step)
    for _ in range(3):
        x.copy_(build()[1])
        graph.replay()
        assert loss == eager()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_capture_computes_nothing_so_its_inputs_may_be_rubbish():
    table, index = torch.arange(4.0, device="cuda"), torch.full((2,), 99, device="cuda")
    graph, picked = captured(lambda: table.add_(1).index_select(0, index))
    assert table.tolist() == [0, 1, 2, 3]
    index.fill_(3)
    graph.replay()
    assert picked.tolist() == [4, 4]


def test_each_replay_draws_the_numbers_that_eager_mode_would():
    own = torch.Generator("cuda")

    def draw():
        noise = torch.rand(50, device="cuda") + torch.rand(50, device="cuda", generator=own)
        return nn.functional.dropout(noise)

    def series(call):
        torch.manual_seed(1), own.manual_seed(2)
        return [call().tolist() for _ in range(2)]

    graph = torch.cuda.CUDAGraph()
    graph.register_generator_state(own)
    with torch.cuda.graph(graph):
        drawn = draw()
    first, second = series(lambda: graph.replay() or drawn)
    assert first != second and [first, second] == series(draw)


def test_graphed_callables_give_the_same_gradients():
    model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 2)).cuda()
    twin, sample = copy.deepcopy(model), torch.zeros(3, 4, device="cuda", requires_grad=True)
    graphed = torch.cuda.make_graphed_callables(model, (sample,))
    for _ in range(2):
        x = torch.randn(3, 4, device="cuda", requires_grad=True)
        ours, theirs = (
            torch.autograd.grad(m(x).square().sum(), [x, *m.parameters()]) for m in (graphed, twin)
        )
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("code", ["x.nonzero()", "x[x > 0]", "x.cpu()", "bool(x[0])", "x.unique()"])
def test_what_needs_the_host_cannot_be_captured(code):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match=r"during (CUDA graph )?capture"):
        captured(lambda: eval(code, {"x": x}).__class__ and x + 1)


@pytest.mark.parametrize(("mode", "allowed"), [("global", False), ("thread_local", True)])
def test_the_mode_says_whether_other_threads_may_wait(mode, allowed):
    x, outcome = torch.ones(2, device="cuda"), []

    def other():
        try:
            outcome.append(torch.cuda.default_stream().query())
        except torch.AcceleratorError:
            outcome.append(False)

    def body():
        thread = threading.Thread(target=other)
        x.add_(1), thread.start(), thread.join()

    try:
        captured(body, capture_error_mode=mode)
    except torch.AcceleratorError:
        outcome.append(False)
    assert outcome == ([True] if allowed else [False, False])


def test_a_race_between_a_graphs_branches_is_found(found):
    # The pool hands its streams out in turn, and this priority's never include the capturing one.
    x, side = torch.ones(2, device="cuda"), torch.cuda.Stream(priority=-1)

    def body():
        side.wait_stream(torch.cuda.current_stream())
        x.add_(1)
        with torch.cuda.stream(side):
            x.mul_(2)
        torch.cuda.current_stream().wait_stream(side)

    captured(body)
    assert found() == [("stream-race", "x.add_(1)", "x.mul_(2)")]


def test_a_replay_races_like_a_kernel_and_needs_its_inputs(found):
    inputs = [torch.ones(2, device="cuda")]
    graph, out = captured(lambda: inputs[0] * 2)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.replay()
    out + 1
    assert found() == [("stream-race", "graph.replay()", "out + 1")]
    torch.cuda.synchronize()
    inputs.clear()
    graph.replay()
    ((kind, _, *lines),) = found()
    assert (kind, lines) == ("stale-graph-input", ["inputs.clear()", "graph.replay()"])


def test_external_events_time_a_replay():
    start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
    graph, _ = captured(lambda: (start.record(), torch.cuda._sleep(10**10), end.record()))
    graph.replay()
    end.synchronize()
    assert start.elapsed_time(end) > 1000

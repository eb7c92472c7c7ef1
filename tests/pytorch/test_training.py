import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 2))


def train(model, optimizer, x, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"fused": True}) for name in ("SGD", "Adam", "AdamW")),
        *((name, {"foreach": True}) for name in ("SGD", "Adam", "RMSprop", "Adagrad", "NAdam")),
        ("AdamW", {"capturable": True}),
        ("AdamW", {"foreach": False}),
    ],
    ids=str,
)
def test_optimizers_take_the_cpus_steps(name, options):
    model, x, kind = network(), torch.randn(4, 8), getattr(torch.optim, name)
    moved = copy.deepcopy(model).cuda()
    got = train(moved, kind(moved.parameters(), lr=0.01, **options), x.cuda())
    torch.testing.assert_close(got, train(model, kind(model.parameters(), lr=0.01), x))


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_a_step_that_overflows_and_takes_the_next(fused):
    model, x = network().cuda(), torch.randn(4, 8, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(init_scale=2.0**30, backoff_factor=2.0**-20)
    changed = []
    for _ in range(2):
        before = model[0].weight.clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            y = model(x)
            loss = nn.functional.cross_entropy(y, torch.zeros(4, dtype=torch.long, device="cuda"))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(before, model[0].weight))
    assert (y.dtype, loss.dtype) == (torch.float16, torch.float32)
    assert changed == [False, True] and scaler.get_scale() == 2**10


def test_the_cpus_autocast_does_not_reach_into_kernels():
    x = torch.randn(1, 2, 4, 8, device="cuda")
    expected = nn.functional.conv2d(x, x)
    with torch.autocast("cpu"):
        assert torch.equal(nn.functional.conv2d(x, x), expected)


def test_gradients_cross_devices():
    x = torch.ones(3, device="cuda:0", requires_grad=True)
    ((x * 2).to("cuda:1").square().cpu().sum() + x.sum().cpu()).backward()
    assert x.grad.device == x.device and x.grad.tolist() == [9.0] * 3


@pytest.mark.parametrize("devices", [[0], [0, 1]], ids=str)
@pytest.mark.filterwarnings("ignore:.*DataParallel")
def test_data_parallel_takes_a_single_models_steps(devices):
    model, x = network(), torch.randn(5, 8)
    moved = nn.DataParallel(copy.deepcopy(model).cuda(), devices)
    got = train(moved, torch.optim.SGD(moved.parameters(), lr=0.1), x)
    torch.testing.assert_close(got, train(model, torch.optim.SGD(model.parameters(), lr=0.1), x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed it")
def test_torchscript_runs_without_fusing():
    x = torch.randn(4, device="cuda")
    traced = torch.jit.trace(lambda t: (t + 1).relu() * 2, x)
    assert all(torch.equal(traced(x), (x + 1).relu() * 2) for _ in range(4))


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
def test_the_profiler_lists_operators_when_asked_for_cuda():
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    ) as profile:
        torch.ones(2, device="cuda").sin()
    assert "aten::sin" in profile.key_averages().table()


def test_an_optimizers_step_can_be_compiled():
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    weight.grad = torch.ones_like(weight)
    torch.compile(torch.optim.Adam([weight], lr=0.5).step)()
    assert weight.tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


def test_each_backward_function_runs_on_its_forward_stream():
    side, seen = torch.cuda.Stream(), []

    class Note(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

        @staticmethod
        def backward(ctx, grad):
            seen.append(torch.cuda.current_stream())
            torch.cuda._sleep(10**12)
            return grad

    x = torch.ones(2, device="cuda", requires_grad=True)
    y = x * 1
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        z = Note.apply(y)
    torch.cuda.current_stream().wait_stream(side)
    z.sum().backward()
    assert seen == [side] and x.grad is not None
    assert not torch.cuda.current_stream().query(), "the caller's stream must wait for the side's"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_with_the_same_dropout(reentrant):
    model = nn.Sequential(network(), nn.Dropout(0.5)).cuda()
    x = torch.randn(16, 8, device="cuda", requires_grad=True)
    grads = []
    for run in model, lambda x: checkpoint(model, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        run(x).sum().backward()
        grads.append(x.grad)
        x.grad = None
    assert torch.equal(*grads)


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_embedding_gradients_train_as_on_the_cpu(name):
    table = nn.Embedding(10, 3, sparse=True)
    ids = torch.tensor([1, 4, 1])
    kind = getattr(torch.optim, name)
    moved = copy.deepcopy(table).cuda()
    got = train(moved, kind(moved.parameters(), lr=0.1), ids.cuda())
    assert moved.weight.grad.is_sparse and moved.weight.grad._values().is_cuda
    torch.testing.assert_close(got, train(table, kind(table.parameters(), lr=0.1), ids))


def test_workers_fork_beside_a_live_device_and_batches_arrive_pinned():
    total = torch.zeros((), device="cuda")
    loader = DataLoader(TensorDataset(torch.arange(64.0)), 8, num_workers=2, pin_memory=True)
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.cuda(non_blocking=True).sum()
    assert total == 2016


def test_torch_func_differentiates_and_maps():
    x = torch.randn(3, 4, device="cuda")
    grads = torch.func.vmap(torch.func.grad(lambda row: row.sin().sum()))(x)
    _, tangent = torch.func.jvp(lambda t: t * x, (x,), (torch.ones_like(x),))
    torch.testing.assert_close([grads, tangent], [x.cos(), x])


def test_a_compiled_model_trains_like_an_eager_one():
    model = nn.Sequential(
        nn.Conv1d(4, 4, 1),
        nn.BatchNorm1d(4),
        nn.TransformerEncoderLayer(8, 1, 16, 0.0, batch_first=True),
    ).cuda()
    twin, x = copy.deepcopy(model), torch.randn(2, 4, 8, device="cuda")
    compiled = torch.compile(twin, fullgraph=True, mode="reduce-overhead")
    got = train(compiled, torch.optim.SGD(twin.parameters(), lr=0.1), x)
    torch.testing.assert_close(got, train(model, torch.optim.SGD(model.parameters(), lr=0.1), x))
    torch.testing.assert_close(compiled(x.repeat(3, 1, 1)), model(x.repeat(3, 1, 1)))


def test_compiling_does_not_trace_the_bridge_at_a_graph_break():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(x):
        return torch._dynamo.disable(lambda t: torch.dropout(t, 0.5, True), recursive=False)(x) + 1

    assert set(step(torch.ones(64, device="cuda")).tolist()) == {1, 3}
    assert len(graphs) == 1


def test_a_custom_operator_uses_its_cuda_kernel():
    @torch.library.custom_op("gputwin_tests::twice", mutates_args=(), device_types="cuda")
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    assert twice(torch.ones(1, device="cuda")).item() == 2

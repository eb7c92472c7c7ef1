"""A kernel races on the elements that it reads or writes, whatever its schema says."""

import itertools

import pytest
import torch
from torch import nn

aten = torch.ops.aten


def on_gpu(values):
    return torch.tensor(values, device="cuda")


def racing(found, call, tensor, write=True):
    """The flat positions at which another stream's access races with the call."""
    side, places = torch.cuda.Stream(), []
    for place, element in enumerate(tensor.detach().view(-1)):
        torch.cuda.synchronize()
        call()
        with torch.cuda.stream(side):
            element.mul_(1) if write else element.clone()
        places += [place] * bool(found())
    return places


def arguments():
    return {
        "x": torch.arange(1.0, 21, device="cuda").view(5, 4),
        "at": on_gpu([3, 0, 2, 0]),
        "rows": on_gpu([True, False, True, False, True]),
        "mask": torch.arange(20, device="cuda").view(5, 4) % 7 == 2,
        "ones": torch.ones(5, 4, device="cuda"),
    }


@pytest.mark.parametrize(
    "code",
    [
        "x[at]",
        "x[:, at - 4]",
        "x[at.view(2, 2), at[:2]]",
        "x[at.cpu()]",
        "x[mask]",
        "x.T[mask.T]",
        "x[rows, at[:3]]",
        "x.masked_select(mask)",
        "x.take(at * 5 - 1)",
        "x.T.take(at * 3)",
        "x.index_select(1, at.int())",
        "x.gather(0, at.view(2, 2))",
        "x.take_along_dim(at.view(1, 4), 0)",
        "x.trace()",
        "nn.functional.embedding(at, x)",
        "nn.functional.embedding_bag(at.view(2, 2), x)",
        "ones.scatter(1, at[:2].expand(3, 2), x)",
        "ones.masked_scatter(mask, x)",
        "torch.addmm(x, ones, ones[:4], beta=0)",
        "torch.addmm(x, ones, ones[:4])",
        "aten.avg_pool2d_backward(ones[None], x[None], [1], [1], [0], False, True, None)",
    ],
)
def test_a_kernel_reads_the_elements_that_its_result_depends_on(code, found):
    names = arguments()
    x, call = names["x"], lambda: eval(code, globals(), names)
    usual, needed = call(), []
    for place, element in enumerate(x.view(-1)):
        element.add_(64)
        needed += [place] * (not torch.equal(call(), usual))
        element.sub_(64)
    assert racing(found, call, x) == needed


@pytest.mark.parametrize(
    "code",
    [
        "x[at] = 0",
        "x[mask] = 0",
        "x[rows] = 0",
        "x[:, mask[0]] = 0",
        "x[mask] = ones[0, :3] / 2",
        "x.masked_fill_(mask[0], 0)",
        "x.masked_fill_(rows[:, None].expand(5, 4), 0)",
        "x.masked_fill_(mask & False, 0)",
        "x.masked_scatter_(mask, -ones)",
        "x.put_(at * 3, -ones[0])",
        "x.index_fill_(1, at, 0)",
        "x.index_add_(0, at, ones[:4])",
        "x.index_reduce_(0, at, -ones[:4], 'amin')",
        "x.scatter_add_(1, at.view(4, 1), ones)",
        "nn.functional.embedding(at, x, max_norm=0.5)",
    ],
)
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_a_kernel_writes_the_elements_that_change(code, found):
    names = arguments()
    x, call = names["x"], lambda: exec(code, globals(), names)
    before = x.clone()
    call()
    changed = (x != before).view(-1).nonzero().view(-1).tolist()
    assert racing(found, call, x, write=False) == changed


@pytest.mark.parametrize("name", ["triu", "tril", "triu_", "tril_"])
def test_a_triangle_races_with_the_rows_that_it_reaches(name, found):
    side = torch.cuda.Stream()
    for diagonal, row in itertools.product((-9, -2, 0, 2, 9), range(5)):
        x = torch.ones(5, 4, device="cuda")
        kept = getattr(x, name.rstrip("_"))(diagonal)[row]
        reached = (kept == 0).any().item() if name.endswith("_") else kept.any().item()
        getattr(x, name)(diagonal)
        with torch.cuda.stream(side):
            x[row].zero_()
        assert bool(found()) == reached
        torch.cuda.synchronize()


@pytest.mark.parametrize("masked", [False, True])
def test_many_indices_are_sampled_from_end_to_end(masked, found):
    side, x = torch.cuda.Stream(), torch.zeros(50_000, 2, device="cuda")
    chosen = torch.arange(50_000, device="cuda") % 3 == 0
    index = chosen if masked else chosen.nonzero().view(-1)
    for other, races in (x[1::3], False), (x[20_000:22_000], True), (x[-2], True):
        torch.cuda.synchronize()
        x[index] = 1
        with torch.cuda.stream(side):
            other.sum()
        assert bool(found()) == races


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("cudnn", [False, True])
@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_a_norm_writes_its_running_statistics_in_training(kind, cudnn, training, found):
    norm = kind(2, track_running_stats=True).cuda().train(training)
    x = torch.randn(3, 2, 4, device="cuda")
    # Older releases of `instance_norm` copy the statistics back even in evaluation.
    writes = training or (kind is nn.InstanceNorm1d and torch.__version__ < (2, 11))
    with torch.backends.cudnn.flags(enabled=cudnn):
        for running in norm.running_mean, norm.running_var:
            assert racing(found, lambda: norm(x), running, write=False) == [0, 1] * writes


def test_a_fused_optimizer_only_reads_the_gradients(found):
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.AdamW([weight], fused=True)
    assert racing(found, optimizer.step, weight.grad, write=False) == []
    assert racing(found, optimizer.step, weight.grad) == [0, 1]


def test_the_host_may_index_the_rows_that_no_download_fills(found):
    host = torch.zeros(3, 4, pin_memory=True)
    host[1].copy_(torch.ones(4, device="cuda"), non_blocking=True)
    host[torch.tensor([0, 2])], host.index_select(0, torch.tensor([2]))
    assert not found()
    host[torch.tensor([0, 1, 2])]
    assert [finding[0] for finding in found()] == ["unsynced-host-access"]

"""Each estimate is compared with what the change really saves."""

import json

import pytest
from journals import explained
from support import gputwin, script

from gputwin._analysis import advice

MIB = 1 << 20
MODEL = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

def loss_of(head, x, ids):
    return nn.functional.cross_entropy(head(x).float(), ids, reduction="sum")

class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))

class Model(nn.Module):
    def __init__(self, words, width, depth):
        super().__init__()
        self.embed, self.head = nn.Embedding(words, width), nn.Linear(width, words, bias=False)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, ids, change):
        x = self.embed(ids)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if change == "checkpointing" else layer(x)
        if not torch.is_grad_enabled():
            return self.head(x[-1:] if change == "logits" else x)
        if change != "logits":
            return loss_of(self.head, x, ids)
        parts = zip(x.chunk(8), ids.chunk(8))
        return sum(checkpoint(loss_of, self.head, *part, use_reentrant=False) for part in parts)

class EightBit(torch.optim.Optimizer):
    # It allocates what bitsandbytes' Adam does.
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            for name in "mv" * (p not in self.state):
                small = p.numel() < 4096
                self.state[p][name] = p.new_zeros(p.shape, dtype=None if small else torch.uint8)
                self.state[p][name + "_max"] = p.new_zeros(0 if small else p.numel() // 256)

def train(words, width, depth, tokens, change="", room=None):
    if room:
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    model, ids = Model(words, width, depth).cuda(), torch.randint(words, (tokens,), device="cuda")
    if change == "optimizer_state":
        optimizer = EightBit(model.parameters(), {})
    else:
        fused = change == "fused_optimizer" or None
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for _ in range(2):
        model(ids, change).backward()
        optimizer.step()
        optimizer.zero_grad()

def infer(*sizes, change=""):
    with torch.no_grad():
        Model(*sizes[:3]).cuda()(torch.randint(sizes[0], sizes[3:], device="cuda"), change)

def fail(program, *arguments, **options):
    try:
        program(*arguments, **options)
    except torch.OutOfMemoryError:
        return
    raise AssertionError("it fits")

def fragment(expandable):
    torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
    torch.cuda.set_per_process_memory_fraction((450 << 20) / torch.cuda.mem_get_info()[1])
    new = lambda mib: torch.empty(mib << 20, dtype=torch.uint8, device="cuda")
    new(400)
    kept = new(100)
    new(310)
"""
JOBS = {  # The program, and the changes that would help it.
    "wide vocabulary": ("train(4096, 32, 2, 1024", ["logits"]),
    "deep": ("train(64, 32, 12, 2048", ["checkpointing"]),
    "short batch": ("train(64, 256, 3, 8", ["optimizer_state", "fused_optimizer"]),
    "the peak moves": ("train(1024, 128, 4, 1024", ["checkpointing", "logits"]),
    "inference": ("infer(8192, 32, 2, 1024", ["logits"]),
}
CHANGES = [(job, change) for job, (_, changes) in JOBS.items() for change in changes]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    calls = {job: f"{call})" for job, (call, _) in JOBS.items()}
    calls |= {(job, change): f"{JOBS[job][0]}, change={change!r})" for job, change in CHANGES}
    calls["failed in the loss"] = f"fail(train, 4096, 32, 2, 1024, room={40 * MIB})"
    calls["failed in the layers"] = f"fail(train, 64, 32, 12, 2048, room={30 * MIB})"
    calls |= {"fragmented": "fail(fragment, False)", "expandable": "fragment(True)"}
    return explained(tmp_path_factory.mktemp("records"), MODEL, calls)


def savings(run):
    return {one.kind: one.saves for one in advice.revise([], run, room=0)}


@pytest.mark.parametrize(("job", "change"), CHANGES)
def test_a_change_saves_about_what_was_said_and_is_not_advised_again(runs, job, change):
    saved = runs[job].playback.peak_allocated - runs[job, change].playback.peak_allocated
    assert 0.85 * saved <= savings(runs[job])[change] <= 1.05 * saved
    assert change not in savings(runs[job, change])


def test_only_what_the_peak_supports_is_advised(runs):
    assert savings(runs["short batch"]).keys() == {"optimizer_state", "fused_optimizer"}
    assert savings(runs["deep"]).keys() == {"checkpointing"}
    assert savings(runs["inference"]).keys() == {"logits"}


@pytest.mark.parametrize(
    ("job", "whole", "change"),
    [
        ("failed in the loss", "wide vocabulary", "logits"),
        ("failed in the layers", "deep", "checkpointing"),
    ],
)
def test_a_run_that_failed_is_advised_as_far_as_it_got(runs, job, whole, change):
    first = advice.advise(runs[job])[0]
    assert (first.kind, first.until_error) == (change, True)
    assert 0 < first.saves <= 1.05 * savings(runs[whole])[change]


def test_fragmentation_is_what_expandable_segments_would_give_back(runs):
    (only,) = advice.advise(runs["fragmented"])
    assert (only.kind, only.saves) == ("fragmentation", 300 * MIB)
    assert not runs["expandable"].playback.failures


def test_fit_advises_from_its_run_with_enough_memory(tmp_path, runs):
    program, report = script(tmp_path, f"{MODEL}\n{JOBS['deep'][0]})"), tmp_path / "report.json"
    flags = "--cards", "a100-80gb", "--memory", "30MiB", "--overhead", 0, "--steps", 2
    done = gputwin("fit", *flags, "--json", report, program)
    (first,) = json.loads(report.read_text())["devices"][0]["advice"]
    assert first["saves"] == pytest.approx(savings(runs["deep"])["checkpointing"], rel=0.02)
    assert "try: Checkpoint each layer of layers" in done.stdout and not first["until_error"]
    assert "layers.*.up" in done.stdout and "float32[2048, 128] from aten::" in done.stdout

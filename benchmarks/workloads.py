"""Print the best time, in seconds, of one call of a workload: `workloads.py NAME DEVICE`."""

import sys
import time
from collections.abc import Callable

import torch
from torch import nn

Work = Callable[[], object]


def transformer_step(device: str, precision: torch.dtype | None = None) -> Work:
    with torch.device(device):
        layers = [nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(4096, 256), *layers, nn.Linear(256, 4096))
        ids = torch.randint(4096, (8, 128))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, precision, enabled=precision is not None):
            loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
        loss.backward()
        optimizer.step()

    return step


def small_operators(device: str) -> Work:
    x = torch.ones(64, device=device)
    return lambda: sum([x] * 500, x)


WORKLOADS: dict[str, Callable[[str], Work]] = {
    "fp32": transformer_step,
    "bf16": lambda device: transformer_step(device, torch.bfloat16),
    "fp16": lambda device: transformer_step(device, torch.float16),
    "small": small_operators,
}


def best_time(work: Work, seconds: float = 3.0) -> float:
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    print(best_time(WORKLOADS[sys.argv[1]](sys.argv[2])))

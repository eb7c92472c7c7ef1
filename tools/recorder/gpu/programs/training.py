"""The training step that the programs share."""

from functools import partial

import torch
from torch import nn

BF16, FP16 = torch.bfloat16, torch.float16
SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
ADAMW = partial(torch.optim.AdamW, lr=1e-5)
FUSED = partial(ADAMW, fused=True)


def trainer(model, loss, optimizer=ADAMW, autocast=None, clip=False):
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer, scaler = (
        optimizer(trained),
        torch.amp.GradScaler(enabled=autocast is FP16, init_scale=16),
    )
    model.train()

    def step():
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            value = loss()
        scaler.scale(value).backward()
        if clip:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(trained, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step

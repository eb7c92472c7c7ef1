"""A prefetcher with a bug that corrupts a batch now and then on a GPU, and every time shows here.

gputwin run examples/missing_record_stream.py [--fixed]
"""

import sys

import torch

model, side = torch.nn.Linear(256, 1).cuda(), torch.cuda.Stream()
for _ in range(3):
    host = torch.randn(64, 256).pin_memory()
    with torch.cuda.stream(side):
        batch = host.cuda(non_blocking=True)
    torch.cuda.current_stream().wait_stream(side)
    if "--fixed" in sys.argv:
        batch.record_stream(torch.cuda.current_stream())
    model(batch).sum().backward()
    del batch

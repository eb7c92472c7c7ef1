"""Two training steps, a wait, a race, and an out-of-memory error that is caught."""

import sys

import torch

model = torch.nn.Linear(256, 256, device="cuda")
optimizer = torch.optim.Adam(model.parameters())
for _ in range(2):
    loss = model(torch.ones(int(sys.argv[1]), 256, device="cuda")).sum()
    loss.backward()
    optimizer.step()
    loss.item()
if "faults" in sys.argv:
    x = torch.ones(1000, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x.mul_(2)
    x.sum()
    try:
        torch.empty(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        print("out of memory")

"""Train a transformer of 1.3 billion parameters on random tokens.

gputwin fit --gpu a100-40gb --search batch=1:64 examples/large_transformer.py --batch {batch}
"""

import argparse

import torch
from torch import nn

VOCABULARY, WIDTH, DEPTH, LENGTH = 32_000, 2048, 24, 1024

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=4)
batch = parser.parse_args().batch

layers = [nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True) for _ in range(DEPTH)]
model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
optimizer = torch.optim.AdamW(model.cuda().parameters())
for _ in range(1000):
    tokens = torch.randint(VOCABULARY, (batch, LENGTH), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

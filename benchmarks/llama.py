"""Three training steps of a Llama, with the time and host memory that they take.

gputwin run --dry --gpu h200 benchmarks/llama.py 8b
gputwin run --world-size 64 --gpu h100 benchmarks/llama.py 70b
"""

import os
import resource
import sys
import time

import torch
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SHAPES = {"8b": (4096, 14336, 32, 32), "70b": (8192, 28672, 80, 64)}

started = time.perf_counter()
width, hidden, depth, heads = SHAPES[sys.argv[1]]
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=hidden,
    num_hidden_layers=depth,
    num_attention_heads=heads,
    num_key_value_heads=8,
    use_cache=False,
)
model = LlamaForCausalLM(config).bfloat16()
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("nccl")
    model.gradient_checkpointing_enable()
    for part in *model.model.layers, model:
        fully_shard(part)
else:
    model.cuda()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    tokens = torch.randint(config.vocab_size, (1, 4096), device="cuda")
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
print(f"{time.perf_counter() - started:.1f} s beyond the imports, {host} MiB of the host's memory")

"""Print, as JSON, the microseconds for one cached allocation and free in each library's pool."""

import importlib.util
import json
import timeit

import torch

from gputwin import cuda
from gputwin._runtime.allocator.gate import COMPILED

POOLS = {
    f"gputwin ({'compiled' if COMPILED else 'interpreted'})": lambda: cuda.caching_allocator_delete(
        cuda.caching_allocator_alloc(4096)
    ),
    "torch": lambda: torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(4096)),
}
if importlib.util.find_spec("cupy"):
    import cupy

    pool = cupy.get_default_memory_pool()
    POOLS["cupy"] = lambda: pool.malloc(4096)

best = {name: min(timeit.repeat(cycle, number=5000, repeat=5)) for name, cycle in POOLS.items()}
print(json.dumps({name: round(seconds / 5000 * 1e6, 2) for name, seconds in best.items()}))

"""`--steps` and `--world-size`: running only as much of a job as shows its memory."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from gputwin._pytorch.bridge import caveat
from gputwin._pytorch.options import OPTIONS
from gputwin._pytorch.patches import checkpoints


def apply() -> None:
    if OPTIONS.dry:
        caveat("This was a dry run, so large results were not computed and mean nothing")
        checkpoints.protect()
    if OPTIONS.steps:
        _stop_after(OPTIONS.steps)
    if OPTIONS.world_size:
        _pretend_peers(OPTIONS.world_size)


def _stop_after(steps: int) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def count(optimizer: Any, *call: object) -> None:
        counts[optimizer] = counts.get(optimizer, 0) + 1
        if counts[optimizer] >= steps:
            raise SystemExit(0)

    register_optimizer_step_post_hook(count)


def _pretend_peers(size: int) -> None:
    """The nccl backend then takes the fake group for its carrier. gloo is replaced by that."""
    import torch.testing._internal.distributed.fake_pg

    c10d = torch.distributed.distributed_c10d
    make_group = c10d._new_process_group_helper

    def rendezvous(*args: object, **kwargs: object) -> Iterator[tuple[Any, int, int]]:
        caveat(f"This was rank 0 of {size}, and the others were taken to send what it did")
        yield torch.distributed.HashStore(), 0, size

    @functools.wraps(make_group)
    def without_gloo(
        count: int, rank: int, members: object, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        backend = c10d.Backend(str(backend).replace("gloo", "fake"))
        return make_group(count, rank, members, backend, *args, **kwargs)

    c10d.rendezvous, c10d._new_process_group_helper = rendezvous, without_gloo

"""`--world-size`: one process stands for rank 0 of a job, on PyTorch's fake process group."""

import functools
from collections.abc import Iterator
from typing import Any

from gputwin._pytorch.bridge import caveat


def pretend_peers(size: int) -> None:
    """The nccl backend then sends through the fake group, which replaces gloo too."""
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

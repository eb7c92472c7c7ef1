"""`--world-size`: one process stands for rank 0 of a job, on PyTorch's fake process group."""

from collections.abc import Iterator
from typing import Any

from gputwin._pytorch.errors import caveat
from gputwin._pytorch.patcher import override, wrap


def pretend_peers(size: int) -> None:
    """The nccl backend then sends through the fake group, which replaces gloo too."""
    import torch.testing._internal.distributed.fake_pg

    c10d = torch.distributed.distributed_c10d

    def rendezvous(*args: object, **kwargs: object) -> Iterator[tuple[Any, int, int]]:
        caveat(f"This was rank 0 of {size}, and the others were taken to send what it did")
        yield torch.distributed.HashStore(), 0, size

    @wrap(c10d, "_new_process_group_helper")
    def without_gloo(
        make: Any, count: int, rank: int, members: object, backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        backend = c10d.Backend(str(backend).replace("gloo", "fake"))
        return make(count, rank, members, backend, *args, **kwargs)

    override(c10d, "rendezvous", rendezvous)

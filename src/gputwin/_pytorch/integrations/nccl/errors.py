"""How an operation fails, with PyTorch's error type and, where NCCL fails too, its text."""

from collections.abc import Mapping, Sequence

import torch

from gputwin._checks.collectives import Call, RankStatus, name_ranks
from gputwin._checks.deadlock import RUNNING, stuck_operations
from gputwin._checks.findings import Finding, shorten
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.integrations.nccl.operation import Operation

DistBackendError: type[RuntimeError] = torch.distributed.DistBackendError


def found(finding: Finding) -> BaseException:
    return DistBackendError("gputwin: " + "\n".join(finding.describe(1)))


def duplicate_gpu(calls: Sequence[tuple[int, Call]]) -> BaseException | None:
    users: dict[str, int] = {}
    for rank, call in calls:
        if call.gpu and (first := users.setdefault(call.gpu, rank)) != rank:
            return DistBackendError(
                "NCCL error: invalid usage\nncclInvalidUsage: This usually reflects invalid "
                "usage of NCCL library.\nLast error:\nDuplicate GPU detected : "
                f"rank {first} and rank {rank} both on CUDA device {call.gpu.split()[0]}"
            )
    return None


def peers_failed(ranks: Sequence[int]) -> BaseException:
    return DistBackendError(
        "NCCL error: remote process exited or there was a network error\nLast error:\n"
        f"This rank waits for {name_ranks(ranks)}, which failed, was killed or aborted the group"
    )


def timed_out(operations: Sequence[Operation], seconds: float) -> BaseException:
    call = next(operation.call for operation in operations if not operation.finished)
    return DistBackendError(
        f"Watchdog caught collective operation timeout: {call} ran for {seconds * 1000:.0f} "
        "milliseconds before timing out. gputwin saw no deadlock, and its ranks are slower than "
        "a GPU's, so the group may need a longer timeout"
    )


def note_waits_of_kernels(statuses: Mapping[int, RankStatus]) -> None:
    """Say so if a deadlock rests on a host that waits where a GPU's may not."""
    states = {
        rank: status.state._replace(waits=RUNNING) if status.kernel else status.state
        for rank, status in statuses.items()
    }
    for place in () if stuck_operations(states) else {one.kernel for one in statuses.values()}:
        if place:
            caveat(
                f"A rank waited at {shorten(place.file)}:{place.line} for a collective's data, "
                "since kernels run at their launch. If that line does not make a GPU's host "
                "wait, and the rank makes the missing call later on another stream or through "
                "gloo, then the deadlock is a false alarm"
            )

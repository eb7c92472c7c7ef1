"""What a collective, a send or a receive costs, and which ranks it waits for."""

import hashlib
import os

from gputwin._checks.collectives import Call
from gputwin._checks.deadlock import Lane
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.integrations.nccl.checks import Tensors
from gputwin._pytorch.integrations.nccl.membership import Membership
from gputwin._pytorch.options import OPTIONS
from gputwin._runtime.streams import Stream
from gputwin._timing.kernels import Collective, HostCopy, Kernel

_GPUS_PER_NODE = 8


def kernels(
    call: Call, group: Membership, reads: Tensors, writes: Tensors, is_nccl: bool
) -> list[Kernel]:
    size = max(sum(tensor.nbytes for tensor in tensors) for tensors in (reads, writes))
    ranks = [group.rank, call.root or 0] if call.is_p2p else group.ranks
    per_node = _gpus_per_node()
    local = sum(rank // per_node == group.rank // per_node for rank in ranks)
    if is_nccl:
        return [Collective(call.name, size, len(ranks), local)]
    caveat("gloo's collectives are timed as copies to the host and back, which is too short")
    return [HostCopy(size, upload, pinned=True) for upload in (False, True)]


def announce(call: Call, group: Membership, lane: Lane, number: int, stream: Stream) -> None:
    """Tell the schedule that the stream's next launch is the `number`-th of its lane."""
    if schedule := BRIDGE.session().monitor.schedule:
        digest = hashlib.sha256(f"{lane.group} {lane.name} {number}".encode()).digest()
        ranks = 2 if call.is_p2p else len(group.ranks)
        schedule.add_meeting(stream.key, int.from_bytes(digest[:7]), ranks)
        if call.is_p2p and (schedule.clock or OPTIONS.world_size):
            alone = "The step's time" if OPTIONS.world_size else "The times of events and traces"
            caveat(f"{alone} may be too short, since no receive waits for its sender there")


def _gpus_per_node() -> int:
    """With `--world-size` and one GPU, nothing says how the job is spread over machines."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE") or BRIDGE.session().device_count)
    return count if count > 1 else _GPUS_PER_NODE

"""Copies over PCIe, and copies and collectives between GPUs."""

import math

from gputwin._timing.costs.memory import streamed
from gputwin._timing.kernels import Collective, HostCopy, PeerCopy
from gputwin._timing.speeds import Speeds
from gputwin._units import ceil_div

_ONE_PEER = "send", "recv"


def host_copy(kernel: HostCopy, speeds: Speeds) -> float:
    """The driver copies pageable memory to a pinned buffer first, on one core of the host."""
    bandwidth = speeds.peaks.pcie * speeds.fitted.pcie
    if not kernel.pinned:
        bandwidth = min(bandwidth, speeds.constants["copy.pageable_gbs"] * 1e9)
    return speeds.latency + kernel.size / bandwidth


def _link(speeds: Speeds, gpus: int) -> float:
    """More GPUs use more of the NVLinks, but get in each other's way on PCIe."""
    card, constants = speeds.card, speeds.constants
    power = constants["link.gain_nvlink"] if card.nvlinks else -constants["link.loss_pcie"]
    share = speeds.fitted.link * math.pow(min(max(gpus, 2), 8) / 4, power)
    if card.nvlinks:
        share = min(share, max(speeds.fitted.link, constants["link.most"]))
    return speeds.peaks.link * share * (1 if card.peer_access else constants["link.through_host"])


def peer_copy(kernel: PeerCopy, speeds: Speeds) -> float:
    return speeds.latency + speeds.fitted.hop_us * 1e-6 + kernel.size / _link(speeds, 2)


def collective(kernel: Collective, speeds: Speeds) -> float:
    """A wait for each hop, the time to send, and the time until NCCL's pipeline is full."""
    constants, ranks, pattern = speeds.constants, kernel.ranks, kernel.pattern
    if ranks < 2:
        return speeds.latency + streamed(2 * kernel.size, speeds)
    local = max(min(kernel.ranks_per_node, ranks), 1)
    nodes, rounds = ceil_div(ranks, local), 2 if pattern == "AllReduce" else 1
    has_one_peer = kernel.operation in _ONE_PEER
    is_relayed = has_one_peer or pattern in ("Broadcast", "Reduce")
    sent = kernel.size * (1 if is_relayed else rounds * (ranks - 1) / ranks)
    hops = 1 if has_one_peer else rounds * (local - 1)
    waiting = hops * speeds.fitted.hop_us * 1e-6
    sending = sent / _link(speeds, 2 if has_one_peer else local)
    if pattern != "AllReduce":
        sending *= constants["link.others"]
    if nodes > 1:
        # Rings cross between nodes through all adapters, and an all-reduce goes up and down a tree.
        adapters = 1 if pattern == "SendRecv" else local
        crossing = sent / (adapters * speeds.peaks.network * constants["link.network"])
        sending = max(sending if local > 1 else 0, crossing)
        crossings = (
            2 * (nodes - 1).bit_length() if rounds == 2 else 1 if has_one_peer else nodes - 1
        )
        waiting += crossings * constants["link.network_hop_us"] * 1e-6
    elif rounds == 2 and speeds.card.nvlinks and speeds.card.capability >= (9, 0):
        in_switch = kernel.size * (1 + 1 / ranks) / _link(speeds, 8) / constants["link.in_switch"]
        sending = min(sending, in_switch)  # NVSwitch can add the ranks' values itself.
    ramp = constants["link.ramp_us_nvlink" if speeds.card.nvlinks else "link.ramp_us_pcie"] * 1e-6
    ramp *= math.pow(rounds * local / 4, constants["link.ramp_steps"])
    filling = ramp * sending / (ramp * constants["link.ramp_length"] + sending)
    return constants["link.start"] * speeds.latency + waiting + sending + filling

"""How copies are ordered with the host and between devices, as in PyTorch."""

from gputwin._checks.regions import Region
from gputwin._drivers.protocol import DriverError, Status
from gputwin._runtime.runtime import Session
from gputwin._runtime.streams import Stream


def require_pinned_for_capture(session: Session, host: int) -> None:
    if not session.driver.is_pinned(host):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU "
            "tensor is pinned. Please use tensor.pin_memory() or allocate the tensor with "
            "pin_memory=True."
        )


def end_host_copy(
    session: Session, device: int, host: Region, download: bool, non_blocking: bool, direct: bool
) -> None:
    """Call this once a copy is on the device's current stream.

    One that is not `direct` goes through a pageable buffer, which the host fills or empties.
    """
    stream, pinned = session.current_stream(device), session.driver.is_pinned(host.address)
    if pinned and direct:
        session.monitor.copy_pinned(stream.key, host, download)
    elif pinned:
        session.monitor.touch_pinned(host, download)
    if not non_blocking:
        session.wait_for(stream)
    elif pinned and direct:
        if not stream.capture:  # A graph keeps the memory alive itself.
            session.allocator.record_stream(host.base, device, stream.handle)
    elif download:  # Nothing keeps pageable memory alive. CUDA mostly waits here anyway.
        stream.synchronize()


def begin_peer_copy(session: Session, target: int, source: int) -> Stream:
    """A copy runs on the source's stream, between two waits that tie in the target's."""
    if session.driver.can_access_peer(source, target):
        try:
            session.driver.enable_peer_access(source, target)
            session.peers.add((source, target))
        except DriverError as error:  # The copy then goes through the host.
            if error.error_code != Status.TOO_MANY_PEERS:
                raise
    sender = session.current_stream(source)
    sender.wait_stream(session.current_stream(target))
    return sender


def end_peer_copy(session: Session, target: int, source: int) -> None:
    session.current_stream(target).wait_stream(session.current_stream(source))

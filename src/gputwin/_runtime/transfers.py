"""How copies are ordered with the host and between devices, as in PyTorch."""

from collections.abc import Callable

from gputwin._drivers.protocol import DriverError, Status
from gputwin._runtime.runtime import Session


def finish_host_copy(
    session: Session, device: int, host: int, download: bool, non_blocking: bool
) -> None:
    """Call this once a copy to or from `host` is on the device's current stream."""
    stream = session.current_stream(device)
    if not non_blocking:
        session.wait_for(stream)
    elif session.driver.is_pinned(host):
        session.allocator.record_stream(host, device, stream.handle)
    elif download:  # Nothing keeps pageable memory alive. CUDA mostly waits here anyway.
        stream.synchronize()


def between_devices(
    session: Session, target: int, source: int, copy: Callable[[int], None]
) -> None:
    """`copy` runs on the source's stream, between two waits that tie in the target's."""
    if session.driver.can_access_peer(source, target):
        try:
            session.driver.enable_peer_access(source, target)
        except DriverError as error:  # The copy then goes through the host.
            if error.error_code != Status.TOO_MANY_PEERS:
                raise
    receiver, sender = session.current_stream(target), session.current_stream(source)
    sender.wait_stream(receiver)
    copy(sender.handle)
    receiver.wait_stream(sender)

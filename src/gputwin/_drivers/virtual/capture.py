"""CUDA's rules for capturing streams. Breaking one raises, and spoils the capture."""

import threading
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from gputwin._drivers.protocol import CaptureMode, DriverError, Status

StreamName = tuple[int, int]  # A device and a handle.
Node = Callable[[], object] | int  # A kernel, or the cycles of a sleep.


class Capture:
    def __init__(self, id: int, origin: StreamName, mode: CaptureMode) -> None:
        self.id = id
        self.origin = origin
        self.mode = mode
        self.thread = threading.get_ident()
        self.nodes: list[Node] = []
        self.spoiled = False
        # For each of its streams, how many of each stream's launches it comes after.
        self.covered: dict[StreamName, dict[StreamName, int]] = {origin: {}}

    def fail(self, status: Status) -> NoReturn:
        self.spoiled = True
        raise DriverError(status)

    def require_intact(self) -> None:
        if self.spoiled:
            raise DriverError(Status.CAPTURE_INVALIDATED)


class Marker(NamedTuple):
    """What an event holds when it was last recorded in a capture."""

    capture: Capture
    covered: dict[StreamName, int]


class Captures:
    def __init__(self) -> None:
        self.by_stream: dict[StreamName, Capture] = {}

    def begin(self, id: int, stream: StreamName, mode: CaptureMode) -> None:
        if stream in self.by_stream:
            raise DriverError(Status.ILLEGAL_STATE)
        self.by_stream[stream] = Capture(id, stream, mode)

    def end(self, stream: StreamName) -> list[Node]:
        capture = self.by_stream.get(stream)
        if capture is None:
            raise DriverError(Status.ILLEGAL_STATE)
        if stream != capture.origin:
            capture.fail(Status.CAPTURE_UNMATCHED)
        for member in capture.covered:
            del self.by_stream[member]
        if capture.mode != CaptureMode.RELAXED and capture.thread != threading.get_ident():
            capture.fail(Status.CAPTURE_WRONG_THREAD)
        capture.require_intact()
        joined = capture.covered[stream]
        if any(own.get(name, 0) > joined.get(name, 0) for name, own in capture.covered.items()):
            capture.fail(Status.CAPTURE_UNJOINED)
        return capture.nodes

    def add(self, stream: StreamName, node: Node) -> bool:
        """Whether the stream has captured the work. One kernel twice in a row is a batch."""
        capture = self.by_stream.get(stream)
        if capture is None:
            return False
        capture.require_intact()
        if isinstance(node, int) or not capture.nodes or capture.nodes[-1] is not node:
            capture.nodes.append(node)
        own = capture.covered[stream]
        own[stream] = own.get(stream, 0) + 1
        return True

    def mark(self, stream: StreamName) -> Marker | None:
        capture = self.by_stream.get(stream)
        if capture is None:
            return None
        capture.require_intact()
        return Marker(capture, dict(capture.covered[stream]))

    def wait(self, stream: StreamName, is_default: bool, marker: Marker | None) -> None:
        """A stream waits for an event that has been recorded, in a capture or not."""
        current = self.by_stream.get(stream)
        if marker is None or not self._is_open(marker.capture):
            if current:
                current.fail(Status.CAPTURE_ISOLATION)
            return
        capture = marker.capture
        if is_default:
            capture.fail(Status.CAPTURE_IMPLICIT)
        if current not in (None, capture):
            capture.fail(Status.CAPTURE_MERGE)
        self.by_stream[stream] = capture
        own = capture.covered.setdefault(stream, {})
        own |= {name: max(count, own.get(name, 0)) for name, count in marker.covered.items()}

    def before_waiting(
        self, stream: StreamName | None = None, marker: Marker | None = None
    ) -> None:
        """The host is about to wait for, or ask about, a stream or an event, or to free memory."""
        if marker and self._is_open(marker.capture):
            marker.capture.fail(Status.CAPTURED_EVENT)
        for name, capture in list(self.by_stream.items()):
            own_thread = capture.thread == threading.get_ident()
            forbids = {CaptureMode.GLOBAL: True, CaptureMode.THREAD_LOCAL: own_thread}
            if name == stream or forbids.get(capture.mode):
                capture.fail(Status.CAPTURE_UNSUPPORTED)

    def before_waiting_for_all(self, device: int) -> None:
        for (owner, _), capture in list(self.by_stream.items()):
            if owner == device:
                capture.fail(Status.CAPTURE_UNSUPPORTED)

    def _is_open(self, capture: Capture) -> bool:
        return self.by_stream.get(capture.origin) is capture

"""Streams and events."""

from typing import Any, Self

from gputwin._runtime import streams
from gputwin._runtime.runtime import RUNTIME
from gputwin.cuda._devices import Device, _get_device_index


class Stream:
    """A queue of work on a device. Lower priorities are more urgent."""

    __module__ = "gputwin.cuda"
    _stream: streams.Stream

    def __init__(self, device: Device = None, priority: int = 0) -> None:
        session = RUNTIME.session()
        index = session.checked(_get_device_index(device, optional=True))
        self._stream = session.streams.from_pool(index, priority)

    @classmethod
    def _around(cls, stream: streams.Stream) -> Self:
        wrapper = cls.__new__(cls)
        wrapper._stream = stream
        return wrapper

    @property
    def device(self) -> str:
        return f"cuda:{self._stream.device}"

    @property
    def device_index(self) -> int:
        return self._stream.device

    @property
    def stream_id(self) -> int:
        return self._stream.id

    @property
    def cuda_stream(self) -> int:
        """The driver's handle."""
        return self._stream.handle

    @property
    def priority(self) -> int:
        return self._live().priority

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The least and the greatest priority."""
        session = RUNTIME.session()
        return session.streams.priority_range(session.current_device())

    def query(self) -> bool:
        """Whether all work is done."""
        return self._live().query()

    def synchronize(self) -> None:
        RUNTIME.session().wait_for(self._stream)

    def wait_event(self, event: "Event") -> None:
        """Make later work wait for an event. The host does not wait."""
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        """Make later work wait for what another stream has been given so far."""
        self._live().wait_stream(stream_from(stream, self.device_index))

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<gputwin.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    def _identity(self) -> tuple[int, int]:
        return self._stream.device, self._stream.handle

    def _live(self) -> streams.Stream:
        RUNTIME.session()  # A forked child has inherited the object, but not the stream.
        return self._stream


class ExternalStream(Stream):
    """Another library's stream: a handle that it keeps alive, or what has `__cuda_stream__`."""

    __module__ = "gputwin.cuda"

    def __init__(self, stream_ptr: Any, device: Device = None) -> None:
        session = RUNTIME.session()
        index = session.checked(_get_device_index(device, optional=True))
        self._stream, self._owner = stream_from(stream_ptr, index), stream_ptr


def stream_from(stream: Any, device: int) -> streams.Stream:
    """One of ours, or else a foreign stream, which is taken to be on that device."""
    if isinstance(stream, Stream):
        return stream._live()
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        stream = (protocol() if callable(protocol) else protocol)[1]
    if not isinstance(stream, int) or stream < 0 or (stream % 2 and stream != streams.LEGACY):
        raise TypeError(f"{stream!r} is neither a stream nor the handle of one")
    return RUNTIME.session().external_stream(device, stream)


class Event:
    """A point in a stream's work. It belongs to the device where it is first recorded."""

    __module__ = "gputwin.cuda"

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._event = streams.Event(enable_timing, blocking, interprocess)

    @classmethod
    def from_ipc_handle(cls, device: Device, handle: bytes) -> Self:
        """Another process's event."""
        event, session = cls(), RUNTIME.session()
        index = session.checked(_get_device_index(device, optional=True))
        event._event = streams.Event.opened(session.streams, index, handle)
        return event

    def ipc_handle(self) -> bytes:
        """What another process needs to open this event, which must be `interprocess`."""
        return self._event.export(current_stream()._live())

    @property
    def device(self) -> str | None:
        return f"cuda:{self._event.device}" if self._event.handle else None

    @property
    def cuda_event(self) -> int:
        """The driver's handle, or 0 before the first recording."""
        return self._event.handle

    def record(self, stream: Stream | None = None) -> None:
        self._event.record((stream or current_stream())._live())

    def wait(self, stream: Stream | None = None) -> None:
        """Make a stream's later work wait for this event."""
        (stream or current_stream())._live().wait_event(self._event)

    def query(self) -> bool:
        return self._live().query()

    def synchronize(self) -> None:
        self._live().synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds. On a virtual GPU this is the host's time, and predicts no real GPU's."""
        return self._live().elapsed_time(end_event._event)

    def __repr__(self) -> str:
        state = f"{self.cuda_event:#x}" if self.cuda_event else "uninitialized"
        return f"<gputwin.cuda.Event {state}>"

    def _live(self) -> streams.Event:
        if self._event.handle:
            RUNTIME.session()
        return self._event


def current_stream(device: Device = None) -> Stream:
    index = _get_device_index(device, optional=True)
    return Stream._around(RUNTIME.session().current_stream(index))


def is_current_stream_capturing() -> bool:
    if not RUNTIME.initialized:
        return False
    stream = current_stream()
    return bool(RUNTIME.driver.capture_id(stream.device_index, stream.cuda_stream))


def default_stream(device: Device = None) -> Stream:
    return Stream._around(RUNTIME.session().stream(_get_device_index(device, optional=True), 0))


def set_stream(stream: Stream | None) -> None:
    """Select a stream and its device for this thread. None does nothing."""
    if stream is not None:
        RUNTIME.session().set_stream(stream._stream)


class StreamContext:
    """Selects a stream and its device for a `with` block. None does nothing."""

    __module__ = "gputwin.cuda"

    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._previous: list[tuple[Stream, ...]] = []

    def __enter__(self) -> None:
        if self.stream is not None:
            self._previous.append((current_stream(self.stream.device_index), current_stream()))
            set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        for previous in self._previous.pop() if self._previous else ():
            set_stream(previous)


def stream(stream: Stream | None) -> StreamContext:
    return StreamContext(stream)


def _sleep(cycles: int) -> None:
    """Keep the current stream busy for so many clock cycles."""
    current_stream()._stream.sleep(cycles)


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Say what happens when the host waits for a stream: "default" (0), "warn" (1), "error" (2)."""
    if isinstance(debug_mode, str):
        if debug_mode not in _DEBUG_MODES:
            raise RuntimeError(
                "invalid value of debug_mode, expected one of `default`, `warn`, `error`"
            )
        debug_mode = _DEBUG_MODES.index(debug_mode)
    RUNTIME.session().set_sync_debug_mode(debug_mode)


def get_sync_debug_mode() -> int:
    return RUNTIME.session().sync_debug_mode


_DEBUG_MODES = "default", "warn", "error"

"""`torch.cuda.Stream` and `Event`, on PyTorch's generic classes, which call the bridge."""

import sys
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, with_torch_errors
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import Patcher, lookup, override
from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.streams import Event, Stream

_CUDA = 1  # c10::DeviceType::CUDA


class _CudaStreamBase(torch.Stream):  # type: ignore[misc]
    @with_torch_errors
    def __new__(
        cls,
        priority: int = 0,
        stream_id: int = 0,
        device_index: int = 0,
        device_type: int = 0,
        stream_ptr: int | None = None,
    ) -> Any:
        if not device_type:
            device_index, session = torch.cuda.current_device(), BRIDGE.session()
            if stream_ptr is None:
                stream_id = session.streams.from_pool(device_index, priority).id
            else:
                stream_id = session.external_stream(device_index, stream_ptr).id
        return super().__new__(
            cls, stream_id=stream_id, device_index=device_index, device_type=_CUDA
        )

    @property
    def cuda_stream(self) -> int:
        return _stream(self).handle

    @property
    @with_torch_errors
    def priority(self) -> int:
        return _stream(self).priority

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return BRIDGE.session().streams.priority_range(torch.cuda.current_device())


class _CudaEventBase(torch.Event):  # type: ignore[misc]
    """The generic class creates its event when first recorded. An IPC event is created here."""

    _shared: Event | None

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Any:
        event = super().__new__(cls, "cuda", enable_timing=enable_timing)
        event._timing, event._external = enable_timing, external
        event._shared = Event(enable_timing, blocking, True) if interprocess else None
        return event

    @classmethod
    @with_torch_errors
    def from_ipc_handle(cls, device: Any, handle: bytes) -> Any:
        event, index = cls(), torch.cuda._get_device_index(device, optional=True)
        torch.cuda._lazy_init()
        event._shared = Event.opened(BRIDGE.session().streams, index, handle)
        return event

    @with_torch_errors
    def ipc_handle(self) -> bytes:
        return self._in_runtime().export(_stream(torch.cuda.current_stream()))

    @with_torch_errors
    def record(self, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        own, record = _stream(stream), super().record
        if self._shared:
            self._shared.record(own)
        elif self._external and own.capture:  # Each replay records it, and the capture does not.
            if self._timing and own.table.monitor.schedule:
                caveat("Events inside a graph get the time at which its replay starts")
            node = lambda: record(torch.cuda.current_stream(own.device))  # noqa: E731
            own.launch("kernel", "event", lambda to: RUNTIME.driver.launch(own.device, to, node))
        else:
            record(stream)

    @with_torch_errors
    def wait(self, stream: Any = None) -> None:
        stream = stream or torch.cuda.current_stream()
        own, wait = _stream(stream), super().wait
        if self._external and own.capture:
            own.capture.before_replay.append(lambda: wait(torch.cuda.current_stream(own.device)))
        else:
            own.wait_event(self._in_runtime())

    def query(self) -> bool:
        return bool(self._shared.query() if self._shared else super().query())

    def synchronize(self) -> None:
        if self._shared:
            self._shared.synchronize()
        else:
            super().synchronize()

    def elapsed_time(self, end_event: "_CudaEventBase") -> float:
        """The generic method does not accept subclasses."""
        return self._in_runtime().elapsed_time(end_event._in_runtime())

    def _in_runtime(self) -> Event:
        if not self.event_id:
            return self._shared or Event(self._timing)
        return native.event_at(self.event_id)

    @property
    def cuda_event(self) -> int:
        return self._in_runtime().handle

    @property
    def device(self) -> Any:
        event = self._in_runtime()
        return torch.device("cuda", event.device) if event.handle else None


def apply(patcher: Patcher) -> None:
    patcher.provide(_CudaStreamBase=_CudaStreamBase, _CudaEventBase=_CudaEventBase)
    module = torch.cuda.streams
    patcher.rebase(module, "ExternalStream", patcher.rebase(module, "Stream", _CudaStreamBase))
    event = patcher.rebase(module, "Event", _CudaEventBase)
    ForkingPickler.register(event, lookup(torch.multiprocessing.reductions, "reduce_event"))
    if dynamo := sys.modules.get("torch._dynamo.device_interface"):
        override(dynamo.CudaInterface, "Stream", module.Stream)
        override(dynamo.CudaInterface, "Event", module.Event)
    patcher.provide_functions(
        getCurrentStream=lambda device: _fields(_current(device)),
        getCurrentRawStream=lambda device: _current(device).handle,
        getDefaultStream=lambda device: _fields(BRIDGE.session().stream(_index(device), 0)),
        getStreamFromExternal=lambda handle, device: _fields(
            BRIDGE.session().external_stream(device, handle)
        ),
        setStream=_set_stream,
        sleep=lambda cycles: _current(torch.cuda.current_device()).sleep(cycles),
    )


def _stream(stream: Any) -> Stream:
    return BRIDGE.session().stream(stream.device_index, stream.stream_id)


def _index(device: int) -> int:
    return BRIDGE.session().current_device() if device == -1 else device


def _current(device: int) -> Stream:
    return BRIDGE.session().current_stream(_index(device))


def _fields(stream: Stream) -> tuple[int, int, int]:
    return stream.id, stream.device, _CUDA


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    session = BRIDGE.session()
    session.set_stream(session.stream(device_index, stream_id))

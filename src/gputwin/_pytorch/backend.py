"""The methods that the compiled bridge calls, each a short step into the runtime."""

from typing import Any

from gputwin._checks.regions import Region
from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch import catalog
from gputwin._pytorch.bridge import BRIDGE, caveat, translate
from gputwin._pytorch.footprints.products import WORKSPACES
from gputwin._pytorch.kernels import attention_choice
from gputwin._pytorch.refusals import devices, failures
from gputwin._pytorch.toolkit import toolkit
from gputwin._runtime import transfers
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.runtime import RUNTIME, Session
from gputwin._runtime.streams import Capture, Event, Stream


def _session_or_fail() -> Session:
    """In a forked child, a call that skips `_lazy_init` gets the driver's error, not PyTorch's."""
    if RUNTIME.in_bad_fork:
        raise DriverError(Status.NOT_INITIALIZED, "CUDA cannot be used after a fork: use 'spawn'.")
    return BRIDGE.session()


def _stream(device: int, id: int) -> Stream:
    return BRIDGE.session().stream(device, id)


def _capture(device: int) -> Capture:
    capture = BRIDGE.session().current_stream(device).capture
    assert capture
    return capture


class Backend:
    translate = staticmethod(translate)
    choose_attention = staticmethod(attention_choice.choose)
    need_blas_workspace = staticmethod(WORKSPACES.need_blas_workspace)
    reword_failure = staticmethod(failures.reword)

    def __init__(self, entries: list[catalog.Entry]) -> None:
        self._entries = {f"aten::{entry.name}": entry for entry in entries}

    # Devices

    def count_devices(self) -> int:
        return BRIDGE.start_driver().device_count()

    def require_device(self, device: int) -> None:
        _session_or_fail().checked(device)

    def has_context(self, device: int) -> bool:
        return RUNTIME.driver.has_context(device)

    def synchronize_device(self, device: int) -> None:
        BRIDGE.session().streams.synchronize(device)

    def has_bfloat16(self) -> bool:
        return BRIDGE.card.capability >= (8, 0)

    def cuda_version(self) -> int:
        return toolkit().cuda_number

    def cudnn_version(self) -> int:
        return toolkit().cudnn_number

    # Streams and events

    def new_stream(self, device: int, priority: int) -> int:
        return BRIDGE.session().streams.from_pool(device, priority).id

    def stream_handle(self, device: int, id: int) -> int:
        return _stream(device, id).handle

    def query_stream(self, device: int, id: int) -> bool:
        return _stream(device, id).query()

    def is_capturing(self, device: int, id: int) -> bool:
        return _stream(device, id).capture is not None

    def synchronize_stream(self, device: int, id: int) -> None:
        BRIDGE.session().wait_for(_stream(device, id))

    def new_event(self, timing: bool) -> Event:
        return Event(timing)

    def record_event(self, device: int, id: int, event: Event) -> None:
        event.record(_stream(device, id))

    def wait_event(self, device: int, id: int, event: Event) -> None:
        _stream(device, id).wait_event(event)

    def query_event(self, event: Event) -> bool:
        _session_or_fail()
        return event.query()

    def synchronize_event(self, event: Event) -> None:
        _session_or_fail()
        event.synchronize()

    def elapsed_time(self, start: Event, end: Event) -> float:
        return start.elapsed_time(end)

    # Copies

    def can_access_peer(self, device: int, peer: int) -> bool:
        return RUNTIME.driver.can_access_peer(device, peer)

    def require_pinned_for_capture(self, device: int, host: Any) -> None:
        session = BRIDGE.session()
        transfers.require_pinned_for_capture(session, host.data_ptr())
        _capture(device).kept[host.data_ptr()] = host.untyped_storage()

    def end_host_copy(self, device: int, host: tuple[Any, ...], *manner: bool) -> None:
        transfers.end_host_copy(BRIDGE.session(), device, Region(*host), *manner)

    def begin_peer_copy(self, target: int, source: int) -> None:
        transfers.begin_peer_copy(BRIDGE.session(), target, source)

    def end_peer_copy(self, target: int, source: int) -> None:
        transfers.end_peer_copy(BRIDGE.session(), target, source)

    # Checks, graphs and the timeline

    def check_accesses(self) -> None:
        BRIDGE.session().monitor.drain()

    def check_host_access(self, region: tuple[Any, ...], written: bool) -> None:
        BRIDGE.session().monitor.touch_pinned(Region(*region), written)

    def capture_kernel(self, device: int) -> object:
        """Kernels in a row go on one tape, which replays without Python."""
        stream, capture = BRIDGE.session().current_stream(device), _capture(device)
        capture.batch = tape = capture.batch or BRIDGE.native.Tape()
        RUNTIME.driver.launch(device, stream.handle, tape)
        return tape

    def capture_generator(self, device: int, state: int) -> None:
        """A graph gets a seed and an offset for each generator, from the default stream's pool."""
        kept, allocator = _capture(device).kept, BRIDGE.session().allocator
        if ("generator", state) not in kept:
            kept["generator", state] = [Allocation(allocator, device, 8, 0) for _ in range(2)]

    def trace(self, kind: str, name: str, device: int, id: int, start: int, end: int) -> None:
        _stream(device, id).trace(kind, name, start, end)

    # Memory

    def record_stream(self, device: int, id: int, address: int) -> None:
        BRIDGE.session().allocator.record_stream(address, device, _stream(device, id).handle)

    def memory_info(self, device: int) -> tuple[int, int]:
        return RUNTIME.driver.mem_info(device)

    def is_pinned(self, address: int) -> bool:
        return RUNTIME.driver.is_pinned(address)

    def pointer_device(self, address: int) -> int:
        device = BRIDGE.session().driver.pointer_device(address)
        if device is None:
            raise RuntimeError(
                "The specified pointer resides on host memory and is not registered with any "
                "CUDA device."
            )
        return device

    def empty_cache(self) -> None:
        BRIDGE.session().allocator.empty_cache()

    def reset_peaks(self, device: int) -> None:
        _with_statistics(device).reset_peaks(device)

    def reset_accumulated(self, device: int) -> None:
        _with_statistics(device).reset_accumulated(device)

    def empty_pinned_cache(self) -> None:
        if RUNTIME.initialized:
            BRIDGE.session().allocator.empty_pinned_cache()

    def reset_pinned_peaks(self) -> None:
        BRIDGE.session().allocator.reset_pinned_peaks()

    def reset_pinned_accumulated(self) -> None:
        BRIDGE.session().allocator.reset_pinned_accumulated()

    def split_group(self, *arguments: Any) -> object:
        from gputwin._pytorch.nccl import group

        return group.split(*arguments)

    # Operators

    def check_devices(self, name: str, key: str, arguments: tuple[Any, ...]) -> None:
        devices.check(name, key, self._entries.get(name), arguments)

    def fail_on_null_pointer(self) -> None:
        raise DriverError(Status.ILLEGAL_ADDRESS, "A kernel was given a tensor with no memory.")

    def note_random_numbers(self) -> None:
        caveat("Random numbers follow the seed, but are not the ones that a real GPU draws")


def _with_statistics(device: int) -> CachingAllocator:
    if not RUNTIME.initialized:
        raise RuntimeError("Invalid device argument ")
    BRIDGE.session().with_statistics(device)
    return BRIDGE.session().allocator

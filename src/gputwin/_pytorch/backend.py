"""The methods that the compiled module calls. Most are one call into the runtime."""

from collections.abc import Callable, Sequence

from torch import Tensor

from gputwin._checks.regions import Region
from gputwin._drivers.protocol import DriverError, Status
from gputwin._forkserver.hooks import before_using_card
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, translate_error
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import costs, failures
from gputwin._pytorch.ops.attention import choice
from gputwin._pytorch.ops.registry import Registry
from gputwin._pytorch.ops.rules import Target
from gputwin._pytorch.ops.rules.scratch import WORKSPACES
from gputwin._pytorch.ops.sampling.caveats import note_other_numbers
from gputwin._runtime import card_reads, transfers
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.probe import RegionFields
from gputwin._runtime.runtime import RUNTIME, Session
from gputwin._runtime.streams import Capture, Event, Stream
from gputwin._timing.kernels import Kernel


def _session_or_fail() -> Session:
    """In a forked child, a call that skips `_lazy_init` gets the driver's error, not PyTorch's."""
    if RUNTIME.in_bad_fork:
        raise DriverError(Status.NOT_INITIALIZED, "CUDA cannot be used after a fork: use 'spawn'.")
    return BRIDGE.session()


def _stream(device: int, stream: int) -> Stream:
    return BRIDGE.session().stream(device, stream)


def _capture(device: int) -> Capture:
    capture = BRIDGE.session().current_stream(device).capture
    assert capture
    return capture


class Backend:
    """`native/python/backend.h` is its proxy in C++."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def translate_error(self, error: BaseException) -> BaseException:
        return translate_error(error)

    # Devices

    def count_devices(self) -> int:
        return BRIDGE.count_devices()

    def require_device(self, device: int) -> None:
        _session_or_fail().checked(device)

    def has_context(self, device: int) -> bool:
        return RUNTIME.driver.has_context(device)

    def synchronize_device(self, device: int) -> None:
        BRIDGE.session().streams.synchronize(device)

    def has_bfloat16(self) -> bool:
        return BRIDGE.card.capability >= (8, 0)

    def cuda_version(self) -> int:
        return BRIDGE.toolkit.cuda_number

    def cudnn_version(self) -> int:
        return BRIDGE.toolkit.cudnn_number

    # Streams and events

    def new_stream(self, device: int, priority: int) -> int:
        return BRIDGE.session().streams.from_pool(device, priority).id

    def stream_handle(self, device: int, stream: int) -> int:
        return _stream(device, stream).handle

    def query_stream(self, device: int, stream: int) -> bool:
        return _stream(device, stream).query()

    def capture_id(self, device: int, stream: int) -> int:
        """0 if the stream is not being captured."""
        own = _stream(device, stream)
        return (RUNTIME.driver.capture_id(device, own.handle) or 0) if own.capture else 0

    def wait_stream(self, device: int, stream: int, other_device: int, other: int) -> None:
        _stream(device, stream).wait_stream(_stream(other_device, other))

    def synchronize_stream(self, device: int, stream: int) -> None:
        BRIDGE.session().wait_for(_stream(device, stream))

    def new_event(self, timing: bool) -> Event:
        return Event(timing)

    def record_event(self, device: int, stream: int, event: Event) -> None:
        event.record(_stream(device, stream))

    def wait_event(self, device: int, stream: int, event: Event) -> None:
        _stream(device, stream).wait_event(event)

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
        before_using_card()
        return RUNTIME.driver.can_access_peer(device, peer)

    def require_pinned_for_capture(self, device: int, host: Tensor) -> None:
        session, address = BRIDGE.session(), host.data_ptr()
        if not (BRIDGE.profile.graphs.checks_pageable_copies or session.driver.is_pinned(address)):
            session.current_stream(device).synchronize()  # As the copy would. A capture forbids it.
        transfers.require_pinned_for_capture(session, address)
        _capture(device).kept[address] = host.untyped_storage()

    def end_host_copy(
        self, device: int, host: RegionFields, download: bool, non_blocking: bool, direct: bool
    ) -> None:
        session = BRIDGE.session()
        transfers.end_host_copy(session, device, Region(*host), download, non_blocking, direct)

    def begin_peer_copy(self, target: int, source: int) -> None:
        transfers.begin_peer_copy(BRIDGE.session(), target, source)

    def end_peer_copy(self, target: int, source: int) -> None:
        transfers.end_peer_copy(BRIDGE.session(), target, source)

    # Work and graphs

    def flush_work(self) -> None:
        BRIDGE.session().monitor.drain()

    def await_collectives(self, device: int, start: int, end: int) -> None:
        stream = BRIDGE.session().current_stream(device)
        if not stream.capture:
            stream.table.backlog.await_data(stream.key, start, end)

    def check_host_access(self, region: RegionFields, written: bool) -> None:
        BRIDGE.session().monitor.touch_pinned(Region(*region), written)

    def capture_tape(self, device: int) -> object:
        """The tape for the next captured kernel. Kernels in a row share one, and replay in C++."""
        tape = _capture(device).batch or native.Tape()
        self.capture_call(device, tape)
        _capture(device).batch = tape
        return tape

    def capture_call(self, device: int, run: Callable[[], object]) -> None:
        RUNTIME.driver.launch(device, BRIDGE.session().current_stream(device).handle, run)
        _capture(device).batch = None

    def capture_random_draw(self, device: int, generator_state: int) -> None:
        capture, refusal = _capture(device), BRIDGE.profile.graphs.unregistered_generator
        if refusal and capture.generators and generator_state not in capture.generators:
            raise RuntimeError(refusal)
        capture.on_random_draw()

    def note_host_draw(self, name: str) -> None:
        note_other_numbers(name)

    # Time

    def flush_schedule(self) -> None:
        if schedule := BRIDGE.session().monitor.schedule:
            schedule.drain()

    def number_copy(self, target: Tensor, source: Tensor) -> int:
        return costs.number_copy(target, source)

    def number_launch(
        self,
        name: str,
        cost: Callable[[], Sequence[Kernel]] | None,
        reads: list[Tensor],
        writes: list[Tensor],
    ) -> int:
        return costs.number_call(name, cost() if cost else costs.one_pass(reads, writes))

    # Memory

    def record_stream(self, device: int, stream: int, address: int) -> None:
        BRIDGE.session().allocator.record_stream(address, device, _stream(device, stream).handle)

    def memory_info(self, device: int) -> tuple[int, int]:
        card_reads.note(card_reads.Fact.MEMORY)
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

    def need_blas_workspace(self, handle: int, device: int, lt: bool) -> int:
        return BRIDGE.blas_workspaces.need(handle, BRIDGE.session().current_stream(device), lt)

    def allocate_workspace(self, number: int) -> None:
        WORKSPACES[number].allocate()

    # Operators

    def make_target(self, flags: native.Flags) -> Target:
        return Target(BRIDGE.card, BRIDGE.profile, flags)

    def choose_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        dropout: float,
        causal: bool,
        grouped: bool,
    ) -> int:
        return choice.choose(choice.Call.of(query, key, value, mask, dropout, causal, grouped))

    def raise_as_cuda(self, name: str, message: str) -> None:
        failures.raise_as_cuda(self._registry, name, message)

    def fail_on_null_pointer(self) -> None:
        raise DriverError(Status.ILLEGAL_ADDRESS, "A kernel was given a tensor with no memory.")

    def note_caveat(self, text: str) -> None:
        caveat(text)


def _with_statistics(device: int) -> CachingAllocator:
    if not RUNTIME.initialized:
        raise RuntimeError("Invalid device argument ")
    BRIDGE.session().with_statistics(device)
    return BRIDGE.session().allocator

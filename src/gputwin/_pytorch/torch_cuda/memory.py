"""The allocator's statistics, settings and pools."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from gputwin._pytorch.backend import Backend
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat, unsupported
from gputwin._pytorch.patcher import Patcher
from gputwin._runtime import card_reads
from gputwin._runtime.allocator.blocks import PoolId
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.graphs import new_pool_id
from gputwin._runtime.runtime import RUNTIME
from gputwin.cuda import memory


class _MemPool:
    allocator = allocator_device = None  # Only a pool with a custom allocator has these.
    _id: PoolId | None = None

    def __init__(self, allocator: object, by_user: bool, use_on_oom: bool, no_split: bool) -> None:
        if allocator is not None:
            unsupported("custom CUDA allocators")()
        self._device, session = torch.cuda.current_device(), BRIDGE.session()
        self._allocator, self._runtime = session.allocator, RUNTIME
        self._id = new_pool_id()
        self._allocator.create_pool(self._device, self._id, use_on_oom, no_split)

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._id and not exiting() and self._runtime.initialized:
            self._allocator.release_pool(self._device, self._id, empty=True)

    @property
    def id(self) -> PoolId:
        assert self._id
        return self._id

    def use_count(self) -> int:
        return self._allocator.pool_users(self._device, self.id)


def apply(patcher: Patcher, backend: Backend) -> None:
    patcher.provide_functions(
        emptyCache=backend.empty_cache,
        memoryStats=memory.memory_stats_as_nested_dict,
        resetPeakMemoryStats=backend.reset_peaks,
        resetAccumulatedMemoryStats=backend.reset_accumulated,
        hostMemoryStats=memory.host_memory_stats_as_nested_dict,
        resetPeakHostMemoryStats=backend.reset_pinned_peaks,
        resetAccumulatedHostMemoryStats=backend.reset_pinned_accumulated,
        setMemoryFraction=_set_memory_fraction,
        getMemoryFraction=memory.get_per_process_memory_fraction,
        memorySnapshot=_snapshot,
        record_memory_history=_record_history,
        record_memory_history_legacy=_record_history_legacy,
        isHistoryEnabled=lambda: RUNTIME.initialized and _allocator().history.enabled,
        memoryMetadataSupported=lambda: True,
        getMemoryMetadata=lambda: _allocator().history.metadata,
        setMemoryMetadata=lambda text: setattr(_allocator().history, "metadata", str(text)),
        attach_out_of_memory_observer=lambda observer: BRIDGE.out_of_memory_observers.append(
            observer
        ),
        cudaCachingAllocator_enable=lambda on: (
            None if on else unsupported("turning the cache off")()
        ),
        getAllocatorBackend=lambda: "native",
        cudaCachingAllocator_is_enabled=lambda: True,
        cudaCachingAllocator_raw_alloc=lambda size, stream: memory.caching_allocator_alloc(
            size, None, stream
        ),
        cudaCachingAllocator_raw_delete=memory.caching_allocator_delete,
        beginAllocateToPool=lambda device, id: _allocator().begin_pool(device, id, lambda _: True),
        beginAllocateCurrentThreadToPool=_begin_thread_to_pool,
        beginAllocateCurrentStreamToPool=_begin_stream_to_pool,
        endAllocateToPool=lambda device, id: _allocator().end_pool(device, id),
        releasePool=lambda device, id: _allocator().release_pool(device, id),
    )
    patcher.provide(
        _MemPool=_MemPool,
        _host_emptyCache=backend.empty_pinned_cache,
        _accelerator_getDeviceStats=lambda device: memory.memory_stats_as_nested_dict(device),
        _accelerator_setAllocatorSettings=RUNTIME.configure_allocator,
        _accelerator_getAllocatorSettings=lambda: RUNTIME.settings.text,
    )
    patcher.rebase(torch.cuda.memory, "MemPool", _MemPool)


def _allocator() -> CachingAllocator:
    return BRIDGE.session().allocator


def _begin_thread_to_pool(device: int, id: PoolId) -> None:
    thread = threading.get_ident()
    _allocator().begin_pool(device, id, lambda stream: threading.get_ident() == thread)


def _begin_stream_to_pool(device: int, id: PoolId) -> None:
    handle = BRIDGE.session().current_stream(device).handle
    _allocator().begin_pool(device, id, lambda stream: stream == handle)


def _record_history(
    enabled: str | None,
    context: str | None,
    stacks: str,
    length: int,
    clear: bool,
    _compile: bool,
    _annotations: bool,
    skipped: list[str] | None = None,
    *later_options: bool,
) -> None:
    torch.cuda._lazy_init()
    memory._record_memory_history(
        enabled, context, stacks, length, None, clear, skip_actions=skipped
    )
    if enabled:
        caveat("Memory history has Python stacks of allocations, but none of C++ or of frees")


def _record_history_legacy(
    enabled: bool, record_context: bool, length: int, trace_context: bool, _cpp: bool, *rest: Any
) -> None:
    context = "alloc" if trace_context else "state" if record_context else None
    _record_history("all" if enabled else None, context, "python", length, *rest)


def _set_memory_fraction(share: float, device: int) -> None:
    card_reads.note(card_reads.Fact.MEMORY)
    BRIDGE.session().set_memory_fraction(device, share)


def _snapshot(choice: tuple[int, ...] | None) -> dict[str, Any]:
    """`choice` is a pool's id, which `memory_snapshot` gives when it wants segments only."""
    if not RUNTIME.initialized:
        return {"segments": [], "device_traces": []}
    if choice is None:
        return memory._snapshot()
    segments = memory.memory_snapshot()
    return {"segments": [s for s in segments if choice[:2] in ((0, 0), s["segment_pool_id"])]}

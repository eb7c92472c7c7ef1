"""The `Driver` protocol on the CUDA driver API."""

import contextlib
import ctypes
import functools
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from cuda.bindings import driver as cu

from gputwin._drivers import visibility
from gputwin._drivers.nvidia import blas, management
from gputwin._drivers.nvidia.calls import Contexts, call
from gputwin._drivers.protocol import CaptureMode, DeviceProperties, DriverError, Status
from gputwin._system import SetupError

_ATTRIBUTES = {
    "major": "COMPUTE_CAPABILITY_MAJOR",
    "minor": "COMPUTE_CAPABILITY_MINOR",
    "multi_processor_count": "MULTIPROCESSOR_COUNT",
    "pci_bus_id": "PCI_BUS_ID",
    "pci_device_id": "PCI_DEVICE_ID",
    "pci_domain_id": "PCI_DOMAIN_ID",
    "L2_cache_size": "L2_CACHE_SIZE",
    "clock_rate": "CLOCK_RATE",
    "memory_clock_rate": "MEMORY_CLOCK_RATE",
    "memory_bus_width": "GLOBAL_MEMORY_BUS_WIDTH",
    "max_threads_per_block": "MAX_THREADS_PER_BLOCK",
    "max_threads_per_multi_processor": "MAX_THREADS_PER_MULTIPROCESSOR",
    "regs_per_multiprocessor": "MAX_REGISTERS_PER_MULTIPROCESSOR",
    "shared_memory_per_block": "MAX_SHARED_MEMORY_PER_BLOCK",
    "shared_memory_per_block_optin": "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "shared_memory_per_multiprocessor": "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR",
    "warp_size": "WARP_SIZE",
    "is_integrated": "INTEGRATED",
    "is_multi_gpu_board": "MULTI_GPU_BOARD",
}
_FILLS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}


class NvidiaDriver:
    name = "nvidia"

    def __init__(self) -> None:
        self._count: int | None = None
        self._contexts = Contexts()
        self._call = self._contexts.call
        self._properties: dict[int, DeviceProperties] = {}
        self._spinners: dict[int, Any] = {}
        self._pages: dict[int, tuple[int, int]] = {}  # Device and size, by address.
        self._peers: set[tuple[int, int]] = set()  # The first device may access the second.

    # Devices

    def init(self) -> None:
        try:
            call(cu.cuInit, 0)
            self._count = call(cu.cuDeviceGetCount)
        except DriverError as error:
            if error.error_code != Status.NO_DEVICE:
                cause = " ".join(str(error).split())
                raise SetupError(
                    f"NVIDIA's driver is installed but does not start ({cause})"
                    ": repair it, or set GPUTWIN_DRIVER=virtual"
                ) from error
            self._count = 0

    def device_count(self) -> int:
        setting = os.environ.get("CUDA_VISIBLE_DEVICES")
        if self._count is None and "MIG-" not in (setting or ""):
            try:  # NVML can count without spoiling a later fork.
                return len(visibility.visible(setting, management.uuids()))
            except SetupError:
                pass
        if self._count is None:
            self.init()
        return self._count or 0

    def properties(self, device: int) -> DeviceProperties:
        if device not in self._properties:
            handle, kinds = call(cu.cuDeviceGet, device), cu.CUdevice_attribute
            self._properties[device] = DeviceProperties(
                name=call(cu.cuDeviceGetName, 256, handle).partition(b"\0")[0].decode(),
                total_memory=call(cu.cuDeviceTotalMem, handle),
                uuid=str(uuid.UUID(bytes=call(cu.cuDeviceGetUuid, handle).bytes)),
                **{
                    field: call(
                        cu.cuDeviceGetAttribute,
                        getattr(kinds, f"CU_DEVICE_ATTRIBUTE_{name}"),
                        handle,
                    )
                    for field, name in _ATTRIBUTES.items()
                },
            )
        return self._properties[device]

    def has_context(self, device: int) -> bool:
        return bool(call(cu.cuDevicePrimaryCtxGetState, call(cu.cuDeviceGet, device))[1])

    def can_access_peer(self, device: int, peer: int) -> bool:
        handles = call(cu.cuDeviceGet, device), call(cu.cuDeviceGet, peer)
        return device != peer and bool(call(cu.cuDeviceCanAccessPeer, *handles))

    def enable_peer_access(self, device: int, peer: int) -> None:
        if (device, peer) in self._peers:
            return
        try:
            self._call(device, cu.cuCtxEnablePeerAccess, self._contexts[peer], 0)
        except DriverError as error:
            if error.error_code != Status.PEER_ACCESS_ALREADY_ENABLED:  # By another library.
                raise
        self._peers.add((device, peer))
        for address, (owner, size) in list(self._pages.items()):
            if owner == peer:  # That call does not cover mapped memory.
                self._grant(owner, address, size)

    def synchronize(self, device: int) -> None:
        self._call(device, cu.cuCtxSynchronize)

    def process_memory(self, device: int) -> dict[int, int]:
        return management.process_memory(self.properties(device).uuid)

    def utilization(self, device: int) -> tuple[int, int]:
        return management.utilization(self.properties(device).uuid)

    def set_profiling(self, device: int, on: bool) -> None:
        self._call(device, cu.cuProfilerStart if on else cu.cuProfilerStop)

    def blas_create(self, device: int) -> int:
        return int(self._contexts.within(device, blas.create))

    def blas_set_stream(self, device: int, handle: int, stream: int) -> None:
        self._contexts.within(device, functools.partial(blas.set_stream, handle, stream))

    # Memory

    def mem_info(self, device: int) -> tuple[int, int]:
        free, total = self._call(device, cu.cuMemGetInfo)
        return free, total

    def mem_alloc(self, device: int, size: int) -> int:
        with self._relaxed(device):
            return int(self._call(device, cu.cuMemAlloc, size))

    def mem_free(self, device: int, address: int) -> None:
        self.synchronize(device)  # cuMemFree "may" wait, and the allocator counts on it.
        self._call(device, cu.cuMemFree, address)

    def address_reserve(self, device: int, size: int) -> int:
        return int(self._call(device, cu.cuMemAddressReserve, size, 0, 0, 0))

    def address_free(self, device: int, address: int, size: int) -> None:
        self._call(device, cu.cuMemAddressFree, address, size)

    def mem_map(self, device: int, address: int, size: int) -> None:
        kind = cu.CUmemAllocationProp()
        kind.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        _locate(kind.location, device)
        memory = self._call(device, cu.cuMemCreate, size, kind, 0)
        try:
            self._call(device, cu.cuMemMap, address, size, 0, memory, 0)
        finally:  # The mapping keeps the memory, which then goes when it is unmapped.
            self._call(device, cu.cuMemRelease, memory)
        self._pages[address] = device, size
        try:
            self._grant(device, address, size)
        except DriverError:
            self.mem_unmap(device, address, size)
            raise

    def mem_unmap(self, device: int, address: int, size: int) -> None:
        self._call(device, cu.cuMemUnmap, address, size)
        del self._pages[address]

    def host_alloc(self, device: int, size: int) -> int:
        with self._relaxed(device):
            return int(self._call(device, cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE))

    def host_free(self, device: int, address: int) -> None:
        self._call(device, cu.cuMemFreeHost, address)

    def host_register(self, device: int, address: int, size: int) -> None:
        self._call(device, cu.cuMemHostRegister, address, size, cu.CU_MEMHOSTREGISTER_PORTABLE)

    def host_unregister(self, device: int, address: int) -> None:
        self._call(device, cu.cuMemHostUnregister, address)

    def is_pinned(self, address: int) -> bool:
        return self._describe(address)[0] == int(cu.CUmemorytype.CU_MEMORYTYPE_HOST)

    def pointer_device(self, address: int) -> int | None:
        kind, device = self._describe(address)
        return device if kind == int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE) else None

    def copy(self, device: int, target: int, source: int, size: int, stream: int) -> None:
        self._call(device, cu.cuMemcpyAsync, target, source, size, stream)

    def copy_peer(
        self, device: int, target: int, peer: int, source: int, size: int, stream: int
    ) -> None:
        ends = target, self._contexts[peer], source, self._contexts[device]
        self._call(device, cu.cuMemcpyPeerAsync, *ends, size, stream)

    def fill(self, device: int, address: int, pattern: bytes, count: int, stream: int) -> None:
        value = int.from_bytes(pattern, "little")
        self._call(device, _FILLS[len(pattern)], address, value, count, stream)

    # Streams and events

    def priority_range(self, device: int) -> tuple[int, int]:
        least, greatest = self._call(device, cu.cuCtxGetStreamPriorityRange)
        return least, greatest

    def stream_create(self, device: int, priority: int, blocking: bool = False) -> int:
        flags = 0 if blocking else int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(self._call(device, cu.cuStreamCreateWithPriority, flags, priority))

    def stream_destroy(self, device: int, stream: int) -> None:
        self._call(device, cu.cuStreamDestroy, stream)

    def stream_priority(self, device: int, stream: int) -> int:
        return int(self._call(device, cu.cuStreamGetPriority, stream))

    def stream_query(self, device: int, stream: int) -> bool:
        return self._is_ready(device, cu.cuStreamQuery, stream)

    def stream_synchronize(self, device: int, stream: int) -> None:
        self._call(device, cu.cuStreamSynchronize, stream)

    def stream_wait_event(self, device: int, stream: int, event: int) -> None:
        self._call(device, cu.cuStreamWaitEvent, stream, event, 0)

    def sleep(self, device: int, stream: int, cycles: int) -> None:
        if device not in self._spinners:
            code = Path(__file__).with_name("spin.ptx").read_bytes() + b"\0"
            with self._relaxed(device):
                module = self._call(device, cu.cuModuleLoadData, code)
            self._spinners[device] = self._call(device, cu.cuModuleGetFunction, module, b"spin")
        one_thread, parameters = (1, 1, 1, 1, 1, 1, 0), ((max(cycles, 0),), (ctypes.c_uint64,))
        self._call(
            device, cu.cuLaunchKernel, self._spinners[device], *one_thread, stream, parameters, 0
        )

    def launch(self, device: int, stream: int, kernel: Callable[[], object]) -> None:
        raise NotImplementedError("a Python function can be launched on the virtual driver only")

    def event_create(self, device: int, timing: bool, blocking: bool, shared: bool = False) -> int:
        flags = 0 if timing else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        flags |= int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC) if blocking else 0
        flags |= int(cu.CUevent_flags.CU_EVENT_INTERPROCESS) if shared else 0
        return int(self._call(device, cu.cuEventCreate, flags))

    def event_destroy(self, device: int, event: int) -> None:
        self._call(device, cu.cuEventDestroy, event)

    def event_record(self, device: int, event: int, stream: int) -> None:
        self._call(device, cu.cuEventRecord, event, stream)

    def event_query(self, device: int, event: int) -> bool:
        return self._is_ready(device, cu.cuEventQuery, event)

    def event_synchronize(self, device: int, event: int) -> None:
        self._call(device, cu.cuEventSynchronize, event)

    def event_elapsed(self, device: int, start: int, end: int) -> float:
        return float(self._call(device, cu.cuEventElapsedTime, start, end))

    # Sharing

    def mem_export(self, device: int, address: int, size: int, mapped: bool) -> bytes:
        if mapped:
            raise DriverError(
                Status.NOT_SUPPORTED, "gputwin cannot share expandable segments on a real GPU."
            )
        return _bytes_of(self._call(device, cu.cuIpcGetMemHandle, address))

    def mem_open(self, device: int, handle: bytes) -> int:
        flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(
            self._call(device, cu.cuIpcOpenMemHandle, _filled(cu.CUipcMemHandle(), handle), flags)
        )

    def mem_close(self, device: int, address: int) -> None:
        self._call(device, cu.cuIpcCloseMemHandle, address)

    def event_export(self, device: int, event: int) -> bytes:
        return _bytes_of(self._call(device, cu.cuIpcGetEventHandle, event))

    def event_open(self, device: int, handle: bytes) -> int:
        return int(
            self._call(device, cu.cuIpcOpenEventHandle, _filled(cu.CUipcEventHandle(), handle))
        )

    # Graphs

    def capture_begin(self, device: int, stream: int, mode: CaptureMode) -> None:
        self._call(device, cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode(mode))

    def capture_id(self, device: int, stream: int) -> int:
        status, id, *_ = self._call(device, cu.cuStreamGetCaptureInfo, stream)
        return int(id) if int(status) else 0

    def capture_end(self, device: int, stream: int) -> tuple[int, bool]:
        graph = self._call(device, cu.cuStreamEndCapture, stream)
        try:
            _, count = self._call(device, cu.cuGraphGetNodes, graph)
            return int(self._call(device, cu.cuGraphInstantiate, graph, 0)), not count
        finally:
            self._call(device, cu.cuGraphDestroy, graph)

    def graph_launch(self, device: int, graph: int, stream: int) -> None:
        self._call(device, cu.cuGraphLaunch, graph, stream)

    def graph_destroy(self, device: int, graph: int) -> None:
        self._call(device, cu.cuGraphExecDestroy, graph)

    @contextlib.contextmanager
    def _relaxed(self, device: int) -> Iterator[None]:
        """Let this thread make a call that a capture would otherwise forbid."""
        exchange = cu.cuThreadExchangeStreamCaptureMode
        mode = self._call(device, exchange, cu.CUstreamCaptureMode(CaptureMode.RELAXED))
        try:
            yield
        finally:
            self._call(device, exchange, mode)

    def _is_ready(self, device: int, query: Callable[..., Any], handle: int) -> bool:
        try:
            self._call(device, query, handle)
        except DriverError as error:
            if error.error_code != Status.NOT_READY:
                raise
            return False
        return True

    def _grant(self, owner: int, address: int, size: int) -> None:
        grants = []
        for device in owner, *(user for user, peer in self._peers if peer == owner):
            grants.append(cu.CUmemAccessDesc())
            grants[-1].flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            _locate(grants[-1].location, device)
        self._call(owner, cu.cuMemSetAccess, address, size, grants, len(grants))

    def _describe(self, address: int) -> tuple[int, int]:
        """The plural call gives zeros for memory that CUDA does not know, where the other fails."""
        names = cu.CUpointer_attribute
        wanted = [names.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, names.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL]
        kind, device = call(cu.cuPointerGetAttributes, len(wanted), wanted, address)
        return int(kind), int(device)


def _bytes_of(handle: Any) -> bytes:
    return ctypes.string_at(handle.getPtr(), cu.CU_IPC_HANDLE_SIZE)


def _filled(handle: Any, data: bytes) -> Any:
    if len(data) != cu.CU_IPC_HANDLE_SIZE:
        raise DriverError(Status.INVALID_HANDLE)
    ctypes.memmove(handle.getPtr(), data, len(data))
    return handle


def _locate(location: Any, device: int) -> None:
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device

"""The process's one runtime: its driver, and all that comes to exist at initialisation."""

import itertools
import os
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from gputwin._drivers import choice
from gputwin._drivers.protocol import DeviceProperties, Driver, DriverError, Status
from gputwin._forkserver import hooks
from gputwin._runtime.allocator.behaviour import DEFAULT_BEHAVIOUR, Behaviour
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.allocator.ledger import DeviceLedger
from gputwin._runtime.allocator.settings import Settings
from gputwin._runtime.errors import DeferredCudaCallError
from gputwin._runtime.generators import Generator
from gputwin._runtime.graph_rng import SharedPairs
from gputwin._runtime.leaks import Leaks
from gputwin._runtime.monitor import Monitor
from gputwin._runtime.places import direct_caller, users_frames
from gputwin._runtime.profiler import Profiler
from gputwin._runtime.record import TIME_VARIABLE, GpuUse, Prediction, Record
from gputwin._runtime.reporter import Reporter
from gputwin._runtime.selection import Selection, ThreadSelection
from gputwin._runtime.sharing import Sharing
from gputwin._runtime.streams import Stream, Streams
from gputwin._runtime.tracing import Tracer

if TYPE_CHECKING:
    from gputwin._drivers.virtual.driver import VirtualDriver

BAD_FORK = (
    "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must "
    "use the 'spawn' start method"
)


class _StartError(RuntimeError):
    def __init__(self, error: DriverError) -> None:
        super().__init__(
            "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before "
            "calling NumCudaDevices() that might have already set an error? "
            f"Error {error.error_code}: {' '.join(str(error).removeprefix('CUDA error: ').split())}"
        )


class Session:
    """An initialised runtime."""

    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.driver = runtime.driver
        self.device_count = self.driver.device_count()
        if not self.device_count:
            raise RuntimeError("No CUDA GPUs are available")
        self.allocator = CachingAllocator(self.driver, runtime.settings, self._open_ledger)
        self.shared_rng_tensors = SharedPairs()
        virtual = self.driver.name == "virtual"
        reporter = Reporter(lambda: runtime.record, self.allocator.history.stacks)
        self.monitor = Monitor(self.allocator, reporter, runtime.tracer, virtual)
        self.leaks = Leaks(self.allocator, reporter) if virtual else None
        self.streams = Streams(self.driver, self.allocator, self.monitor, runtime.tracer)
        self.sharing = Sharing(self.streams, self.current_stream)
        self.sharing.on_open = lambda device: self.note_use(GpuUse.INTENDED, device)
        self.profiler = Profiler(self.driver, runtime.tracer)
        self.generators = tuple(Generator() for _ in range(self.device_count))
        self._blas_handles = threading.local()
        self.sync_debug_mode = 0
        self.peers: set[tuple[int, int]] = set()  # Devices, with one that each has access to.
        self._noted_uses: set[tuple[GpuUse, int]] = set()
        self._virtual = cast("VirtualDriver", self.driver) if virtual else None
        if self._virtual:
            self._virtual.on_context = lambda device: self.note_use(GpuUse.CONTEXT, device)
            if prediction := os.environ.get(TIME_VARIABLE):
                self._predict_time(self._virtual, prediction == Prediction.CLOCK)

    def note_use(self, use: GpuUse, device: int) -> None:
        """From the first use of each kind, the launcher tells whose GPU is whose."""
        if self._virtual and (use, device) not in self._noted_uses:
            self._noted_uses.add((use, device))
            place = self.monitor.reporter.place(self.allocator.history.stacks.current(), "")
            self._runtime.record.note_gpu_use(use, self._virtual.slot(device), place)

    def note_choice(self, device: int) -> None:
        """A line of the user's own that selects a device shows that they mean to use it."""
        if (GpuUse.INTENDED, device) not in self._noted_uses and users_frames([direct_caller()]):
            self.note_use(GpuUse.INTENDED, device)

    def checked(self, device: int) -> int:
        if not 0 <= device < self.device_count:
            raise DriverError(Status.INVALID_DEVICE)
        return device

    def with_statistics(self, device: int) -> int:
        if not 0 <= device < self.device_count:
            raise RuntimeError(f"Invalid device argument {device}: did you call init?")
        return device

    def properties(self, device: int) -> DeviceProperties:
        if not 0 <= device < self.device_count:
            raise AssertionError("Invalid device id")
        return self.driver.properties(device)

    def current_device(self) -> int:
        return self._runtime.selection.device()

    def set_device(self, device: int) -> None:
        self._runtime.selection.set_device(self.checked(device))

    def stream(self, device: int, id: int) -> Stream:
        if not 0 <= device < self.device_count:
            raise RuntimeError(
                f"Device index value {device} is out of index range [0, {self.device_count})"
            )
        return self.streams.get(device, id)

    def external_stream(self, device: int, handle: int) -> Stream:
        """The handle may be that of one of the runtime's own streams."""
        return self.streams.with_handle(self.stream(device, 0).device, handle)

    def current_stream(self, device: int) -> Stream:
        valid = self.stream(device, 0).device
        return self.stream(valid, self._runtime.selection.stream_id(valid))

    def set_stream(self, stream: Stream) -> None:
        """This selects the stream's device too."""
        self.set_device(stream.device)
        self._runtime.selection.set_stream_id(stream.device, stream.id)

    def blas_handle(self) -> int:
        """This thread's cuBLAS handle for its device, set to its stream."""
        device, handles = self.current_device(), vars(self._blas_handles)
        if (key := str(device)) not in handles:
            handles[key] = self.driver.blas_create(device)
        self.driver.blas_set_stream(device, handles[key], self.current_stream(device).handle)
        return int(handles[key])

    def set_memory_fraction(self, device: int, fraction: float) -> None:
        self.allocator.set_fraction(self._with_allocator(device), fraction)

    def memory_fraction(self, device: int) -> float:
        return self.allocator.fraction(self._with_allocator(device))

    def set_sync_debug_mode(self, mode: int) -> None:
        if mode not in (0, 1, 2):
            raise RuntimeError("invalid value of debug_mode, expected one of 0,1,2")
        self.sync_debug_mode = mode

    def wait_for(self, stream: Stream) -> None:
        """Make the host wait for a stream, unless the sync debug mode objects."""
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode == 1:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
        stream.synchronize()

    def _predict_time(self, driver: "VirtualDriver", has_clock: bool) -> None:
        from gputwin._runtime.predicted_trace import PredictedTrace
        from gputwin._runtime.reported_step import ReportedStep
        from gputwin._runtime.schedule import Schedule

        monitor, runtime = self.monitor, self._runtime
        step = ReportedStep(
            runtime.record.step_path(), lambda site: monitor.reporter.place(site, "")
        )
        schedule = monitor.schedule = Schedule(
            driver.machine.card, step, lambda: monitor.probe, monitor.here, has_clock
        )
        if has_clock:
            PredictedTrace(schedule, runtime.tracer, monitor.name_of)

    def _with_allocator(self, device: int) -> int:
        if not 0 <= device < self.device_count:
            raise RuntimeError(f"Allocator not initialized for device {device}: did you call init?")
        return device

    def _open_ledger(self, device: int) -> DeviceLedger:
        uuid = self.driver.properties(device).uuid
        return self._runtime.record.device(device, uuid, self.allocator.settings.text)


class Runtime:
    """Nothing here starts the driver before it must, since a fork after that cannot use it."""

    def __init__(self) -> None:
        self.selection: Selection = ThreadSelection()
        self.in_bad_fork = False
        self.pool_numbers = itertools.count(1)
        self.graph_numbers = itertools.count(1)
        self._tracer: Tracer | None = None
        self._driver: Driver | None = None
        self._driver_started = False
        self._session: Session | None = None
        self._ready = False
        self._record: Record | None = None
        self._settings: Settings | None = None
        self._behaviour = DEFAULT_BEHAVIOUR
        self._lock = threading.RLock()
        self._deferred: dict[object, tuple[Callable[[], object], str]] = {}

    @property
    def driver(self) -> Driver:
        with self._lock:
            if self._driver is None:
                self._driver = choice.choose_driver()
            return self._driver

    def use_driver(self, driver: Driver) -> Driver:
        """Take this driver unless another has been started. Returns the one in force."""
        with self._lock:
            if not self._driver_started:
                self._driver = driver
            return self.driver

    @property
    def record(self) -> Record:
        if self._record is None:
            self._record = Record()
        return self._record

    def restart_record(self) -> None:
        """Heed a change of the records' folder."""
        self._record = None

    @property
    def tracer(self) -> Tracer:
        if self._tracer is None:
            self._tracer = Tracer()
            if path := self.record.trace_path():
                self._tracer.write_to(path)
        return self._tracer

    @property
    def settings(self) -> Settings:
        """The allocator's. The environment is read at first use, so a program may still set it."""
        if self._settings is None:
            settings = Settings(self._behaviour)
            settings.read_environment()
            self._settings = self._noted(settings)
        return self._settings

    def use_allocator_behaviour(self, behaviour: Behaviour) -> None:
        """Imitate another release of PyTorch. Once the runtime has started, it is too late."""
        with self._lock:
            if self._session is None:
                self._behaviour = behaviour
                if self._settings is not None:
                    self._settings.behaviour = behaviour
            elif behaviour != self._behaviour:
                self.record.caveat(
                    "gputwin.cuda was used before torch was imported, so the allocator behaves as "
                    "in torch 2.14, and not as in the installed release"
                )

    def configure_allocator(self, text: str) -> None:
        self.settings.update(text)
        self._noted(self.settings)

    @property
    def initialized(self) -> bool:
        return self._ready and not self.in_bad_fork

    def start_driver(self) -> Driver:
        """As with `cudaGetDeviceCount`, this alone fixes the devices and spoils later forks."""
        with self._lock:
            if not self._driver_started:
                try:
                    self.driver.init()
                except DriverError as error:
                    raise _StartError(error) from None
                self._driver_started = True
            return self.driver

    def count_devices(self) -> int:
        """As `c10::cuda::device_count`, which warns where the driver does not start."""
        try:
            return self.start_driver().device_count()
        except _StartError as error:
            warnings.warn(f"CUDA initialization: {error}", stacklevel=3)
            return 0

    def session(self) -> Session:
        """Initialise, if that has not been done, and run the deferred calls."""
        session = self._session
        if session is not None and self._ready and not self.in_bad_fork:
            return session
        hooks.before_using_card()
        with self._lock:
            if self.in_bad_fork:
                raise RuntimeError(BAD_FORK)
            if self._session is None:
                self.start_driver()
                self._session = Session(self)
            while self._deferred:
                self._run_deferred(*self._deferred.pop(next(iter(self._deferred))))
            self._ready = True
            return self._session

    def lazy_call(self, call: Callable[[], object], replaces: str | None = None) -> None:
        """Call now, or at initialisation. Of calls that name one thing, only the last is kept."""
        import traceback

        with self._lock:
            if self.initialized:
                call()
                return
            self._deferred.pop(replaces, None)
            self._deferred[replaces or object()] = call, "".join(traceback.format_stack()[:-1])

    def _run_deferred(self, call: Callable[[], object], origin: str) -> None:
        later, self._deferred = self._deferred, {}  # The call may come back into `session`.
        try:
            call()
        except Exception as error:
            raise DeferredCudaCallError(
                f"CUDA call failed lazily at initialization with error: {error}\n\n"
                f"CUDA call was originally invoked at:\n\n{origin}"
            ) from error
        finally:
            self._deferred = later | self._deferred
            self._ready = False

    def _noted(self, settings: Settings) -> Settings:
        while settings.unmodelled:
            self.record.caveat(f"The allocator setting {settings.unmodelled.pop()} is ignored")
        return settings

    def _save_for_later_runs(self) -> Callable[[], None] | None:
        if not (copy_record := self.record.copier()):
            return None

        def restore() -> None:
            from gputwin._drivers.virtual.machine import Machine

            self.restart_record()
            copy_record(self.record)
            if self._driver:
                cast("VirtualDriver", self._driver).machine = Machine.from_environment()

        return restore

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._record = self._tracer = None
        self.in_bad_fork = self._driver_started


RUNTIME = Runtime()
os.register_at_fork(after_in_child=RUNTIME._after_fork)
hooks.savers.append(RUNTIME._save_for_later_runs)

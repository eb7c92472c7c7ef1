"""Capturing a stream's work into a graph with a memory pool of its own, and replaying it."""

import functools
import sys
import warnings
from collections.abc import Callable

from gputwin._drivers.protocol import CaptureMode
from gputwin._runtime.allocator.blocks import PoolId
from gputwin._runtime.graph_rng import RngTensors
from gputwin._runtime.runtime import RUNTIME, Session
from gputwin._runtime.streams import Capture, Stream

_MODES = {mode.name.lower(): mode for mode in CaptureMode}


def new_pool_id() -> PoolId:
    return 0, next(RUNTIME.pool_numbers)


class Graph:
    """The checks and their texts are those of PyTorch's `CUDAGraph`."""

    def __init__(self, num_rng_states: int = 8) -> None:
        self.capture: Capture | None = None
        self._num_rng_states = num_rng_states
        self._rng: RngTensors | None = None
        self.handle = 0
        self._stream: Stream | None = None
        self._pool: PoolId | None = None  # While it counts as a user of that.
        self._session: Session | None = None

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting() and not RUNTIME.in_bad_fork:
            self.reset()

    def begin(self, pool: PoolId | None, mode: str) -> None:
        if mode not in _MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {mode}"
            )
        if self.handle:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. To capture a new graph, "
                "create a new instance."
            )
        session = RUNTIME.session()
        stream, driver = session.current_stream(session.current_device()), session.driver
        if not stream.handle:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. (However, after capture, "
                "it's ok to replay them on the default stream.)"
            )
        pool = _checked(pool) or (next(RUNTIME.graph_numbers), 0)
        device, ids = stream.device, []
        rng = RngTensors(session.allocator, device)
        rng.before_begin(stream.handle, session.shared_rng_tensors, self._num_rng_states)
        session.allocator.begin_capture(
            device, pool, lambda to: driver.capture_id(device, to) in ids
        )
        try:
            driver.capture_begin(device, stream.handle, _MODES[mode])
        except BaseException:
            session.allocator.end_capture(device, pool)
            session.allocator.release_pool(device, pool)
            raise
        ids.append(driver.capture_id(device, stream.handle))
        self.reset()
        self._session, self._stream, self._pool, self.capture = session, stream, pool, Capture()
        self._rng, self.capture.on_random_draw = rng, rng.note_draw
        self.capture.join(stream)
        rng.after_begin()

    def end(self) -> None:
        session = RUNTIME.session()
        if session.current_stream(session.current_device()) is not self._stream or self.handle:
            raise RuntimeError("Capture must end on the same stream it began on.")
        if self._finish():
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be "
                "captured on wrong device or stream.",
                stacklevel=4,
            )

    def replay(self) -> None:
        if not (self.handle and self._stream and self.capture):
            raise RuntimeError("capture_end() must have been called before calling instantiate")
        session = RUNTIME.session()
        stream = session.current_stream(self._stream.device)
        for action in self.capture.before_replay:
            action()
        launch = functools.partial(session.driver.graph_launch, stream.device, self.handle)
        stream.launch("graph", "graph replay", launch, graph=self.capture.recording)

    def pool(self) -> PoolId:
        if not (self.handle and self._pool):
            raise RuntimeError("Called CUDAGraph::pool() without a preceding successful capture.")
        return self._pool

    def reset(self) -> None:
        session, stream, pool = self._session, self._stream, self._pool
        if not (session and stream and pool):
            return
        try:
            if self.capture and self.capture.streams:
                self._finish()
        finally:
            handle, self.handle = self.handle, 0
            self._stream = self._pool = self.capture = None
            if self._rng:
                self._rng.reset()
            if handle:
                session.driver.graph_destroy(stream.device, handle)
            session.allocator.release_pool(stream.device, pool)

    def _finish(self) -> bool:
        session, stream, pool, capture = self._session, self._stream, self._pool, self.capture
        assert session and stream and pool and capture
        session.allocator.settle()  # What was freed in the capture must be held as such.
        try:
            self.handle, empty = session.driver.capture_end(stream.device, stream.handle)
        finally:
            if capture.streams:
                capture.close()
                session.allocator.end_capture(stream.device, pool)
                if self._rng:
                    self._rng.end_capture()
        return empty


def _checked(pool: object) -> PoolId | None:
    match pool:
        case None | (0, 0):
            return None
        case (int(first), int(second)) if first >= 0 <= second:
            return first, second
    raise TypeError(f"{pool!r} is no pool: give a graph's pool() or a graph_pool_handle()")

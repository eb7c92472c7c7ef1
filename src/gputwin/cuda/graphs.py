"""Recording work once, and launching it again at little cost."""

from collections.abc import Callable
from typing import Any, ClassVar

from gputwin._runtime import graphs as _graphs
from gputwin._runtime.runtime import RUNTIME
from gputwin.cuda._devices import current_device, synchronize
from gputwin.cuda._streams import Stream, StreamContext, is_current_stream_capturing
from gputwin.cuda.memory import empty_cache

__all__ = [
    "CUDAGraph",
    "graph",
    "graph_pool_handle",
    "is_current_stream_capturing",
    "make_graphed_callables",
]


def graph_pool_handle() -> tuple[int, int]:
    """A new pool that several graphs can share, if they replay in the order of capture."""
    return _graphs.new_pool_id()


class CUDAGraph:
    """A graph replays on the addresses that it captured, so refill its inputs in place."""

    def __init__(self) -> None:
        self._graph = _graphs.Graph()

    def capture_begin(
        self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global"
    ) -> None:
        """Record the current stream's work, and that of streams which wait for it, from now on."""
        self._graph.begin(pool, capture_error_mode)

    def capture_end(self) -> None:
        self._graph.end()

    def replay(self) -> None:
        self._graph.replay()

    def reset(self) -> None:
        """Drop the graph, and let go of its pool."""
        self._graph.reset()

    def pool(self) -> tuple[int, int]:
        return self._graph.pool()


class graph:
    """Captures a `with` block on a side stream, after waiting and emptying the cache."""

    _default_streams: ClassVar[dict[int, Stream]] = {}

    def __init__(
        self,
        cuda_graph: CUDAGraph,
        pool: tuple[int, int] | None = None,
        stream: Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        self._options = pool, capture_error_mode
        self._graph = cuda_graph
        self._context = StreamContext(stream or self._default_stream())

    def __enter__(self) -> None:
        synchronize()
        empty_cache()
        self._context.__enter__()
        try:
            self._graph.capture_begin(*self._options)
        except BaseException:
            self._context.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._graph.capture_end()
        finally:
            self._context.__exit__()

    def _default_stream(self) -> Stream:
        known = self._default_streams.get(current_device())
        if known is None or known._stream.table is not RUNTIME.session().streams:
            known = self._default_streams[current_device()] = Stream()
        return known


def make_graphed_callables(
    callables: Callable[..., Any] | tuple[Callable[..., Any], ...],
    sample_args: tuple[Any, ...],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PyTorch's function of this name, which graphs modules' forward and backward passes."""
    from gputwin._pytorch import forwarding

    function = forwarding.lookup("graphs", "make_graphed_callables")
    return function(callables, sample_args, *args, **kwargs)

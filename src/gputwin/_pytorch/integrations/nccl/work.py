"""A collective that has been launched."""

from collections.abc import Callable

from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._runtime.runtime import RUNTIME
from gputwin._runtime.streams import Event, Stream


class Work:
    """As in PyTorch since 2.8, it keeps its tensors alive until it is waited for."""

    def __init__(self, stream: Stream, results: list[Tensor], held: list[Tensor]) -> None:
        self.stream = stream
        self.results = results
        self.held = held
        self.arrivals: list[Callable[[], object]] = []  # Each blocks until a message has come.
        self.blocks_host = False
        self._event = Event()
        self._event.record(stream)

    def __del__(self) -> None:
        """If nothing has waited for it, its tensors are not reused until the work has ended."""
        for tensor in self.held if RUNTIME and RUNTIME.initialized else ():
            address, stream = tensor.untyped_storage().data_ptr(), self.stream
            stream.table.allocator.record_stream(address, stream.device, stream.handle)

    def finish(self) -> tuple[int, int]:
        """Wait for the data to arrive, and return the device and stream that it is ready on."""
        while self.arrivals:
            self.arrivals.pop(0)()
        return self.stream.device, self.stream.id

    def wait(self) -> None:
        self.finish()
        current = BRIDGE.session().current_stream(self.stream.device)
        current.wait_event(self._event)
        self.held = []
        if self.blocks_host:
            current.synchronize()

    def is_completed(self) -> bool:
        self.finish()
        return self._event.query()

    def result(self) -> list[Tensor]:
        return self.results

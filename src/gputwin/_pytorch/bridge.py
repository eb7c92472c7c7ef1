"""What the parts of the bridge share: the compiled module, the card, and the runtime's session."""

import atexit
import functools
from collections.abc import Callable
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from gputwin._drivers.protocol import Driver, DriverError
from gputwin._drivers.virtual.machine import Card
from gputwin._pytorch import holders
from gputwin._runtime.errors import OutOfMemoryError
from gputwin._runtime.generators import state_address
from gputwin._runtime.runtime import RUNTIME, Session

P = ParamSpec("P")
T = TypeVar("T")


class Bridge:
    native: Any
    card: Card

    def __init__(self) -> None:
        self.out_of_memory_observers: list[Callable[..., object]] = []
        self._connected = False

    def open(self, native: Any, card: Card) -> None:
        self.native, self.card = native, card
        earlier, RUNTIME.selection = RUNTIME.selection, native
        if RUNTIME.initialized:  # `gputwin.cuda` came first.
            native.set_device(earlier.device())
            for device in range(self.session().device_count):
                native.set_stream_id(device, earlier.stream_id(device))

    def start_driver(self) -> Driver:
        self.native.note_driver_started()
        return RUNTIME.start_driver()

    def session(self) -> Session:
        session = RUNTIME.session()
        if not self._connected:
            self.start_driver()
            self.native.connect(session.allocator, list(map(state_address, session.generators)))
            session.allocator.fetch_freed = self.native.hand_over_freed
            session.monitor.connect(self.native)
            RUNTIME.tracer.on_change = self.native.set_tracing
            self.native.set_tracing(bool(RUNTIME.tracer.sinks))
            if session.leaks:
                holders.teach(session.leaks)
            atexit.register(self._quiesce, session)
            self._connected = True
        return session

    def _quiesce(self, session: Session) -> None:
        if RUNTIME.initialized and self.native.autograd_has_started():
            with torch._C._DisableTorchDispatch():
                for device in filter(session.driver.has_context, range(session.device_count)):
                    self.native.drain_autograd_thread(device)


BRIDGE = Bridge()


def caveat(text: str, unit: str = "") -> None:
    RUNTIME.record.caveat(text, unit)


def translate(error: BaseException) -> BaseException:
    """The runtime's error, as the type that PyTorch would raise."""
    translated: BaseException
    if isinstance(error, OutOfMemoryError):
        for observer in BRIDGE.out_of_memory_observers if error._facts else ():
            observer(*error._facts)
        translated = torch.OutOfMemoryError(str(error))
    elif isinstance(error, DriverError):
        translated = torch.AcceleratorError(str(error))
        translated.error_code = error.error_code  # type: ignore[attr-defined]
    else:
        return error
    return translated


def with_torch_errors(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def translating(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (OutOfMemoryError, DriverError) as error:
            raise translate(error) from None

    return translating


def unsupported(feature: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"gputwin does not support {feature} on its virtual GPUs")

    return refuse

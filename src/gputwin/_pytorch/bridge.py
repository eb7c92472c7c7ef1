"""The bridge's state in this process: its card, its profile, and its link to the runtime."""

import atexit
import os
from collections.abc import Callable

import torch

from gputwin._drivers.protocol import Driver
from gputwin._drivers.virtual.machine import Card
from gputwin._forkserver.hooks import before_using_card
from gputwin._pytorch import holders
from gputwin._pytorch.blas_workspaces import BlasWorkspaces
from gputwin._pytorch.compat import Profile, Toolkit
from gputwin._pytorch.native import bridge as native
from gputwin._runtime.generators import state_address
from gputwin._runtime.runtime import RUNTIME, Session


class Bridge:
    """There is one for each process, as there is one dispatcher. `open` gives it its card."""

    planned_card: Card  # Until `card` is read, a later run of `fit` may bring another.
    profile: Profile
    blas_workspaces: BlasWorkspaces

    def __init__(self) -> None:
        self.out_of_memory_observers: list[Callable[..., object]] = []
        self._card_actions: list[Callable[[], None]] = []
        self._connected = False
        self._attention_order_is_set = False

    @property
    def card(self) -> Card:
        before_using_card()
        return self.planned_card

    @property
    def toolkit(self) -> Toolkit:
        before_using_card()
        return self.planned_toolkit

    @property
    def planned_toolkit(self) -> Toolkit:
        return self.profile.toolkit.suited_to(self.planned_card.capability)

    def open(self, card: Card, profile: Profile) -> None:
        self.planned_card, self.profile = card, profile
        self.blas_workspaces = BlasWorkspaces(lambda: self.card, profile.blas)
        RUNTIME.use_allocator_behaviour(profile.allocator)
        earlier, RUNTIME.selection = RUNTIME.selection, native
        if RUNTIME.initialized:  # `gputwin.cuda` came first.
            native.set_device(earlier.device())
            for device in range(self.session().device_count):
                native.set_stream_id(device, earlier.stream_id(device))

    def for_each_card(self, action: Callable[[], None]) -> None:
        """Call it now, and again whenever the planned card changes."""
        self._card_actions.append(action)
        action()

    def change_card(self, card: Card) -> None:
        self.planned_card = card
        for action in self._card_actions:
            action()

    def start_driver(self) -> Driver:
        native.watch_for_forks()
        return RUNTIME.start_driver()

    def count_devices(self) -> int:
        native.watch_for_forks()
        return RUNTIME.count_devices()

    def session(self) -> Session:
        session = RUNTIME.session()
        if not self._connected:
            self.start_driver()
            native.connect(session.allocator, list(map(state_address, session.generators)))
            session.allocator.fetch_freed = native.flush_frees
            session.monitor.connect(native)
            RUNTIME.tracer.on_change = native.set_tracing
            native.set_tracing(RUNTIME.tracer.measures)
            if session.leaks:
                holders.connect(session.leaks)
            atexit.register(self._drain_autograd_threads, session)
            self._connected = True
        return session

    def set_default_attention_order(self) -> None:
        """PyTorch does this at its first choice, overwriting any priority that was set before."""
        if self._attention_order_is_set:
            return
        self._attention_order_is_set = True
        cudnn_first = self.card.capability[0] in self.profile.attention.cudnn_first_majors
        if cudnn_first and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
            names = (
                "CUDNN_ATTENTION",
                "FLASH_ATTENTION",
                "EFFICIENT_ATTENTION",
                "MATH",
                "OVERRIDEABLE",
            )
            torch._C._set_sdp_priority_order([int(getattr(torch._C._SDPBackend, n)) for n in names])

    def _drain_autograd_threads(self, session: Session) -> None:
        if RUNTIME.initialized and native.autograd_has_started():
            with torch._C._DisableTorchDispatch():
                for device in filter(session.driver.has_context, range(session.device_count)):
                    native.drain_autograd_thread(device)


BRIDGE = Bridge()

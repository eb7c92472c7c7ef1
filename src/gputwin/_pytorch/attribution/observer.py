"""What C++ tells of the program's progress, and when that calls for a census of its tensors.

A census labels blocks for their whole lives, so it need not be taken at the peak, only before they
are freed. It is taken while a model loads, at the next few changes of phase after the peak has
risen, at an out-of-memory error, and when a model or the program ends. Steady training takes none.
"""

import atexit
import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gputwin._pytorch.attribution import instances
from gputwin._pytorch.attribution.census import Census
from gputwin._pytorch.attribution.modules import CALL_CODE, Modules
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.rules.dtypes import dtype_name
from gputwin._pytorch.patcher import lookup
from gputwin._pytorch.steps import after_each_step
from gputwin._runtime.allocator.ledger import ALLOCATED
from gputwin._runtime.labels import Activity, BlockLabel, Role, TensorLabel
from gputwin._runtime.runtime import RUNTIME

_CENSUSES_AFTER_A_RISE = 5  # Enough for the rest of that step, and the next one's forward pass.
_NOTABLE_RISE = 1.01
# While a model loads, the rise of the peak that calls for a census, once so many modules have been
# looked at. A large model would otherwise be gone through for each of its weights.
_SETUP_RISES = (20_000, 2.0), (4_000, 1.1), (0, 1.0)


class Observer:
    """`native/python/attribution.h` has its proxy."""

    def __init__(self) -> None:
        self._modules = Modules(self._search_for_module, self._on_model_freed)
        self._all_modules, self._optimizers = instances.track(Module), instances.track(Optimizer)
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._step, self._most_steps = 1, 0
        self._step_has_ended = False
        self._tensors = 0
        self._set_frame_hook = lookup(torch._C._dynamo.eval_frame, "set_eval_frame")
        self._busy = threading.Lock()
        self._written: dict[int, BlockLabel] = {}  # At the last census, by serial number.
        self._due = 0  # Censuses.
        self._peak = self._notable_peak = self._setup_peak = self._small_rises = 0
        self._may_have_new_modules = True
        self._setup_visits = 0

    def connect(self) -> None:
        step = Optimizer.profile_hook_step(lambda: None).__code__
        native.observe_memory(self, CALL_CODE, step)
        after_each_step(self._after_step, even_if_traced=False)
        instances.on_new_parameter(lambda parameter: self._note_parameter(parameter))
        BRIDGE.out_of_memory_observers.append(lambda *facts: self._take_census())
        atexit.register(self._take_census_if_due)

    def number_module(self, module: Module) -> int:
        known = self._modules.count
        number = self._modules.number(module)
        if self._modules.count > known:
            self._take_census()
        return number

    def number_tensor(
        self, name: str | None, shape: list[int] | None, dtype: torch.dtype | None
    ) -> int:
        number = self._tensors = self._tensors + 1
        kind = dtype_name(dtype) if dtype else None
        sizes = None if shape is None else tuple(shape)
        RUNTIME.record.labels.add_tensor(number, TensorLabel(name or "aten::empty", sizes, kind))
        return number

    def name_operator(self, tensor: int, name: str) -> None:
        RUNTIME.record.labels.name_operator(tensor, name)

    def note_phase(self, phase: int) -> None:
        if phase != Activity.OPTIMIZER and self._step_has_ended:
            self._step, self._step_has_ended = self._most_steps + 1, False
        session = BRIDGE.session()
        session.allocator.mark_phase(phase, self._step)
        if phase == Activity.FORWARD and session.monitor.schedule:
            session.monitor.schedule.note_forward()
        self._take_census_if_due()

    def note_setup(self) -> None:
        """Memory is being allocated outside any phase, as when a model loads."""
        rise = next(rise for visits, rise in _SETUP_RISES if self._setup_visits >= visits)
        if (peak := RUNTIME.record.peak(ALLOCATED)) > self._setup_peak * rise:
            self._setup_peak = peak
            self._setup_visits += len(self._all_modules) + 1
            self._take_census()
        self._may_have_new_modules = True

    def _after_step(self, optimizer: Optimizer) -> None:
        if optimizer not in self._steps:
            self._optimizers[id(optimizer)], self._steps[optimizer] = optimizer, self._step - 1
            self._due = max(self._due, 1)
        self._steps[optimizer] += 1
        self._most_steps = max(self._most_steps, self._steps[optimizer])
        self._step_has_ended = True
        self._take_census_if_due()

    def _take_census_if_due(self) -> None:
        if self._is_due():
            self._due -= 1
            self._take_census()

    def _on_model_freed(self) -> None:
        frame_hook = self._set_frame_hook(None)  # A model may be freed inside a compiled function.
        try:
            self._take_census_if_due()
        finally:
            self._set_frame_hook(frame_hook)

    def _is_due(self) -> bool:
        if not RUNTIME.initialized:
            return False
        peak = RUNTIME.record.peak(ALLOCATED)
        if peak > self._notable_peak * _NOTABLE_RISE:
            self._notable_peak, self._small_rises, self._due = peak, 0, _CENSUSES_AFTER_A_RISE
        elif peak > self._peak:  # Keeping each step's loss raises it for ever, so look ever less.
            self._small_rises += 1
            if self._small_rises.bit_count() == 1:
                self._due = _CENSUSES_AFTER_A_RISE
        self._peak = peak
        return self._due > 0

    def _search_for_module(self, has_weights: bool) -> None:
        if has_weights or self._may_have_new_modules:
            self._take_census()

    def _take_census(self) -> None:
        if not RUNTIME.initialized or self._busy.locked():
            return
        with self._busy:
            try:
                self._modules.name_all(list(self._all_modules.values()))
                self._may_have_new_modules = False
                optimizers = list(self._optimizers.values())
                self._write(Census().take(self._modules.alive(), optimizers))
            except Exception as error:  # The program's own objects were read, and it must go on.
                caveat(
                    f"Looking for the program's parameters failed ({error!r}), so some may be "
                    "counted under another category or module. The totals are not affected"
                )

    def _note_parameter(self, parameter: Tensor) -> None:
        """It may never come to a module or an optimizer, where a census would find it."""
        address = native.block_address(parameter)
        if address and (block := BRIDGE.session().allocator.block_at(address)):
            RUNTIME.record.labels.add_blocks({block.serial: BlockLabel(Role.PARAMETER, [])})

    def _write(self, found: dict[int, BlockLabel]) -> None:
        allocator, written = BRIDGE.session().allocator, {}
        for address, label in found.items():
            if block := allocator.block_at(address):
                written[block.serial] = label
        changed = {n: label for n, label in written.items() if self._written.get(n) != label}
        self._written = written
        RUNTIME.record.labels.add_blocks(changed)

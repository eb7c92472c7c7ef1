"""What counts as one step of an optimizer."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gputwin._runtime.runtime import RUNTIME

_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_actions: list[Callable[[Any], None]] = []
_must_see_compiled: list[Callable[[Any], None]] = []
_unfinished: list[dict[Any, None]] = []  # For each open `as_one_step`, the optimizers that ran.


def after_each_step(action: Callable[[Any], None], *, even_if_traced: bool = True) -> None:
    """`action` gets the optimizer. Where Dynamo traces a step, calling it takes a graph break."""
    _register_hook()
    _actions.append(action)
    if even_if_traced:
        _must_see_compiled.append(action)


def steps_of(optimizer: Any) -> int:
    """How many it has made since the first call of `after_each_step`."""
    return _counts.get(optimizer, 0)


def tell_schedule() -> None:
    """The time that a report gives is that of one step."""

    def note_step(optimizer: Any) -> None:
        if RUNTIME.initialized and (schedule := RUNTIME.session().monitor.schedule):
            schedule.note_optimizer_step(steps_of(optimizer))

    after_each_step(note_step)


@contextlib.contextmanager
def as_one_step() -> Iterator[None]:
    """For a library that calls `step` once for each part of the parameters, as ZeRO does."""
    stepped: dict[Any, None] = {}
    _unfinished.append(stepped)
    try:
        yield
    finally:
        _unfinished.pop()
    for optimizer in stepped:
        _note_step(optimizer)


@functools.cache
def _register_hook() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    # A compiled optimizer's step would otherwise trace into the hook.
    note_step = torch._disable_dynamo(_note_step)

    def hook(optimizer: Any, *call: object) -> None:
        if _must_see_compiled or not torch.compiler.is_dynamo_compiling():
            note_step(optimizer)

    register_optimizer_step_post_hook(hook)


def _note_step(optimizer: Any) -> None:
    if _unfinished:
        _unfinished[-1][optimizer] = None
        return
    _counts[optimizer] = steps_of(optimizer) + 1
    for action in _actions:
        action(optimizer)

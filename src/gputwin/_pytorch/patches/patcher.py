"""Replacing an object of torch's, and the names that other modules have bound to it."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from gputwin._pytorch.bridge import with_torch_errors


class Patcher:
    def __init__(self) -> None:
        self.provided: set[str] = set()
        self._replaced: dict[int, tuple[object, object]] = {}

    def replace(self, owner: object, name: str, new: object) -> None:
        old = getattr(owner, name, None)
        if callable(old) or isinstance(old, types.ModuleType):
            self._replaced[id(old)] = old, new
        setattr(owner, name, new)

    def provide(self, **members: object) -> None:
        """Set names of `torch._C`."""
        self.provided.update(members)
        for name, member in members.items():
            self.replace(torch._C, name, member)

    def provide_functions(self, **functions: Callable[..., object]) -> None:
        """Set `torch._C._cuda_NAME` for each NAME."""
        self.provide(**{f"_cuda_{name}": with_torch_errors(f) for name, f in functions.items()})

    def rebase(self, module: types.ModuleType, name: str, base: type) -> Any:
        """Make one of torch's classes again on another base, whose layout may differ."""
        old = getattr(module, name)
        members = {k: v for k, v in vars(old).items() if k not in ("__dict__", "__weakref__")}
        new = type(name, (base,), members)
        for member in members.values():
            function = getattr(member, "__func__", None) or getattr(member, "fget", member)
            for cell in getattr(function, "__closure__", None) or ():
                if cell.cell_contents is old:  # This is how `super()` finds the class.
                    cell.cell_contents = new
        self.replace(module, name, new)
        return new

    def finish(self) -> None:
        for module in list(sys.modules.values()):
            # Lazy modules act on attribute access, so theirs is avoided.
            if issubclass(type(module), types.ModuleType):
                names = object.__getattribute__(module, "__dict__")
                if not self._replaced.keys().isdisjoint(map(id, list(names.values()))):
                    stale = {k: id(v) for k, v in names.items() if id(v) in self._replaced}
                    names.update({k: self._replaced[old][1] for k, old in stale.items()})


def module_of(name: str, **members: object) -> types.ModuleType:
    module = types.ModuleType(f"torch._C.{name}")
    vars(module).update(members)
    return module

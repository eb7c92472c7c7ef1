"""Changing torch and other libraries. A patch whose target is missing fails."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.compat import MismatchError
from gputwin._pytorch.errors import with_torch_errors
from gputwin._system import SetupError


def _full_name(owner: Any, name: str) -> str:
    if isinstance(owner, types.ModuleType):
        return f"{owner.__name__}.{name}"
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__qualname__}.{name}"


def _local_name(owner: object, name: str) -> str:
    """What the installed release calls an attribute. Raises if there is none."""
    full = _full_name(owner, name)
    local = BRIDGE.profile.renamed.get(full, name)
    if hasattr(owner, local):
        return local
    if full.startswith("torch."):
        raise MismatchError(f"it has no {full}, which gputwin patches")
    library = full.partition(".")[0]
    raise SetupError(f"gputwin does not work with this {library}, which has no {full} to patch")


def lookup(owner: object, name: str) -> Any:
    """A private attribute that a patch relies on."""
    return getattr(owner, _local_name(owner, name))


def override(owner: object, name: str, value: object, *, optional: bool = False) -> None:
    """Set an attribute that exists. If it does not, an `optional` patch does nothing."""
    if not optional or hasattr(owner, name):
        setattr(owner, _local_name(owner, name), value)


def wrap(owner: object, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator for a function's replacement, which gets the original as its first argument."""

    def replace(replacement: Callable[..., Any]) -> None:
        original = lookup(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        override(owner, name, wrapper)

    return replace


class Patcher:
    """For objects that other modules have imported by name. `finish` updates those modules."""

    def __init__(self) -> None:
        self.is_cuda_wheel = bool(torch._C._has_cuda)
        self.provided: set[str] = set()  # Names of `torch._C`.
        self.classes: list[type] = []  # These have copied such objects too.
        self._replaced: dict[int, tuple[object, object]] = {}

    def replace(self, owner: object, name: str, new: object) -> None:
        """Set a name, unless the profile says that this release lacks it."""
        if _full_name(owner, name) not in BRIDGE.profile.absent_names:
            self._set(owner, _local_name(owner, name), new)

    def add(self, owner: object, name: str, new: object) -> None:
        """Set a name that only the CUDA wheel has, so that it can be checked only there."""
        if _full_name(owner, name) not in BRIDGE.profile.absent_names:
            self._set(owner, _local_name(owner, name) if self.is_cuda_wheel else name, new)

    def provide(self, **members: object) -> None:
        """Add names to `torch._C`."""
        self.provided.update(members)
        for name, member in members.items():
            self.add(torch._C, name, member)

    def provide_functions(self, **functions: Callable[..., object]) -> None:
        """Add `torch._C._cuda_NAME` for each NAME."""
        self.provide(**{f"_cuda_{name}": with_torch_errors(f) for name, f in functions.items()})

    def rebase(self, module: types.ModuleType, name: str, base: type) -> Any:
        """Create one of torch's classes again on another base, whose C layout may differ."""
        old = lookup(module, name)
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
        for owner in self.classes:
            for name, member in list(vars(owner).items()):
                if pair := self._replaced.get(id(getattr(member, "__wrapped__", member))):
                    setattr(owner, name, staticmethod(pair[1]))  # type: ignore[arg-type]
        for module in list(sys.modules.values()):
            # A lazy module would load itself on any ordinary attribute access.
            if issubclass(type(module), types.ModuleType):
                names = object.__getattribute__(module, "__dict__")
                if not self._replaced.keys().isdisjoint(map(id, list(names.values()))):
                    stale = {k: id(v) for k, v in names.items() if id(v) in self._replaced}
                    names.update({k: self._replaced[old][1] for k, old in stale.items()})

    def _set(self, owner: object, name: str, new: object) -> None:
        old = getattr(owner, name, None)
        if callable(old) or isinstance(old, types.ModuleType):
            self._replaced[id(old)] = old, new
        setattr(owner, name, new)


def native_module(name: str, **members: object) -> types.ModuleType:
    module = types.ModuleType(f"torch._C.{name}")
    vars(module).update(members)
    return module

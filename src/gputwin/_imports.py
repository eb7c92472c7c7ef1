"""Acting on a module as soon as the program has imported it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher:
    """An import finder that finds nothing itself, and wraps the loader that another one finds."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._finish)  # type: ignore[assignment]
                return spec
        return None

    def _finish(self) -> None:
        sys.meta_path.remove(self)
        self._action()


class _Loader:
    def __init__(self, loader: Any, afterwards: Callable[[], None]) -> None:
        self._loader = loader
        self._afterwards = afterwards

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._afterwards()


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` now if the module has been imported, and otherwise once it has."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec and getattr(spec, "_initializing", False):  # It may be what is importing torch.
        _when_initialised(name, spec, action)
    elif name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _Watcher(name, action))


def _when_initialised(name: str, spec: ModuleSpec, action: Callable[[], None]) -> None:
    """importlib clears the spec's `_initializing` when the module has run, or has failed."""
    usual: Any = type(spec)

    def set_attribute(spec: ModuleSpec, attribute: str, value: object) -> None:
        usual.__setattr__(spec, attribute, value)
        if attribute == "_initializing" and not value:
            spec.__class__ = usual
            when_imported(name, action)

    spec.__class__ = type(usual.__name__, (usual,), {"__setattr__": set_attribute})

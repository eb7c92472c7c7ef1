"""Serving FlashAttention 2 from `integrations/flash_attn`: always its compiled module, and the
`flash_attn` package too if that is not installed.

Programs look for the package before they import torch, so this module stays light.
"""

import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gputwin._pytorch.flash_attn_stand_in import SWITCH, VERSION, stand_in_is_imported

_HOME, _PACKAGE, _COMPILED = (
    "gputwin._pytorch.integrations.flash_attn",
    "flash_attn",
    "flash_attn_2_cuda",
)
# The module of `_HOME` that has the contents of each.
_MODULES = {
    _PACKAGE: "interface",
    "flash_attn.flash_attn_interface": "interface",
    "flash_attn.bert_padding": "padding",
    "flash_attn.layers.rotary": "rotary",
    "flash_attn.ops.triton.rotary": "rotary",
    "flash_attn.losses.cross_entropy": "cross_entropy",
    "flash_attn.ops.triton.cross_entropy": "cross_entropy",
    _COMPILED: "extension",
}
_PACKAGES = (
    _PACKAGE,
    "flash_attn.layers",
    "flash_attn.losses",
    "flash_attn.ops",
    "flash_attn.ops.triton",
)
_FILES = {
    "METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\n"
    "Summary: gputwin's stand-in for FlashAttention\n",
    "top_level.txt": f"{_PACKAGE}\n",
}


class _Finder:
    """An import finder, its loader, and a finder of distributions for `importlib.metadata`."""

    is_stand_in = True

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == _COMPILED:
            served = self._is_installed() or self._stands_in()
        elif name == _PACKAGE:
            served = self._stands_in()
        elif name.startswith("flash_attn.") and stand_in_is_imported():
            if not (served := name in _MODULES or name in _PACKAGES):
                importlib.import_module(f"{_HOME}.caveats").note_missing(name)
        else:
            return None
        loader: Any = self
        return (
            ModuleSpec(name, loader, origin=__file__, is_package=name in _PACKAGES)
            if served
            else None
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        importlib.import_module("torch")  # That installs the bridge.
        name, members = module.__name__, vars(module)
        members["__file__"] = __file__
        if name in _MODULES:
            source = importlib.import_module(f"{_HOME}.{_MODULES[name]}")
            members |= {key: getattr(source, key) for key in source.__all__}
        if name == _PACKAGE:
            members["__version__"] = VERSION
            importlib.import_module("flash_attn.flash_attn_interface")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        """Only to those who ask about this Python's own path, which pip does not."""
        name, path = getattr(context, "name", None), getattr(context, "path", sys.path)
        wanted = name is None or name.lower().replace("-", "_") == _PACKAGE
        if wanted and path is sys.path and self._stands_in():
            yield _distribution()

    def _is_installed(self) -> bool:
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        return any(each.find_spec(_PACKAGE, None) for each in later if hasattr(each, "find_spec"))

    def _stands_in(self) -> bool:
        return os.environ.get(SWITCH) != "0" and not self._is_installed()


def _distribution() -> Any:
    import importlib.metadata
    import pathlib

    class Distribution(importlib.metadata.Distribution):
        def read_text(self, filename: str) -> str | None:
            return _FILES.get(filename)

        def locate_file(self, path: Any) -> Any:
            return pathlib.Path(__file__).parent / path

    return Distribution()


_FINDER = _Finder()


def install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)

"""Keeping a dry run's hands off the user's checkpoints.

What it saves goes to a folder that ends with the run, and it reads that back. A real checkpoint is
never written, replaced or removed.
"""

import builtins
import functools
import hashlib
import io
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from gputwin._imports import when_imported
from gputwin._pytorch.bridge import caveat
from gputwin._runtime.record import FOLDER_VARIABLE

_NAME = re.compile(
    r"\.(pth?|ckpt|bin|safetensors|distcp|metadata|pkl|pickle|np[yz]|gguf|onnx|model)(\W|_|$)"
)
_MAGIC = re.compile(rb"PK\x03\x04|\x80[\x02-\x05]|\x93NUMPY|.{5}\x00{3}\{", re.S)
_CACHES = re.compile(r"/\.cache/|/torchinductor_|^/(dev|proc|sys)/")
_open, _stat = builtins.open, os.stat


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)


class _Shadows:
    def __init__(self, folder: str) -> None:
        self._folder = folder

    def of(self, path: Any) -> str | None:
        """Where a file would be kept, unless it is a cache's or no path at all."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        roots = (
            self._folder,
            *filter(None, map(os.environ.get, ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"))),
        )
        if _CACHES.search(whole) or whole.startswith(roots):
            return None
        digest = hashlib.sha256(os.fsencode(whole)).hexdigest()[:32]
        return os.path.join(self._folder, f"saved-{digest}")

    def is_checkpoint(self, path: Any) -> bool:
        if not (shadow := self.of(path)):
            return False
        if _exists(shadow) or _NAME.search(os.path.basename(os.fsdecode(path))):
            return True
        try:
            if os.path.isfile(path):
                with _open(path, "rb") as file:
                    return bool(_MAGIC.match(file.read(9)))
        except OSError:
            pass
        return False

    def for_reading(self, path: Any) -> Any:
        shadow = self.of(path)
        return shadow if shadow and _exists(shadow) else path

    def for_writing(self, path: Any) -> Any:
        if shadow := self.of(path):
            caveat("A dry run leaves checkpoints as they are, so what it saved was dropped", "file")
        return shadow or path


def _wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The replacement gets the usual function first."""

    def replace(function: Callable[..., Any]) -> None:
        usual = getattr(owner, name)
        wrapper = functools.wraps(usual)(lambda *args, **kwargs: function(usual, *args, **kwargs))
        for capable in os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks:
            if usual in capable:
                capable.add(wrapper)
        setattr(owner, name, wrapper)

    return replace


def protect() -> None:
    shadows = _Shadows(os.environ[FOLDER_VARIABLE])
    _protect_files(shadows)

    @_wrap(torch.serialization, "save")
    def save(usual: Any, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        target = shadows.for_writing(f)
        if target is f:
            usual(obj, f, *args, **kwargs)
        else:
            with torch.serialization.skip_data():  # It leaves holes, which take no disk.
                usual(obj, target, *args, **kwargs)

    @_wrap(torch.serialization, "load")
    def load(usual: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return usual(shadows.for_reading(f), *args, **kwargs)

    @_wrap(torch.jit.ScriptModule, "save")
    def save_script(usual: Any, module: Any, f: Any, **kwargs: Any) -> None:
        usual(module, shadows.for_writing(f), **kwargs)

    torch.save, torch.load = torch.serialization.save, torch.serialization.load
    when_imported("safetensors.torch", lambda: _protect_safetensors(shadows))


def _protect_files(shadows: _Shadows) -> None:
    started, unlink = time.time(), os.unlink

    @_wrap(builtins, "open")
    def open_file(usual: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and "+" not in mode:
            file = shadows.for_reading(file)
        elif "b" in mode and not kwargs.get("opener") and shadows.is_checkpoint(file):
            source, file = shadows.for_reading(file), shadows.for_writing(file)
            if "w" not in mode and source != file and _exists(source):
                shutil.copyfile(source, file)
        return usual(file, mode, *args, **kwargs)

    io.open = builtins.open

    @_wrap(os, "stat")
    def stat(usual: Any, path: Any, **kwargs: Any) -> Any:
        try:
            return usual(path, **kwargs)
        except FileNotFoundError:
            return usual(shadows.for_reading(path), **kwargs)

    def move(usual: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = shadows.for_reading(src)
        if os.path.isdir(src):
            if not _holds_checkpoints(shadows, src):
                usual(src, dst, **kwargs)
        elif kwargs or not (shadows.is_checkpoint(src) or shadows.is_checkpoint(dst)):
            usual(src, dst, **kwargs)
        elif source is not src:
            shutil.move(source, shadows.for_writing(dst))
        elif shadows.of(dst):  # A real file stays where it is, unless it is the run's own draft.
            shutil.copyfile(src, shadows.for_writing(dst))
            if _stat(src).st_mtime >= started:
                unlink(src)
        else:
            usual(src, dst)

    def remove(usual: Any, path: Any, **kwargs: Any) -> None:
        if kwargs or not shadows.is_checkpoint(path) or shadows.for_reading(path) is not path:
            usual(path if kwargs else shadows.for_reading(path), **kwargs)
        else:
            _stat(path)  # It stays, but a missing one is still an error.

    for name in "rename", "replace":
        _wrap(os, name)(move)
    for name in "remove", "unlink":
        _wrap(os, name)(remove)

    @_wrap(shutil, "rmtree")
    def remove_tree(usual: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        if not _holds_checkpoints(shadows, path):
            usual(path, *args, **kwargs)


def _holds_checkpoints(shadows: _Shadows, folder: Any) -> bool:
    files = (os.path.join(root, name) for root, _, names in os.walk(folder) for name in names)
    return any(map(shadows.is_checkpoint, files))


def _protect_safetensors(shadows: _Shadows) -> None:
    module: Any = sys.modules["safetensors.torch"]
    names = {dtype: name for name, dtype in module._TYPES.items()}

    @_wrap(module, "save_file")
    def save_file(usual: Any, tensors: dict[str, Any], filename: Any, metadata: Any = None) -> None:
        header, end = {"__metadata__": metadata or {}}, 0
        for name, tensor in tensors.items():
            span = [end, end := end + tensor.nbytes]
            header[name] = {
                "dtype": names[tensor.dtype],
                "shape": tensor.shape,
                "data_offsets": span,
            }
        text = json.dumps(header).encode()
        with _open(shadows.for_writing(filename), "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + end)

    @_wrap(module, "load_file")
    def load_file(usual: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        return usual(shadows.for_reading(filename), *args, **kwargs)

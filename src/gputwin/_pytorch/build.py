"""Compiling the bridge against the installed torch, once for each build of it."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import torch

from gputwin import _system
from gputwin._pytorch import catalog
from gputwin._system import SetupError

_SOURCES = Path(__file__).with_name("native")
_MODULE = "gputwin_bridge"
_FLAGS = "-std=c++20", "-O2", "-DNDEBUG", "-fPIC", "-shared", "-fvisibility=hidden", "-w"
_SUPPORTED = "2.13", "2.14"
_INSTALL = "on Debian or Ubuntu, `apt install g++ python3-dev`"


def require_supported_torch() -> None:
    version = str(getattr(torch, "__version__", "of unknown version"))
    advice = "pip install 'torch>=2.13,<2.15'"
    if ".".join(version.split(".")[:2]) not in _SUPPORTED:
        needed = " or ".join(_SUPPORTED)
        raise SetupError(f"torch {version} is not supported: gputwin needs {needed} ({advice})")
    if torch.version.hip or torch._C._has_xpu:
        raise SetupError(f"torch {version} is not supported: gputwin needs a CPU or CUDA build")


def find_compiler() -> list[str]:
    if named := os.environ.get("CXX", "").strip():
        command = shlex.split(named)
        if not shutil.which(command[0]):
            raise SetupError(f"the C++ compiler that CXX names, {named!r}, was not found")
        return command
    for name in "g++", "c++", "clang++":
        if shutil.which(name):
            return [name]
    raise SetupError(
        f"no C++ compiler was found, and the PyTorch bridge needs one once: install one "
        f"({_INSTALL}), or name it in CXX"
    )


def folder() -> Path:
    """Where this torch's bridge is kept."""
    digest = hashlib.sha256()
    for source in [*sorted(_SOURCES.glob("*.[ch]*")), Path(catalog.__file__)]:
        digest.update(source.read_bytes())
    python = importlib.machinery.EXTENSION_SUFFIXES[0]
    digest.update(repr((_FLAGS, torch.version.git_version, python)).encode())
    return Path(_system.cache_folder(), f"torch-{torch.__version__}-{digest.hexdigest()[:16]}")


def load() -> tuple[ModuleType, list[catalog.Entry]]:
    """The compiled module and the list of CUDA's kernels."""
    require_supported_torch()
    cache = folder()
    with contextlib.suppress(OSError, ImportError, ValueError):
        return _read(cache)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _system.locked(cache / "lock"):
            with contextlib.suppress(OSError, ImportError, ValueError):
                return _read(cache)  # Another process built it while this one waited.
            _build(cache)
        return _read(cache)
    except OSError as error:
        raise SetupError(
            f"cannot keep the PyTorch bridge in {cache} ({error.strerror}): "
            "name a writable folder in GPUTWIN_CACHE_DIR"
        ) from error
    except ImportError as error:
        raise SetupError(f"the PyTorch bridge was compiled, but does not load: {error}") from error


def _read(cache: Path) -> tuple[ModuleType, list[catalog.Entry]]:
    manifest, library = json.loads((cache / "manifest.json").read_bytes()), cache / "bridge.so"
    if library.stat().st_size != manifest["size"]:  # Loading a cut-off library would crash.
        raise ValueError("the library is damaged")
    spec = importlib.util.spec_from_file_location(_MODULE, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, [catalog.Entry(*row) for row in manifest["kernels"]]


def _build(cache: Path) -> None:
    compiler, headers = find_compiler(), sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        raise SetupError(f"Python's C headers are not in {headers}: install them ({_INSTALL})")
    root, draft = Path(torch.__file__).parent, cache / "draft.so"
    command = [
        *(*compiler, *_FLAGS, f"-I{root / 'include'}", f"-I{headers}", _SOURCES / "bridge.cpp"),
        *(f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python", "-o", draft),
    ]
    with _progress(f"compiling the bridge for torch {torch.__version__}, on first use only"):
        done = subprocess.run(
            list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        if done.returncode or not draft.exists():
            (cache / "compiler.log").write_bytes(done.stdout + done.stderr)
            raise SetupError(
                f"{compiler[0]} could not compile the PyTorch bridge, which needs a C++20 compiler "
                f"and 2 GB of memory: its output is in {cache / 'compiler.log'}"
            )
        manifest = {"size": draft.stat().st_size, "kernels": catalog.read_installed()}
    draft.replace(cache / "bridge.so")
    _system.write_atomically(cache / "manifest.json", json.dumps(manifest).encode())


@contextlib.contextmanager
def _progress(task: str) -> Iterator[None]:
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, started = Console(stderr=True), time.monotonic()
    if not console.is_terminal:
        print(f"gputwin: {task} ...", file=sys.stderr, flush=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    quiet = not console.is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=quiet, redirect_stdout=False
    ) as bar:
        bar.add_task(f"gputwin: {task}", total=None)
        yield
    print(f"gputwin: compiled in {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)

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
from pathlib import Path
from typing import BinaryIO

import torch

from gputwin import _disk
from gputwin._pytorch import catalog, compat
from gputwin._pytorch.native.progress import Progress
from gputwin._system import SetupError

_SOURCES = Path(__file__).parent
_MODULE = f"{__package__}.bridge"
_FLAGS = (
    *("-std=c++20", "-O2", "-DNDEBUG", "-Wall", "-Wextra"),
    *("-fPIC", "-fno-plt", "-fvisibility=hidden"),
    # These save time: the first spares the compiler some 1,500 of PyTorch's headers.
    *("-DAT_PER_OPERATOR_HEADERS", "-fno-inline-functions"),
)
_INSTALL = "on Debian or Ubuntu, `apt install g++ python3-dev`"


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
    for source in [*sorted(_SOURCES.rglob("*.h")), _SOURCES / "bridge.cpp", Path(catalog.__file__)]:
        digest.update(source.read_bytes())
    python = importlib.machinery.EXTENSION_SUFFIXES[0]
    digest.update(repr((_FLAGS, compat.build_id(), python)).encode())
    return Path(_disk.cache_folder(), f"torch-{compat.version()}-{digest.hexdigest()[:16]}")


def load() -> list[catalog.Entry]:
    """Make the compiled module importable, and return the list of CUDA's kernels."""
    cache = folder()
    with contextlib.suppress(OSError, ImportError, ValueError):
        return _read(cache)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with _disk.locked(cache / "lock"):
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
        raise _failure(f"the PyTorch bridge was compiled, but does not load: {error}") from error


def _failure(reason: str) -> SetupError:
    return compat.MismatchError(reason) if compat.is_newer_than_known() else SetupError(reason)


def _read(cache: Path) -> list[catalog.Entry]:
    manifest, library = json.loads((cache / "manifest.json").read_bytes()), cache / "bridge.so"
    if library.stat().st_size != manifest["size"]:  # Loading a cut-off library would crash.
        raise ValueError("the library is damaged")
    if _MODULE not in sys.modules:
        spec = importlib.util.spec_from_file_location(_MODULE, library)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[_MODULE] = module
    return [catalog.Entry(*row) for row in manifest["kernels"]]


def _build(cache: Path) -> None:
    compiler, headers = find_compiler(), sysconfig.get_path("include")
    if not Path(headers, "Python.h").exists():
        raise SetupError(f"Python's C headers are not in {headers}: install them ({_INSTALL})")
    root, objects, draft = Path(torch.__file__).parent, cache / "bridge.o", cache / "draft.so"
    includes = "-isystem", root / "include", "-isystem", headers, "-iquote", _SOURCES
    libraries = f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"
    with (
        Progress(f"compiling the bridge for torch {compat.version()}", steps=2) as progress,
        open(cache / "compiler.log", "wb") as log,
    ):
        parallel = _parallel_flags(compiler, cache)
        command = [*compiler, *_FLAGS, *parallel]
        progress.begin_step("reading the sources" if parallel else "compiling")
        _run([*command, *includes, "-c", _SOURCES / "bridge.cpp", "-o", objects], log, progress)
        progress.begin_step(f"generating code on {_cores()} cores" if parallel else "linking")
        _run([*command, "-shared", objects, *libraries, "-o", draft], log, progress)
        manifest = {"size": draft.stat().st_size, "kernels": catalog.read_installed()}
    objects.unlink()
    draft.replace(cache / "bridge.so")
    _disk.write_atomically(cache / "manifest.json", json.dumps(manifest).encode())


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _parallel_flags(compiler: list[str], cache: Path) -> list[str]:
    """Half of the time goes to parsing PyTorch's headers, which further source files would repeat.

    The other half is code generation, which GCC's link-time optimiser can spread over the cores. It
    needs `make` for that, and a linker with its plugin.
    """
    if _cores() == 1 or not shutil.which("make"):
        return []
    flags, probe = [f"-flto={_cores()}"], cache / "probe.so"
    trial = [*compiler, *flags, "-shared", "-fPIC", "-x", "c++", os.devnull, "-o", str(probe)]
    failed = subprocess.run(trial, stdin=subprocess.DEVNULL, capture_output=True).returncode
    probe.unlink(missing_ok=True)
    return [] if failed else flags


def _run(command: list[str | Path], log: BinaryIO, progress: Progress) -> None:
    """The command's last word is the file that it writes."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(timeout=1)
                progress.tick()
        except BaseException:
            process.kill()
            raise
    if process.returncode or not Path(command[-1]).exists():
        raise _failure(
            f"{command[0]} could not compile the PyTorch bridge, which needs a C++20 compiler and "
            f"2 GB of memory: its output is in {log.name}"
        )

"""Compiling small C libraries on first use, and keeping them in gputwin's cache."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from gputwin import _system
from gputwin._system import SetupError


def digest(*texts: str) -> str:
    return hashlib.sha256(repr(texts).encode()).hexdigest()[:24]


def shared_library(folder: str, source: str, flags: Sequence[str], purpose: str) -> str:
    """The path of the library. `purpose` completes "a C compiler is needed for"."""
    name = digest(source, *flags, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION") or "")
    library = Path(_system.cache_folder(), folder, f"{name}.so")
    if library.exists():
        return str(library)
    found = filter(shutil.which, ("cc", "gcc", "clang"))
    compiler = shlex.split(os.environ.get("CC", "")) or [next(found, "cc")]
    draft = library.with_suffix(f".{os.urandom(4).hex()}.tmp")
    command = *compiler, "-fPIC", "-shared", "-pipe", "-xc", "-", "-xnone", *flags, "-o", str(draft)
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(command, input=source, capture_output=True, text=True, check=True)
        draft.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SetupError(
            f"a C compiler and a writable {library.parent} are needed for {purpose}, and "
            f"{compiler[0]} failed: {getattr(error, 'stderr', None) or error}"[:2000]
        ) from error
    return str(library)

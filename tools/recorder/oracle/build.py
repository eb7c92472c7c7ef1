"""Builds the stand-in driver against the CUDA headers that come with a torch wheel."""

import os
import subprocess
from pathlib import Path

from tools.recorder.target import RecorderError, Target

_SOURCES = Path(__file__).parent / "standin"
_FIND_PACKAGES = "import importlib.util as u; print(u.find_spec('torch').origin)"
# CUDA 13's, and CUDA 12's.
_HEADERS = "nvidia/cu13/include", "nvidia/cuda_runtime/include"
# The runtime's wheel may lack crt/host_defines.h, which Triton's copy of the headers has.
_MORE_HEADERS = "triton/backends/nvidia/include"


class NoCudaWheelError(RecorderError):
    pass


def oracle(python: str, folder: Path) -> Target:
    """A Python that has a CUDA wheel of torch, on a stand-in that is built in `folder`."""
    packages = _packages(python)
    headers = [packages / path for path in _HEADERS if (packages / path / "cuda.h").exists()]
    if not headers or not (packages / "torch/lib/libtorch_cuda.so").exists():
        raise NoCudaWheelError(f"the oracle needs a CUDA wheel of torch, and {python} has another")
    library = folder / "libcuda.so.1"
    command = [
        *(os.environ.get("CC", "gcc"), "-O2", "-Wall", "-Werror", "-D_GNU_SOURCE"),
        *("-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic"),
        *("-isystem", headers[0], "-idirafter", packages / _MORE_HEADERS),
        *(*sorted(_SOURCES.glob("*.c")), "-o", library, "-ldl", "-lpthread"),
    ]
    if subprocess.run(command).returncode:
        raise RecorderError(f"the stand-in driver does not compile against {headers[0]}")
    (folder / "libnvidia-ml.so.1").symlink_to(library.name)
    env = {
        "LD_PRELOAD": str(library),
        "LD_LIBRARY_PATH": str(folder),
        "OMP_NUM_THREADS": "1",
        "USE_PYTORCH_KERNEL_CACHE": "0",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "KINETO_LOG_LEVEL": "6",
        "PYTHONWARNINGS": "ignore",
    }
    return Target([python], env)


def _packages(python: str) -> Path:
    try:
        origin = subprocess.check_output([python, "-c", _FIND_PACKAGES], stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        raise RecorderError(f"{python} is not a Python that has torch") from None
    return Path(os.fsdecode(origin).strip()).parents[1]

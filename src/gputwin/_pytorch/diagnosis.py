"""The checks of `gputwin doctor`. Each describes what it found, or raises `SetupError`."""

from gputwin._pytorch import activation
from gputwin._system import SetupError


def torch_build() -> str:
    torch = activation.import_torch()
    from gputwin._pytorch import compat

    profile = compat.profile()
    wheel = f"{compat.version()}, the {'CUDA' if torch._C._has_cuda else 'CPU'} wheel"
    if compat.is_newer_than_known():
        return f"{wheel} (newer than this gputwin, which will imitate {profile})"
    return wheel


def compiler() -> str:
    from gputwin._pytorch.native import build

    try:
        return " ".join(build.find_compiler())
    except SetupError:
        if not (build.folder() / "manifest.json").exists():
            raise
        return "none, and none is needed until torch changes"


def bridge() -> str:
    from gputwin._pytorch.native import build

    activation.activate(None, None, None, None)
    return str(build.folder())


def cache_key() -> str:
    """It changes with gputwin, torch and Python, as the compiled bridge does."""
    torch_build()
    from gputwin._pytorch.native import build

    return build.folder().name


def training_step() -> str:
    import torch

    from gputwin._runtime.runtime import RUNTIME

    if not torch.cuda.is_available():
        raise SetupError("CUDA_VISIBLE_DEVICES hides every GPU")
    x = torch.full((2, 2), 3.0, device="cuda", requires_grad=True)
    (x @ x).sum().backward()
    RUNTIME.record.forget_caveats()
    if x.grad.tolist() != [[12.0, 12.0]] * 2:
        raise SetupError(f"a backward pass gave {x.grad.tolist()}, where each number should be 12")
    return f"{torch.cuda.get_device_name()} computes, forward and backward"

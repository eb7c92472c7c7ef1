"""The `torch.cuda` runtime as a library of its own, over real NVIDIA GPUs or virtual ones."""

from gputwin._system import SetupError

__all__ = ["SetupError", "__version__", "activate"]
__version__ = "0.1.0"


def activate(
    gpu: str | None = None,
    gpus: int | None = None,
    *,
    memory: int | str | None = None,
    overhead: int | str | None = None,
) -> None:
    """Give PyTorch in this process virtual GPUs, as `gputwin run` does.

    Call it before or after `import torch`, but before the first backward pass. The arguments are
    those of `gputwin run`. Calling it again is harmless unless it asks for other GPUs.

    Raises `ValueError` for a bad argument and `SetupError` when the GPUs cannot be provided.
    """
    from gputwin._pytorch import activation

    activation.activate(gpu, gpus, memory, overhead)


def load_ipython_extension(shell: object) -> None:
    """IPython calls this for `%load_ext gputwin`."""
    from gputwin import _notebook

    _notebook.load(shell)

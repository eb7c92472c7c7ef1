"""What CUDA refuses and the CPU accepts, with PyTorch's error types and texts."""

from gputwin._pytorch.refusals import determinism, limits, waits

__all__ = ["determinism", "limits", "waits"]

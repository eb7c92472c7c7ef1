"""`torch.cuda.amp`, which has no meaning without PyTorch. Using a name imports that."""

from typing import Any


def __getattr__(name: str) -> Any:
    from gputwin._pytorch import forwarding

    return forwarding.lookup("amp", name)

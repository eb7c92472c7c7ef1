"""The CUDA libraries that a program is told it has: those of the wheel that suits the card."""

from typing import NamedTuple

from gputwin._pytorch.bridge import BRIDGE


class Toolkit(NamedTuple):
    cuda: tuple[int, int]
    cudnn: tuple[int, int, int]
    architectures: tuple[int, ...]

    @property
    def cuda_number(self) -> int:
        return self.cuda[0] * 1000 + self.cuda[1] * 10

    @property
    def cudnn_number(self) -> int:
        return self.cudnn[0] * 10000 + self.cudnn[1] * 100 + self.cudnn[2]


def toolkit() -> Toolkit:
    if BRIDGE.card.capability < (7, 5):  # CUDA 13 and cuDNN 9.11 dropped these cards.
        return Toolkit((12, 6), (9, 10, 2), (50, 60, 70, 75, 80, 86, 90))
    return Toolkit((13, 0), (9, 24, 0), (75, 80, 86, 90, 100, 120))

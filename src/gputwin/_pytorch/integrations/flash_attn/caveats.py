"""A program that only probes for the package finds the stand-in, and the report must say so."""

import functools

import torch

from gputwin._pytorch.errors import caveat, users_place
from gputwin._pytorch.flash_attn_stand_in import SWITCH, VERSION, stand_in_is_imported


def note_use() -> None:
    if not torch.compiler.is_compiling():
        _note_first_use()


@functools.cache
def _note_first_use() -> None:
    if stand_in_is_imported():
        caveat(
            f"flash_attn is not installed, so from {users_place()} on gputwin stood in for its "
            f"release {VERSION}. Without the package the program fails, or takes another path that "
            f"may need more memory: {SWITCH}=0 shows which"
        )


def note_missing(module: str) -> None:
    if module != "flash_attn.cute":  # That is FlashAttention 4, which PyTorch itself looks for.
        caveat(
            f"At {users_place()}, the program looked for {module}, which gputwin's stand-in for "
            "flash_attn lacks. The package's own Python code can be installed without CUDA (see "
            f"docs/fine-tuning.md), and {SWITCH}=0 hides the stand-in"
        )

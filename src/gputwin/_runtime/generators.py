"""The state of a device's random numbers: a seed and an offset into its sequence, as in Philox."""

import array
import operator
import os
import struct

_STATE = struct.Struct("=QQ")


class Generator:
    """A device's random state."""

    __module__ = "gputwin.cuda"

    def __init__(self) -> None:
        # PyTorch's default generator for the device reads and writes these same two words.
        self._words = array.array("Q", (0, 0))
        self.seed()

    def manual_seed(self, seed: int) -> "Generator":
        seed = operator.index(seed)
        if not -(1 << 63) <= seed < 1 << 64:
            raise ValueError(f"a seed must fit in 64 bits, and {seed} does not")
        self._words[0], self._words[1] = seed % (1 << 64), 0
        return self

    def seed(self) -> int:
        """Take a seed from the operating system, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8)) >> 11).initial_seed()

    def initial_seed(self) -> int:
        return self._words[0]

    def get_offset(self) -> int:
        return self._words[1]

    def set_offset(self, offset: int) -> "Generator":
        if offset % 4:
            raise RuntimeError("offset must be a multiple of 4")
        self._words[1] = offset
        return self

    def get_state(self) -> bytes:
        """The same 16 bytes as PyTorch's state for a CUDA generator."""
        return self._words.tobytes()

    def set_state(self, state: bytes) -> "Generator":
        """Take a state from `get_state`, or the 8 bytes of a seed alone."""
        state = memoryview(state).tobytes()
        if len(state) not in (8, _STATE.size):
            raise RuntimeError("RNG state is wrong size")
        seed, offset = _STATE.unpack(state.ljust(_STATE.size, b"\0"))
        self.set_offset(offset)
        self._words[0] = seed
        return self


def state_address(generator: Generator) -> int:
    return generator._words.buffer_info()[0]

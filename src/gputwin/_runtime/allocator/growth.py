"""Noticing stacks that hold more blocks after each turn of a loop. Others judge what that means."""

import re
from typing import Final

from gputwin._runtime.allocator.blocks import Block
from gputwin._runtime.allocator.gate import GATE
from gputwin._runtime.allocator.stacks import Stack, caller_of_backward

RISES: Final = 16  # A stack is looked at after so many, and again after four times as many.
_NEVER: Final = -(1 << 60)
_CALL: Final = re.compile(r"torch/(nn/modules|optim|autograd)/")
_FOR_EACH_WEIGHT: Final = "_get_total_norm", "_init_sharded_param"  # PyTorch's clipping and FSDP2.
_SETS_UP: Final = "__init__", "_apply", "load_state_dict"


class Growth:
    """The layers of a model share a stack, so rises count once for each call from outside it."""

    def __init__(self) -> None:
        self.due: list[Stack] = []
        self._rising: list[Stack] = []
        self._calls: dict[str, int] = {}
        self._iteration = 0
        self._first_stack: Stack | None = None
        self._latest: Stack | None = None
        self._suspects: dict[int, tuple[memoryview, list[Stack]]] = {}

    def gain(self, stack: Stack) -> None:
        if stack.call < 0:
            self._classify(stack)
        first_stack = self._first_stack
        if first_stack is None or first_stack is stack or first_stack.call != stack.call:
            self._iteration, self._first_stack = self._iteration + 1, stack
        stack.live += 1
        if stack.live > stack.most_live:
            stack.most_live = stack.live
            if stack.iteration != self._iteration:
                stack.iteration = self._iteration
                stack.interleaved_rises += self._latest is not stack
                self._rise(stack)
        self._latest = stack

    def lose(self, block: Block, stack: Stack) -> None:
        stack.live -= 1
        if self._suspects and block.address in self._suspects:
            count, stacks = self._suspects.pop(block.address)
            if count[0] and caller_of_backward() is not None:  # So the graph had a use.
                count[0] = 0
                for innocent in stacks:
                    innocent.rises = _NEVER

    def suspect(self, addresses: list[int], count: memoryview, stacks: list[Stack]) -> None:
        """Withdraw a finding, by its count, if a backward pass frees one of these blocks."""
        for address in addresses:
            self._suspects[address] = count, stacks

    def _rise(self, stack: Stack) -> None:
        stack.rises += 1
        if stack.rises == RISES - 2:
            self._rising = [*self._rising[-1000:], stack]
        turns = stack.rises // RISES
        if stack.rises % RISES == 0 and turns in (1, 4, 16, 64, 256, 1024):
            # Its neighbours in the loop are about to follow, and one look serves them all.
            self.due = [other for other in self._rising if abs(other.rises - stack.rises) <= 2]
            for other in self.due:
                other.rises = stack.rises

    def _classify(self, stack: Stack) -> None:
        GATE.hold_signals()
        frames = stack.frames()
        inside = [n for n, frame in enumerate(frames) if _CALL.search(frame[0])]
        outer = repr(frames[inside[-1] + 1 :] if inside else frames)
        if len(self._calls) > 100_000:
            self._calls.clear()
        stack.call = self._calls.setdefault(outer, len(self._calls))
        sets_up = [frames[n][2] in _SETS_UP or "/optim/" in frames[n][0] for n in inside]
        if any(sets_up) or (frames and frames[0][2] in _FOR_EACH_WEIGHT):
            stack.rises = _NEVER

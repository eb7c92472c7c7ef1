"""Naming the lines at which skipped values reach the program, and ending the loops they steer."""

import dataclasses
from typing import Any

import torch

from gputwin._pytorch.dry_run import loops
from gputwin._pytorch.dry_run.stopping import Program
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.patcher import wrap
from gputwin._runtime.allocator.stacks import Stack
from gputwin._runtime.places import users_frames, users_line
from gputwin._runtime.record import Progress
from gputwin._runtime.runtime import RUNTIME

_MOST_LINES = 5  # For each kind of caveat. Further lines share one.
_NEAR = 4  # Frames between a router's choice and the `forward` that it serves.
_PASSES = 200  # A steered loop is ended after so many, or after _LAUNCHES kernels.
_LAUNCHES = 50_000
_MOST_INVERSIONS = 50  # At one place. If that has not ended the loop, nothing will.


@dataclasses.dataclass
class _Reads:
    """One call stack's reads of skipped values. A check for an endless loop resets the counts."""

    count: int
    launches_before: int
    inversions: int = 0


class Observer:
    """The compiled bridge calls the `note_` methods."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._reads: dict[Stack, _Reads] = {}
        self._named: dict[str, set[str]] = {}  # The lines that each kind of caveat has named.
        self._has_skipped_cpu_data = False
        self._spread: tuple[str, int] | None = None  # The last made-up routing: line and experts.
        self.note_launches = program.note_launches

    def connect(self) -> None:
        native.observe_dry_run(self)
        for name in "numpy", "tolist", "__dlpack__":
            wrap(torch.Tensor, name)(self._read_bytes)

    def note_download(self) -> None:
        self._name_line("reached the host")

    def note_dynamic_shape(self) -> None:
        self._name_line("decided a shape")
        self._note_routing()

    def note_spread(self, choices: int) -> None:
        """Outside a module's `forward`, this is more likely a prediction than routing, until it
        decides a shape or a count for each choice reaches the host.
        """
        frames = self._program.stack().frames()
        self._spread = users_line(frames), choices
        if any(function == "forward" for _, _, function in frames[:_NEAR]):
            self._note_routing()

    def _note_routing(self) -> None:
        if spread := self._spread:
            self._spread, (line, choices) = None, spread
            caveat(
                f"At {line}, skipped scores were replaced by an even spread over {choices} "
                "choices. If those are experts, a real run's peak is higher where one expert or "
                "rank gets more than its share of tokens, and lower if some experts get none"
            )

    def note_skipped_cpu_data(self) -> None:
        RUNTIME.record.note_time(Progress.REAL_UNTIL)
        if not self._has_skipped_cpu_data:
            self._has_skipped_cpu_data = True
            caveat(
                f"From {self._program.line()} on, large CPU tensors were not always filled or "
                "copied. That does not matter for weights, but data computed from them is wrong"
            )

    def note_read(self) -> bool:
        """The host reads one number or flag. Returns whether it is to get the opposite one."""
        self.note_download()
        stack, launches = self._program.stack(), self._program.launches
        reads = self._reads.setdefault(stack, _Reads(0, launches))
        reads.count += 1
        if reads.count < _PASSES and launches - reads.launches_before < _LAUNCHES:
            return False
        reads.count, reads.launches_before = 0, launches
        if not (loop := self._steered_loop(stack)):
            return False
        reads.inversions += 1
        if reads.inversions > _MOST_INVERSIONS:
            self._program.stop(f"since skipped values steer the loop at {loop}")
        caveat(
            f"Skipped values steer the loop at {loop}, so the dry run tried the opposite answer to "
            "end it. If it keeps memory on each pass, a real run's peak may be higher or lower"
        )
        return True

    def _steered_loop(self, stack: Stack) -> str | None:
        """Libraries bound their own loops, as `generate` does, so only the user's are looked at."""
        readers = {frame[:2] for other in list(self._reads) for frame in other.frames()}
        for file, line, function in users_frames(stack.frames()):
            reads = {number for name, number in readers if name == file}
            if first := loops.steered_loop(file, line, reads):
                return users_line([(file, first, function)])
        return None

    def _name_line(self, event: str) -> None:
        RUNTIME.record.note_time(Progress.REAL_UNTIL)
        line, named = self._program.line(), self._named.setdefault(event, set())
        if len(named) < _MOST_LINES:
            named.add(line)
        place = line if line in named else "other lines"
        caveat(f"At {place}, a value that the dry run did not compute {event}", "time")

    def _read_bytes(self, method: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        """For the methods that hand out a CPU tensor's bytes with no operator."""
        if not torch.compiler.is_compiling():
            with torch._C.DisableTorchFunction():
                if tensor.is_cpu and not native.is_real(tensor):
                    native.fill_stand_ins(tensor)
                    self.note_download()
                    if self._spread and tensor.numel() == self._spread[1]:
                        self._note_routing()
        return method(tensor, *args, **kwargs)

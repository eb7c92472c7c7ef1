"""Describing the temporary memory of a CUDA kernel. `native/dispatch/scratch.h` allocates it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops.rules.target import Target


class Workspace(Protocol):
    """A temporary whose size depends on what is free. It must be hashable."""

    def allocate(self) -> None:
        """This runs at each call of the kernel, and uses `native.allocate_transient`."""


WORKSPACES: list[Workspace] = []  # C++ knows each by its position.
_POSITIONS: dict[Workspace, int] = {}
_LOCK = threading.Lock()


class Scratch:
    """The allocations and frees of one kernel, in order.

    Results that a rule does not allocate come after its last step. Then all blocks are freed.
    """

    def __init__(self, target: Target, result_names: Sequence[str]) -> None:
        self.target = target
        self.steps: list[tuple[native.ScratchStep, int]] = []
        self.caveats: list[str] = []
        self._result_names = result_names
        self._live: list[int] = []
        self._count = 0

    def alloc(self, size: int) -> int:
        """Allocate so many bytes, and return a number for `free`."""
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"{size!r} is not a number of bytes")
        self.steps.append((native.ScratchStep.ALLOC, size))
        self._live.append(self._count)
        self._count += 1
        return self._count - 1

    def alloc_all(self, *sizes: int) -> list[int]:
        return [self.alloc(size) for size in sizes]

    def free(self, *blocks: int) -> None:
        for block in blocks:
            self._live.remove(block)
            self.steps.append((native.ScratchStep.FREE, block))

    def transient(self, *sizes: int) -> None:
        """Allocate these blocks, and free them again at once."""
        self.free(*reversed(self.alloc_all(*sizes)))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Free what is allocated inside at its end, as a C++ scope does."""
        first = self._count
        yield
        self.free(*(block for block in self._live[::-1] if block >= first))

    def contiguous(self, *tensors: Tensor | None, layout: Any = torch.contiguous_format) -> None:
        """Allocate the copies that `contiguous()` makes of these tensors."""
        for tensor in tensors:
            if isinstance(tensor, Tensor) and not tensor.is_contiguous(memory_format=layout):
                self.alloc(tensor.nbytes)

    def alloc_results(self, *results: str | int) -> None:
        """Allocate these results now, or all that are left. Unnamed ones go by position."""
        positions = map(self._position, results or range(len(self._result_names)))
        self.steps += [(native.ScratchStep.RESULT, position) for position in positions]

    def alloc_opaque_result(self, result: str | int) -> None:
        """Allocate it now. It is a library's own space, so only its first 64 bytes are copied."""
        self.steps.append((native.ScratchStep.OPAQUE_RESULT, self._position(result)))

    def keep_results_on_host(self, *results: str | int) -> None:
        """These results are CPU tensors, unless a graph is being captured."""
        self.steps += [
            (native.ScratchStep.HOST_RESULT, self._position(result)) for result in results
        ]

    def blas_workspace(self, lt: bool = False) -> None:
        """The kernel calls cuBLAS, or with `lt`, cuBLASLt."""
        self.steps.append((native.ScratchStep.BLAS_WORKSPACE, int(lt)))

    def workspace(self, workspace: Workspace) -> None:
        with _LOCK:
            if workspace not in _POSITIONS:
                _POSITIONS[workspace] = len(WORKSPACES)
                WORKSPACES.append(workspace)
        self.steps.append((native.ScratchStep.WORKSPACE, _POSITIONS[workspace]))

    def not_counted(self, kernels: str) -> None:
        """Say in the report that these kernels have sizeable temporaries with no rule."""
        self.caveats.append(f"The temporaries of {kernels} are not counted")

    def _position(self, result: str | int) -> int:
        if isinstance(result, str):
            return self._result_names.index(result)
        return range(len(self._result_names))[result]


def meta_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A contiguous tensor with no data, to describe an intermediate result to another rule."""
    return torch.empty(shape, dtype=dtype, device="meta")

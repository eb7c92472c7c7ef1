"""Launching a compiled Triton kernel as device work on a stream."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from triton.runtime import _allocation

from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import translate_error
from gputwin._pytorch.integrations.launching import on_stream
from gputwin._pytorch.integrations.triton import costs, memory
from gputwin._pytorch.integrations.triton.compiler import IR_KEY
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.openmp import parallel_region
from gputwin._pytorch.ops.limits import INT_MAX, LARGEST_GRID_YZ
from gputwin._triton.ir import POINTER, Unsupported
from gputwin._triton.kernel import AssertionFailed, Kernel

_Grid = tuple[int, int, int]
_LARGEST_GRID = INT_MAX, LARGEST_GRID_YZ, LARGEST_GRID_YZ


class Launcher:
    """It has the interface of Triton's `CudaLauncher`."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._signature = tuple(source.signature.items())
        self._metadata = metadata
        self.global_scratch_size = metadata.global_scratch_size
        self.profile_scratch_size = metadata.profile_scratch_size

    @functools.cached_property
    def _kernel(self) -> Kernel:
        if not hasattr(self._metadata, IR_KEY):
            raise Unsupported("Gluon or a file of lower-level IR")
        return Kernel(getattr(self._metadata, IR_KEY), BRIDGE.card.capability >= (8, 0))

    def __call__(
        self,
        x: int,
        y: int,
        z: int,
        stream: int,
        function: object,
        packed_metadata: object,
        launch_metadata: object,
        on_enter: Any,
        on_exit: Any,
        *arguments: Any,
    ) -> None:
        if on_enter is not None:
            on_enter(launch_metadata)
        grid, named = (x.__index__(), y.__index__(), z.__index__()), []
        for (name, kind), argument in zip(self._signature, arguments, strict=True):
            named += [(name, value) for value in _flatten(kind, argument)]
        with self._refusing_by_name(), torch._C.DisableTorchFunction(), on_stream(stream):
            self._submit(grid, stream, named)
        if on_exit is not None:
            on_exit(launch_metadata)

    def _submit(self, grid: _Grid, stream: int, named: list[tuple[str, Any]]) -> None:
        kernel, metadata = self._kernel, self._metadata
        values: list[int | float] = []
        pointers: dict[int, memory.Pointer] = {}
        for position, (type, (name, value)) in enumerate(
            zip(kernel.parameters, named, strict=True)
        ):
            if type.element == POINTER:
                pointers[position] = memory.pointer_to(name, value, position)
                values.append(pointers[position].address)
            else:
                values.append(value.__index__() if type.element.startswith("i") else float(value))
        programs = grid[0] * grid[1] * grid[2]
        if programs <= 0:
            return
        if any(not 0 < size <= most for size, most in zip(grid, _LARGEST_GRID, strict=True)):
            raise RuntimeError("Triton Error [CUDA]: invalid argument")
        scratch = None
        if size := self.global_scratch_size * programs * metadata.num_ctas:
            # For tensor descriptors. The host needs none of it, but the card does.
            scratch = _allocation._allocator.get()(size, metadata.global_scratch_align, stream)
        accesses = memory.Accesses(kernel, metadata.name, pointers)
        reads, writes = accesses.possible()

        def run() -> object:
            """A graph keeps this, so it must hold no tensor."""
            with self._refusing_by_name():
                return _compute(kernel, grid, values, accesses)

        try:
            cost = functools.partial(costs.describe, kernel, metadata.name, grid, values, pointers)
            native.launch(metadata.name, run, reads, writes, True, cost)
        finally:
            accesses.forget_tensors()
            del scratch

    @contextlib.contextmanager
    def _refusing_by_name(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            raise NotImplementedError(
                f"gputwin cannot run the Triton kernel {self._metadata.name}, which uses {error}"
            ) from None


def _compute(
    kernel: Kernel, grid: _Grid, values: list[int | float], accesses: memory.Accesses
) -> object:
    try:
        touched = kernel.run(grid, values, accesses.allowed(), parallel_region())
    except AssertionFailed as failure:
        if not accesses.has_real_inputs():
            return None
        file, line = kernel.module.place(failure.operation)
        print(
            f"{file}:{line}: unknown: block: [{','.join(map(str, failure.program))}], "
            f"thread: [0,0,0] Assertion `{failure.operation.text('message')}` failed.",
            file=sys.stderr,
        )
        raise translate_error(DriverError(Status.ASSERT)) from None
    accesses.report_strays(touched)
    return accesses.actual(touched)


def _flatten(kind: Any, argument: Any) -> Iterator[Any]:
    """The values that the kernel's IR takes for one argument."""
    if isinstance(kind, tuple):
        for pair in zip(kind, argument, strict=True):
            yield from _flatten(*pair)
    elif kind.startswith("tensordesc"):
        layout = *argument.shape, *argument.strides
        rounds = [argument.round_f32_to_tf32] if hasattr(argument, "round_f32_to_tf32") else []
        yield from (argument.base, *layout, argument.padding == "nan", *rounds, *layout)
    elif kind != "constexpr":
        yield argument

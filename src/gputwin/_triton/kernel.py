"""A kernel that is ready to run on the host."""

import ctypes
import enum
import functools
import platform
import struct
from array import array
from pathlib import Path
from typing import NamedTuple

from gputwin import _compiler
from gputwin._triton import dtypes
from gputwin._triton.accesses import find_accesses
from gputwin._triton.ir import Module, Operation, Unsupported
from gputwin._triton.translate import Translation, translate

Range = tuple[int, int]

_SOURCES = Path(__file__).parent
_FOLDER = "compiled/host"
_PURPOSE = "computing a Triton kernel"
_FLAGS = (
    *("-std=gnu11", "-march=native", "-fwrapv", "-fno-strict-aliasing"),
    *("-fno-math-errno", "-fno-trapping-math", f"-I{_SOURCES}"),
)
_KERNEL_FLAGS = "-O2", "-ftree-vectorize", "-ffp-contract=off"
_VECTOR_FUNCTIONS = "expm1f", "logf", "log2f", "log1pf", "sinf", "cosf", "tanhf", "erff"
_LEAST_PARALLEL_BYTES = 1 << 18  # Of all programs' arrays. Less is not worth waking threads for.
_LAUNCH = struct.Struct("17q")  # `struct launch` of runtime.h.


class _Status(enum.IntEnum):
    FINISHED, ASSERTION_FAILED, WAITS_FOR_EVER, NO_MEMORY = range(4)


class Touched(NamedTuple):
    """By one of the kernel's accesses: the end of `struct site` in runtime.h."""

    start: int
    end: int
    bytes: int
    strays: int
    first_stray: int


class AssertionFailed(Exception):
    def __init__(self, operation: Operation, program: tuple[int, ...]) -> None:
        self.operation, self.program = operation, program


class Kernel:
    def __init__(self, generic_ir: str, has_tf32: bool) -> None:
        self.module = Module(generic_ir)
        self.accesses = find_accesses(self.module)
        self.parameters = [value.type for value in self.module.kernel.regions[0][0].arguments]
        self._has_tf32 = has_tf32
        self._is_float = [dtypes.is_float(type.element) for type in self.parameters]
        names = {op.name for function in self.module.functions.values() for op in function.walk()}
        # In the grid's order, locks and look-back scans cannot deadlock, and sums are repeatable.
        self._is_serial = bool(names & {"tt.atomic_rmw", "tt.atomic_cas", "tt.print"})
        self._has_loops = bool(names & {"scf.for", "scf.while"})

    @functools.cached_property
    def _translation(self) -> Translation:
        return translate(self.module, self.accesses, self._has_tf32)

    @functools.cached_property
    def _program(self) -> int:
        """It is only compiled when it first runs, which in a dry run is seldom."""
        runtime = _runtime()
        source = runtime.prelude + self._translation.source
        flags = *_FLAGS, *_KERNEL_FLAGS, *runtime.libraries
        library = ctypes.CDLL(_compiler.shared_library(_FOLDER, source, flags, _PURPOSE))
        return ctypes.cast(library.program, ctypes.c_void_p).value or 0

    def run(
        self,
        grid: tuple[int, int, int],
        arguments: list[int | float],
        allowed: list[list[Range]],
        parallel: int,
    ) -> list[Touched]:
        """`allowed` is for each of `accesses`. `parallel` is the address of `GOMP_parallel`, or 0.

        Raises `Unsupported` and `AssertionFailed`.
        """
        words = array("Q")
        for argument, is_float in zip(arguments, self._is_float, strict=True):
            if is_float:
                words.frombytes(struct.pack("d", argument))
            else:
                words.append(int(argument) % (1 << 64))
        ranges, sites = array("q"), array("q")
        for own in allowed:
            sites.extend((len(ranges) // 2, len(own), 0, 0, 0, 0, 0))
            ranges.extend(end for pair in own for end in pair)
        scratch_bytes, programs = self._translation.scratch_bytes, grid[0] * grid[1] * grid[2]
        is_small = scratch_bytes * programs < _LEAST_PARALLEL_BYTES and not self._has_loops
        launch = ctypes.create_string_buffer(_LAUNCH.size)
        _LAUNCH.pack_into(
            launch,
            0,
            self._program,
            0 if self._is_serial or is_small or programs == 1 else parallel,
            *(numbers.buffer_info()[0] for numbers in (words, ranges, sites)),
            *(len(allowed), scratch_bytes, *grid, *[0] * 7),
        )
        _runtime().library.run(launch)
        status, assertion, *program = _LAUNCH.unpack_from(launch)[10:15]
        if status == _Status.ASSERTION_FAILED:
            raise AssertionFailed(self._translation.assertions[assertion], tuple(program))
        if status == _Status.WAITS_FOR_EVER:
            raise Unsupported("a loop that waits for a later program of its grid, or for ever")
        if status == _Status.NO_MEMORY:
            raise MemoryError
        return [Touched(*sites[n + 2 : n + 7]) for n in range(0, len(sites), 7)]


class _Runtime(NamedTuple):
    library: ctypes.CDLL
    prelude: str  # Of each kernel's source.
    libraries: tuple[str, ...]


@functools.cache
def _runtime() -> _Runtime:
    # The headers are part of the text, so that the cache notices when they change.
    names = "numbers.h", "runtime.h", "runtime.c", "libdevice.c"
    texts = [(_SOURCES / name).read_text() for name in names]
    prelude = f"// {_compiler.digest(*texts, _compiler.processor())}\n"
    flags = *_FLAGS, "-O3", "-ffp-contract=fast", "-Wall", "-Wextra", "-lm"
    path = _compiler.shared_library(_FOLDER, prelude + "".join(texts[2:]), flags, _PURPOSE)
    vectorised = [name for name in _VECTOR_FUNCTIONS if _has_vector_form(name)]
    prelude += f'{_compiler.KEEP_SELECTS}#include "runtime.h"\n' + "".join(
        f'__attribute__((simd("notinbranch"))) float {name}(float);\n' for name in vectorised
    )
    return _Runtime(ctypes.CDLL(path), prelude, (path, *["-lmvec"] * bool(vectorised), "-lm"))


def _has_vector_form(name: str) -> bool:
    """glibc's libmvec has gained them over several releases."""
    try:
        return platform.machine() == "x86_64" and hasattr(
            ctypes.CDLL("libmvec.so.1"), f"_ZGVdN8v_{name}"
        )
    except OSError:
        return False

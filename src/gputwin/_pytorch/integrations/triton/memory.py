"""The memory that one launch of a Triton kernel may touch, and what it did touch."""

from typing import Any, NamedTuple

import torch

from gputwin._checks.findings import Location, source_line
from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.integrations.launching import is_reachable
from gputwin._pytorch.layouts import last_offset
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.options import OPTIONS
from gputwin._pytorch.unobserved import bytes_of, unobserved
from gputwin._triton.accesses import Access
from gputwin._triton.kernel import Kernel, Range, Touched
from gputwin._units import format_size


class Pointer(NamedTuple):
    name: str
    address: int
    tensor: Any  # None if the program gave a bare address.
    storage: Range | None  # A kernel may be given a view, and use the rest of its storage too.


def pointer_to(name: str, given: Any, position: int) -> Pointer:
    """Raises as `extractPointer` in Triton's `driver.c` does."""
    if given is None:
        return Pointer(name, 0, None, (0, 0))
    if not isinstance(given, int) and not hasattr(given, "data_ptr"):
        raise TypeError("Pointer argument must be either uint64 or have data_ptr method")
    address = given if isinstance(given, int) else given.data_ptr()
    tensor = given if isinstance(given, torch.Tensor) else getattr(given, "base", None)
    if not address:
        return Pointer(name, 0, None, (0, 0))
    if not isinstance(tensor, torch.Tensor):
        return Pointer(name, address, None, None)
    if not is_reachable(tensor):
        raise ValueError(
            f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)"
        )
    storage = tensor.untyped_storage()
    return Pointer(
        name, address, tensor, (storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    )


class Accesses:
    def __init__(self, kernel: Kernel, name: str, pointers: dict[int, Pointer]) -> None:
        self._kernel, self._name, self._pointers = kernel, name, pointers
        self._site = BRIDGE.session().monitor.here()
        if any(access.anywhere for access in kernel.accesses):
            caveat(
                f"The Triton kernel {name} makes pointers from integers. What it reaches so is not "
                "checked for races, and a dry run cannot tell whether that was computed"
            )
        self._is_launching = True  # Later, only a graph's replay runs the kernel.

    def forget_tensors(self) -> None:
        self._is_launching = False
        self._pointers = {n: pointer._replace(tensor=None) for n, pointer in self._pointers.items()}

    def possible(self) -> tuple[list[Any], list[Any]]:
        """The tensors that the kernel may read, and those that it may write."""
        accesses = self._kernel.accesses
        read = {n for access in accesses if access.reads for n in access.arguments}
        written = {n for access in accesses if access.writes for n in access.arguments}
        return self._tensors(read), self._tensors(written)

    def allowed(self) -> list[list[Range]]:
        """For each access, the storages that its pointer may be into."""
        live: list[Range] = []
        allowed = []
        for access in self._kernel.accesses:
            storages = [self._pointers[n].storage for n in access.arguments]
            if access.anywhere or None in storages:
                live = live or BRIDGE.session().allocator.live_ranges()
                allowed.append([*filter(None, storages), *live])
            else:
                allowed.append(list(filter(None, storages)))
        return allowed

    def has_real_inputs(self) -> bool:
        """Stand-ins for skipped values may well be no valid indices or lengths."""
        if not OPTIONS.dry:
            return True
        return self._is_launching and all(map(native.is_real, self.possible()[0]))

    def actual(self, touched: list[Touched]) -> tuple[list[Any], list[Any]] | None:
        """As `possible`, but narrowed to views of the bytes that were touched."""
        if not self._is_launching:
            return None
        extents: dict[tuple[int, bool], tuple[int, int, int]] = {}
        for access, (start, end, size, _, _) in zip(self._kernel.accesses, touched, strict=True):
            for n in access.arguments if size else ():
                low, high = self._pointers[n].storage or (0, 0)
                if start < high and low < end and self._pointers[n].tensor.is_cuda:
                    old = extents.get((n, access.writes), (start, end, 0))
                    new = max(min(start, old[0]), low), min(max(end, old[1]), high), size + old[2]
                    extents[n, access.writes] = new
        uses: tuple[list[Any], list[Any]] = [], []
        for (n, writes), extent in extents.items():
            uses[writes].extend(_views(self._pointers[n], *extent))
        return uses

    def report_strays(self, touched: list[Touched]) -> None:
        for access, seen in zip(self._kernel.accesses, touched, strict=True):
            if seen.strays and self.has_real_inputs():
                self._report(access, seen)

    def _tensors(self, positions: set[int]) -> list[Any]:
        tensors = (self._pointers[n].tensor for n in sorted(positions))
        return [tensor for tensor in tensors if tensor is not None and tensor.is_cuda]

    def _report(self, access: Access, seen: Touched) -> None:
        verb, address = "write" if access.writes else "read", seen.first_stray
        where = "at an address that no tensor has"
        if known := [self._pointers[n] for n in access.arguments if self._pointers[n].storage]:
            pointer = min(known, key=lambda pointer: abs(pointer.address - address))
            start, end = pointer.storage or (0, 0)
            side = "before the start" if address < start else "past the end"
            where = f"{side} of {pointer.name} ({format_size(end - start)})"
        file, line = self._kernel.module.place(access.operation)
        reporter = BRIDGE.session().monitor.reporter
        reporter.report(
            "out-of-bounds",
            f"the Triton kernel {self._name} {verb}s {seen.strays:,} "
            f"element{'s' * (seen.strays > 1)} {where}",
            "give this access a mask, or correct its offsets, its strides or the grid",
            Location(file, line, verb, source_line(file, line)),
            reporter.place(self._site, "launched"),
        )


def _views(pointer: Pointer, start: int, end: int, size: int) -> list[Any]:
    """Of `size` bytes from `start` to `end`. Where there are gaps, only the ends are certain."""
    tensor, width = pointer.tensor, pointer.tensor.element_size()
    span = 1 + last_offset(tensor)
    if (start, end) == (pointer.address, pointer.address + span * width) and size >= tensor.nbytes:
        return [tensor]
    parts = [(start, end)] if size >= end - start else [(start, start + 1), (end - 1, end)]
    storage = tensor.untyped_storage()
    with unobserved():
        whole = bytes_of(storage)
        return [whole[low - storage.data_ptr() : high - storage.data_ptr()] for low, high in parts]

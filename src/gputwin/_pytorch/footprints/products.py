"""Matrix products: cuBLAS's workspaces, and copies of the operands that it cannot take."""

import os
import re
from typing import Any

from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.footprints.script import Script, footprint
from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.streams import Stream
from gputwin._units import KIB, MIB


class Workspaces:
    """One for each handle and stream. A handle is a thread's."""

    def __init__(self) -> None:
        self.size: int | None = None  # Set by the program.
        self._held: dict[tuple[int, Stream], Allocation] = {}

    def chosen_size(self) -> int:
        pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        if self.size is not None:
            return self.size
        if pairs:
            return sum(int(size) * int(count) for size, count in pairs) * KIB
        roomy = BRIDGE.card.capability in ((9, 0), (10, 0), (12, 0))
        return 32 * MIB if roomy else (4096 * 2 + 16 * 8) * KIB

    def set_size(self, size: int | None = None) -> None:
        self.size = size

    def need_blas_workspace(self, handle: int, device: int) -> None:
        session = BRIDGE.session()
        stream = session.current_stream(device)
        if (handle, stream) not in self._held:
            size = self.chosen_size()
            self._held[handle, stream] = Allocation(session.allocator, device, size, stream.handle)

    def clear(self, streams: list[Stream] | None = None) -> None:
        self._held = {k: held for k, held in self._held.items() if streams and k[1] not in streams}
        BRIDGE.native.forget_blas_workspaces()


WORKSPACES = Workspaces()


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows = across == 1 and (down >= max(columns, 1) or rows == 1)
    by_columns = down == 1 and (across >= max(rows, 1) or columns == 1)
    return bool(by_rows or by_columns or matrix.is_contiguous())


def _rule(first: int, *names: str) -> None:
    @footprint(*names)
    def multiply(script: Script, *arguments: Any) -> None:
        operands = arguments[first : first + 2]
        script.results()
        if all(operand.numel() for operand in operands):
            for matrix in *operands, arguments[-1]:
                if isinstance(matrix, Tensor) and matrix.dim() > 1 and not _suits_blas(matrix):
                    script.take(matrix.nbytes)
            script.blas()


_rule(0, "mm", "bmm", "dot", "vdot", "_int_mm", "_scaled_mm", "_scaled_mm_v2")
_rule(1, "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_", "_addmm_activation")


@footprint("addbmm", "addbmm_")
def _one_by_one(script: Script, x: Tensor, left: Tensor, right: Tensor, *rest: object) -> None:
    script.results()
    if left.numel() and right.numel():
        script.take_all(*(m.nbytes // len(m) for m in (right, left) if not _suits_blas(m)))
        script.blas()

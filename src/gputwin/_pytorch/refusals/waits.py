"""Kernels that read a value back to the host, though their schemas do not say so.

That orders the host after the stream, fails in a capture, and shows in the sync debug mode.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.rules import check


def _waits(*names: str, where: Callable[..., object] = lambda *_: True) -> None:
    @check(*names)
    def wait(*arguments: Any) -> None:
        if where(*arguments):
            session = BRIDGE.session()
            session.wait_for(session.current_stream(session.current_device()))


def _finds_unique_values(elements: Tensor, tests: Tensor, are_unique: bool, *rest: object) -> bool:
    """`isin` sorts when there are many values to test for."""
    return not are_unique and tests.numel() >= int(10 * elements.numel() ** 0.145) > 0


def _counts_a_mask(
    x: Tensor, indices: list[Tensor | None], values: object, add: bool, *rest: object
) -> bool:
    """A mask becomes indices, unless one number is filled in."""
    given = [index for index in indices if index is not None]
    one_number = not isinstance(values, Tensor) or (values.is_cpu and values.numel() == 1)
    if one_number and len(given) == 1 and not add:
        return False
    return any(index.is_cuda and index.dtype in (torch.bool, torch.uint8) for index in given)


_waits("_index_put_impl_", where=_counts_a_mask)
_waits("linalg_matrix_exp", "linalg_eig", "_linalg_eigvals")
_waits("_to_sparse", "_to_sparse_csr", "_to_sparse_csc", "_to_sparse_bsr", "_to_sparse_bsc")
_waits("masked_fill_.Tensor", "index_fill_.int_Tensor", where=lambda *args: args[-1].is_cuda)
_waits("repeat_interleave.Tensor", where=lambda repeats, size: size is None and len(repeats))
_waits("segment_reduce", where=lambda *args: args[2] is not None and not args[6])
_waits("isin.Tensor_Tensor", "isin.Tensor_Tensor_out", where=_finds_unique_values)

"""One call of a C function: from its raw pointers to work on a stream."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from gputwin._drivers.protocol import DriverError, Status
from gputwin._interop import arrays
from gputwin._pytorch.errors import translate_error
from gputwin._pytorch.integrations.bitsandbytes.quantization import Array
from gputwin._pytorch.integrations.launching import is_reachable, on_stream
from gputwin._pytorch.native import bridge as native
from gputwin._timing.kernels import Kernel
from gputwin._units import ceil_div

# Quantized numbers stand for reals, so a dry run is to skip them from the size at which it skips
# those. It computes far larger tensors of integers.
_REAL_OF_SIZE = {1: torch.float8_e4m3fn, 2: torch.float16, 4: torch.float32}


class Call:
    """A dry run tracks skipped values by storage, which an address does not lead to. So each
    pointer is looked up among the caller's variables, where bitsandbytes has its tensor.
    """

    def __init__(self, name: str, variables: Iterable[object]) -> None:
        self.name = name
        self._tensors: dict[int, Any] = {
            value.data_ptr(): value for value in variables if isinstance(value, torch.Tensor)
        }
        self._reads: list[Any] = []
        self._writes: list[Any] = []

    def reads(self, address: int, dtype: str, *shape: int) -> Array:
        return self._array(address, dtype, shape, self._reads)

    def writes(self, address: int, dtype: str, *shape: int) -> Array:
        return self._array(address, dtype, shape, self._writes)

    def updates(self, address: int, dtype: str, *shape: int) -> Array:
        return self._array(address, dtype, shape, self._reads, self._writes)

    def has_real_inputs(self) -> bool:
        return all(map(native.is_real, self._reads))

    def launch(
        self,
        stream: int,
        kernel: Callable[..., None],
        *arguments: object,
        work: Kernel | None = None,
    ) -> None:
        """Without `work`, it is timed as one pass over its arrays."""

        def run() -> None:
            """A graph keeps this, so it must hold no tensor."""
            with np.errstate(all="ignore"):
                kernel(*arguments)

        with on_stream(stream):
            cost = None if work is None else lambda: [work]
            native.launch(f"bitsandbytes::{self.name}", run, self._reads, self._writes, True, cost)

    def _array(self, address: int, name: str, shape: tuple[int, ...], *uses: list[Any]) -> Array:
        dtype, count = arrays.dtype_named(name), 1
        for size in shape:
            if size <= 0:  # The grid would be empty. A count of 2**31 or more wraps round.
                raise RuntimeError(
                    f"CUDA error: invalid configuration argument\nbitsandbytes' {self.name} was "
                    "given a tensor that is empty, or has 2**31 elements or more"
                )
            count *= size
        tensor = self._tensor_at(address, count * dtype.itemsize)
        for use in uses:
            use.append(tensor.view(_REAL_OF_SIZE[dtype.itemsize]))
        return arrays.view(address, count, dtype, None).reshape(shape)

    def _tensor_at(self, address: int, size: int) -> Any:
        """The `size` bytes from `address` on. A kernel knows nothing of a tensor's strides."""
        if not address:
            raise self._illegal_address("a null pointer")
        if (tensor := self._tensors.get(address)) is None:
            raise NotImplementedError(
                f"gputwin cannot run bitsandbytes' {self.name} on a pointer to a tensor that is "
                "not in one of the caller's variables"
            )
        if not (is_reachable(tensor) or getattr(tensor, "is_paged", False)):
            raise self._illegal_address(f"a tensor on {tensor.device}")
        width, offset = tensor.element_size(), tensor.storage_offset()
        if size > (room := tensor.untyped_storage().nbytes() - offset * width):
            raise self._illegal_address(f"a tensor of {room:,} bytes where it uses {size:,}")
        flat = tensor.detach().as_strided((ceil_div(size, width),), (1,), offset)
        return flat.view(torch.uint8)[:size] if size % width else flat

    def _illegal_address(self, given: str) -> BaseException:
        detail = f"bitsandbytes' {self.name} on cuda:{native.device()} was given {given}."
        return translate_error(DriverError(Status.ILLEGAL_ADDRESS, detail))

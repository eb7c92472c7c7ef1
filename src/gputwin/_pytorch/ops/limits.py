"""The sizes that CUDA's kernels cannot exceed, for the families' `launch_limits` rules.

`tests/data/launch_limits.json` has the size from which each release's kernels fail.
"""

from torch import Tensor

from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch.layouts import last_offset
from gputwin._pytorch.ops.rules import require

INT_MAX = (1 << 31) - 1
LARGEST_GRID_YZ = 65535
SHARED_MEMORY = 48 << 10  # For a block whose kernel has not asked for more.


def require_grid(kernel: str, x: int = 1, y: int = 1, z: int = 1) -> None:
    """As `cudaLaunchKernel`, for a grid of so many blocks."""
    if x > INT_MAX or max(y, z) > LARGEST_GRID_YZ:
        needed, most = (x, INT_MAX) if x > INT_MAX else (max(y, z), LARGEST_GRID_YZ)
        raise DriverError(
            Status.INVALID_CONFIGURATION,
            f"The kernel of {kernel} needs {needed:,} blocks along one dimension of its grid, "
            f"where CUDA allows {most:,}. Split the input.",
        )


def require_int_threads(kernel: str, count: int, per_block: int = 1) -> None:
    """Raise if rounding the count of threads up to whole blocks overflows an `int`."""
    if count + per_block - 1 > INT_MAX:
        raise DriverError(
            Status.INVALID_CONFIGURATION,
            f"The kernel of {kernel} counts its {count:,} threads with 32 bits. Split the input.",
        )


def require_32_bit_indices(name: str, tensor: Tensor) -> None:
    """As `canUse32BitIndexMath`."""
    require(
        not tensor.numel() or max(tensor.numel(), last_offset(tensor)) < INT_MAX,
        f"{name} tensor must fit into 32-bit index math",
    )


def require_sortable(count: int) -> None:
    """As `at::cuda::cub::radix_sort_pairs`."""
    require(count <= INT_MAX, "cub sort does not support sorting more than INT_MAX elements")


def internal_assert(condition: object, source: str, detail: str = "") -> None:
    """As `TORCH_INTERNAL_ASSERT`, whose text begins with its condition's source."""
    require(condition, f"{source} INTERNAL ASSERT FAILED please report a bug to PyTorch. {detail}")


def last_power_of_two(number: int) -> int:
    """As `lastPow2`."""
    return 1 << max(number, 1).bit_length() - 1


def expect(conditions: dict[str, object]) -> None:
    """As `TORCH_CHECK` with no message, which quotes its condition."""
    for text, holds in conditions.items():
        require(
            holds,
            f"Expected {text} to be true, but got false.  (Could this error message be improved?  "
            "If so, please report an enhancement request to PyTorch.)",
        )

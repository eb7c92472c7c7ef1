"""A CPU kernel's failure, as CUDA would have failed."""

import re

from gputwin._drivers.protocol import DriverError, Status
from gputwin._pytorch.bridge import BRIDGE, caveat
from gputwin._units import format_size

# The host cannot see a CUDA tensor's values, so these checks are assertions inside the kernels.
_ON_VALUES = re.compile(
    r"index out of range in self|index -?\d+ is out of bounds for dimension \d+ with size [1-9]"
    r"|index -?\d+ is out of bounds for size|Target -?\d+ is out of bounds|out of range: tried to"
    r"|all elements of (input|target) should be between|probability tensor contains"
    r"|invalid multinomial distribution|INDICES element is out of DATA bounds"
    r"|embedding_bag: Expected idx|of input takes value -?\d+ which is not in the valid range"
    r"|Expected p_in >= 0|Found an invalid max index"
)
_HOST_IS_FULL = re.compile(r"DefaultCPUAllocator: .*you tried to allocate (\d+) bytes")


def reword(operator: str, message: str) -> None:
    """Raise CUDA's error in place of the CPU's, or return if they are the same."""
    if _ON_VALUES.search(message) or (
        operator.startswith("aten::_assert_async") and "ambiguous" not in message
    ):
        caveat(
            "A device-side assertion raises at once and the process can go on; "
            "on a GPU it shows later and spoils the context"
        )
        raise DriverError(Status.ASSERT, f"In {operator}: {message}")
    if "expected m1 and m2 to have the same dtype" in message:
        raise RuntimeError(message.replace("m1 and m2", "mat1 and mat2"))
    if message == "ZeroDivisionError":
        raise RuntimeError(
            "ZeroDivisionError: an integer was divided by zero. A GPU would go on with a "
            "meaningless result, which gputwin does not imitate"
        )
    if "not implemented on the CPU" in message:
        raise NotImplementedError(f"gputwin cannot run this form of {operator}: {message}")
    if full := _HOST_IS_FULL.search(message):
        session, size = BRIDGE.session(), int(full[1])
        stream = session.current_stream(session.current_device())
        session.allocator.free_checked(
            session.allocator.allocate(stream.device, size, stream.handle)
        )
        raise MemoryError(
            f"The virtual GPU has room for {format_size(size)} in {operator}, but this machine, "
            "which does the computing, has not"
        )

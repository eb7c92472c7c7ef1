"""The runtime's own errors. The driver's are `DriverError`s."""


class OutOfMemoryError(RuntimeError):
    """The device cannot supply an allocation, even with the cache emptied."""

    __module__ = "gputwin.cuda"
    _facts: tuple[int, ...] = ()  # The device, the size, the most allowed, and what was free.


class DeferredCudaCallError(Exception):
    """A call that was put off until initialisation has failed."""

    __module__ = "gputwin.cuda"

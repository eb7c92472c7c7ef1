"""The runtime's own errors. The driver's are `DriverError`s."""


class OutOfMemoryError(RuntimeError):
    """The device cannot supply an allocation, even with the cache emptied."""

    __module__ = "gputwin.cuda"


class DeferredCudaCallError(Exception):
    """A call that was put off until initialisation has failed."""

    __module__ = "gputwin.cuda"

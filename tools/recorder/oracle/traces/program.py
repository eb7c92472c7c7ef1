"""The state of the program that a trace imitates."""

from tools.recorder.oracle import driver


class Program:
    """It sees only whether an allocation succeeded, and whether the allocator waited."""

    def __init__(self, player):
        self.player = player
        self.live = {}  # The size of each tensor.
        self.pool = None  # Where allocations go now.
        self.pool_of_tensor = {}
        self._busy = set()
        self._tensors_made = 0

    @property
    def length(self):
        return len(self.player.ops)

    def do(self, name, *arguments):
        waits = driver.waits()
        result = self.player.play(name, *arguments)
        if name == "busy":
            self._busy.add(arguments[0])
        elif name == "sync":
            self._busy.discard(arguments[0])
        elif driver.waits() != waits:  # Spell out the wait, so that no replay has to model it.
            self.synchronize()
        return result

    def synchronize(self):
        for stream in sorted(self._busy):
            self.do("sync", stream)

    def alloc(self, size, stream=0):
        """The tensor's number, or None if there is no room."""
        tensor = self._tensors_made
        self._tensors_made += 1
        if self.do("alloc", tensor, size, stream) == "oom":
            return None
        self.live[tensor], self.pool_of_tensor[tensor] = size, self.pool
        return tensor

    def free(self, *tensors):
        for tensor in tensors:
            if tensor is not None:
                del self.live[tensor]
                self.do("free", tensor)

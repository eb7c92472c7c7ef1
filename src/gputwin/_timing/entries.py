"""The entries of a schedule, each of which is something that a program asked of a stream."""

from typing import Final

# An entry is four integers: one of these, a stream's key, a value, and the number of a stack.
ENTRY: Final = 4
LAUNCH: Final = 0  # The value is the number of a call. `native/runtime/launch_log.h` writes these.
RECORD: Final = 1  # The number of an event.
WAIT: Final = 2  # The stream waits for that event.
SYNCHRONIZE_STREAM: Final = 3
SYNCHRONIZE_DEVICE: Final = 4  # The stream is any of that device's.
SYNCHRONIZE_EVENT: Final = 5
REPLAY: Final = 6  # The number of a graph.
MEET: Final = 7  # The next launch is a collective. The value names it, and the last is its ranks.

DEVICES: Final = 64  # A stream's key, modulo this, is its device.

"""Storing a row of the journal. Where `_packing.c` has been compiled, that module shadows this."""

from collections.abc import Callable

from gputwin._runtime.allocator.events import RECORD

pack_into: Callable[..., None] = RECORD.pack_into

"""Checking a pickle's opcodes before the unpickler gets them.

The unpickler hashes and compares dictionary keys in C, with no limit. A nested tuple overflows the
stack there, and one that shares its parts takes exponential time. Long integers can be made to
share one hash, and long strings to be compared again and again.

A regular expression passes over the opcodes that can do none of this, which are nearly all of a
real snapshot. After each other tuple or string, BINPERSID is put in, so that the unpickler hands
the value to `persistent_load` before anything can hash it.
"""

import io
import pickle
import re
from collections.abc import Iterator
from typing import Any

MOST_INTEGER_BITS = 64
_PIECE = 1 << 16


def _counted(padding: bytes, longest: int) -> bytes:
    """A pattern for a length, and that many bytes."""
    lengths = (b"%s%s.{%d}" % (re.escape(bytes([n])), padding, n) for n in range(longest + 1))
    return b"(?:%s)" % b"|".join(lengths)


def _any_of(*opcodes: bytes) -> bytes:
    return b"[%s]" % re.escape(b"".join(opcodes))


_SMALL_INTEGER = rb"(?:K.|M..)"
_LINE = rb"[^\n]{0,255}\n"
_HARMLESS = re.compile(
    b"(?:%s)*+"
    % b"|".join(
        [
            rb"j....(?:j....)*+",  # LONG_BINGET
            rb"h.(?:h.)*+",  # BINGET
            _any_of(pickle.MEMOIZE, pickle.MARK, pickle.EMPTY_DICT, pickle.EMPTY_LIST) + b"++",
            _any_of(pickle.SETITEM, pickle.SETITEMS, pickle.APPEND, pickle.APPENDS),
            rb"K.(?:%s\x86)?" % _SMALL_INTEGER,  # BININT1, and a pool's id with TUPLE2
            rb"M..(?:%s\x86)?" % _SMALL_INTEGER,  # BININT2
            rb"\x8a(?:%s|\x09.{8}\x00)" % _counted(b"", 8),  # LONG1
            rb"[Jr]....",  # BININT, LONG_BINPUT
            rb"[\x8cCU]" + _counted(b"", 255),  # Short strings and bytes
            rb"[XBT]" + _counted(rb"\x00\x00\x00", 255),  # The same, with a length of four bytes
            rb"[q\x80].",  # BINPUT, PROTO
            rb"G.{8}",  # BINFLOAT
            _any_of(pickle.NONE, pickle.NEWTRUE, pickle.NEWFALSE, pickle.EMPTY_TUPLE),
            _any_of(pickle.DICT, pickle.LIST, pickle.EMPTY_SET, pickle.ADDITEMS),
            _any_of(pickle.POP, pickle.POP_MARK, pickle.DUP),
            rb"[IL]-?\d{1,20}L?\n",  # Protocol 0 has text.
            rb"[FSVgp]" + _LINE,
            rb"\x93|[ci]" + _LINE * 2,  # Globals, which `find_class` refuses by name
        ]
    ),
    re.DOTALL,
)
_TUPLES = pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3
_LENGTH_BYTES = {
    **dict.fromkeys((pickle.BINUNICODE, pickle.BINBYTES, pickle.BINSTRING), 4),
    **dict.fromkeys((pickle.BINUNICODE8, pickle.BINBYTES8, pickle.BYTEARRAY8), 8),
}
_WITH_ARGUMENTS = b"jhKM\x8aJr\x8cCUq\x80GILFSVgpci"
_LONG_TEXT = re.compile(rb"[SV][^\n]*\n")
_LONG_INTEGER = re.compile(rb"\x8a[\x09-\xff].{9}|\x8b|[IL]-?\d{21}", re.DOTALL)


class BadOpcode(Exception):
    """The pickle has an opcode that plain data does not need."""


class LongInteger(Exception):
    """The pickle has an integer of more than `MOST_INTEGER_BITS` bits."""


def _pieces(data: bytes) -> Iterator[bytes]:
    """The pickle in pieces, with those calls put in. It ends at the first opcode that is bad."""
    start = 0
    while start < len(data):
        match = _HARMLESS.match(data, start, start + _PIECE)
        if match and match.end() > start:
            yield match[0]
            start = match.end()
        elif (opcode := data[start : start + 1]) == pickle.FRAME:
            start += 9  # Frames are optional, and their lengths would no longer be right.
        elif opcode in _TUPLES or opcode == pickle.FROZENSET:
            yield (opcode if opcode in _TUPLES else pickle.TUPLE) + pickle.BINPERSID
            start += 1
        elif end := _end_of_string(data, start):
            if end > len(data):
                return
            yield data[start:end] + pickle.BINPERSID
            start = end
        elif _LONG_INTEGER.match(data, start):
            raise LongInteger
        else:
            cut_short = opcode in _WITH_ARGUMENTS and len(data) - start <= 256
            if opcode == pickle.STOP:
                yield opcode
            elif not cut_short:
                raise BadOpcode
            return


def _end_of_string(data: bytes, start: int) -> int:
    """0 if no string starts here."""
    if width := _LENGTH_BYTES.get(data[start : start + 1]):
        text = start + 1 + width
        return text + int.from_bytes(data[start + 1 : text], "little")
    match = _LONG_TEXT.match(data, start)
    return match.end() if match else 0


class Guarded(io.RawIOBase):
    """A pickle as a file that is checked as it is read, so that a bad one is refused early."""

    def __init__(self, data: bytes) -> None:
        self._pieces = _pieces(data)
        self._piece = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._piece.readinto(buffer):
            return count
        self._piece = io.BytesIO(next(self._pieces, b""))
        return self._piece.readinto(buffer)

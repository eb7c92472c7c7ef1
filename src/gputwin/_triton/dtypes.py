"""How Triton's element types are held in C.

Floats narrower than 32 bits are held as `float`, and rounded after each operation. They have their
own width only in memory and in a bit cast.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

from gputwin._triton.ir import POINTER, Unsupported

NARROW_FLOATS: dict[str, Any] = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
}
_FLOATS: dict[str, Any] = NARROW_FLOATS | {"f32": np.float32, "f64": np.float64}
_INTEGER_BITS = {"i1": 8, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64, POINTER: 64}


def is_float(element: str) -> bool:
    return element in _FLOATS


def bits(element: str) -> int:
    """In memory."""
    if element not in _FLOATS and element not in _INTEGER_BITS:
        raise Unsupported(f"the type {element}")
    return _INTEGER_BITS.get(element) or 8 * int(np.dtype(_FLOATS[element]).itemsize)


def held_as(element: str) -> str:
    """The element type that has the same form in memory as this one has in a variable."""
    return "f32" if element in NARROW_FLOATS else element


def stored_as(element: str) -> str:
    """The element type whose variables have the form that this one has in memory."""
    return f"i{bits(element)}" if element in NARROW_FLOATS else element


def c_type(element: str) -> str:
    return {"f32": "float", "f64": "double"}.get(held_as(element)) or f"int{bits(element)}_t"


def rounded(expression: str, element: str) -> str:
    if element in NARROW_FLOATS:
        return f"round_{element}({expression})"
    return f"({expression}) & 1" if element == "i1" else expression


def signed(name: str, element: str) -> str:
    return f"(-{name})" if element == "i1" else name


def unsigned(name: str, element: str) -> str:
    return f"(uint{bits(element)}_t){name}"


def to_bits(name: str, element: str) -> str:
    return f"{element}_to_bits({name})" if is_float(element) else name


def from_bits(name: str, element: str) -> str:
    return f"{element}_from_bits({name})" if is_float(element) else name


def literal(text: str, element: str) -> str:
    """A constant as MLIR prints it. It gives the bits of a float that has no short decimal."""
    text = text.removeprefix("dense<").removesuffix(">")
    if text.startswith(("[", '"')):
        raise Unsupported("a constant tensor whose elements differ")
    if not is_float(element):
        number = {"true": 1, "false": 0}[text] if text.isalpha() else int(text, 0)
        return f"(({c_type(element)}){number % (1 << 64)}ULL)"
    if text.startswith("0x"):
        value = float(np.array(int(text, 16), f"uint{bits(element)}").view(_FLOATS[element]))
    else:
        value = float(_FLOATS[element](float(text)))
    digits = value.hex() if math.isfinite(value) else str(value).upper().replace("INF", "INFINITY")
    return f"(({c_type(element)}){digits})"

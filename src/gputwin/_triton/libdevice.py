"""CUDA's libdevice in terms of C's math library. The templates are those of `elementwise.py`."""

import re

from gputwin._triton.ir import Unsupported

# C has these under the same name, with an f at the end for float32.
_SAME_IN_C = frozenset(
    [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atan2",
        "atanh",
        "cbrt",
        "ceil",
        "copysign",
        "cos",
        "cosh",
        "erf",
        "erfc",
        "exp",
        "exp10",
        "exp2",
        "expm1",
        "fabs",
        "fdim",
        "floor",
        "fma",
        "fmod",
        "hypot",
        "ilogb",
        "j0",
        "j1",
        "jn",
        "ldexp",
        "lgamma",
        "llrint",
        "llround",
        "log",
        "log10",
        "log1p",
        "log2",
        "logb",
        "nearbyint",
        "nextafter",
        "pow",
        "remainder",
        "rint",
        "round",
        "scalbn",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
        "tgamma",
        "trunc",
        "y0",
        "y1",
        "yn",
    ]
)
# These serve both widths. `libdevice.c` has the functions that C lacks.
_FOR_FLOATS = {
    "rsqrt": "1 / sqrt{f}({0})",
    "rcbrt": "1 / cbrt{f}({0})",
    "rhypot": "1 / hypot{f}({0}, {1})",
    "norm3d": "hypot(hypot({0}, {1}), {2})",
    "norm4d": "hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "rnorm3d": "1 / hypot(hypot({0}, {1}), {2})",
    "rnorm4d": "1 / hypot(hypot({0}, {1}), hypot({2}, {3}))",
    "powi": "pow({0}, {1})",
    "sinpi": "sine_of_pi_times({0})",
    "cospi": "sine_of_pi_times(0.5 - fabs(remainder({0}, 2)))",
    "erfinv": "inverse_erf({0})",
    "erfcinv": "inverse_erfc({0})",
    "erfcx": "scaled_erfc({0})",
    "normcdf": "erfc(-{0} * M_SQRT1_2) / 2",
    "normcdfinv": "-M_SQRT2 * inverse_erfc(2.0 * {0})",
    "cyl_bessel_i0": "modified_bessel(0, {0})",
    "cyl_bessel_i1": "modified_bessel(1, {0})",
    "saturate": "!({0} > 0) ? 0 : {0} > 1 ? 1 : {0}",
    "fdivide": "{0} / {1}",
}
_OTHERS = {
    **dict.fromkeys(("abs", "llabs"), "{0} < 0 ? -{0} : {0}"),
    **dict.fromkeys(("isnanf", "isnand"), "{0} != {0}"),
    **dict.fromkeys(("isinff", "isinfd"), "fabs{f}({0}) == INFINITY"),
    **dict.fromkeys(("finitef", "isfinited"), "fabs{f}({0}) < INFINITY"),
    **dict.fromkeys(("signbitf", "signbitd"), "copysign{f}(1, {0}) < 0"),
    **dict.fromkeys(("clz", "clzll"), "{0} ? __builtin_clzll({u0}) - 64 + {bits} : {bits}"),
    **dict.fromkeys(("popc", "popcll"), "__builtin_popcountll({u0})"),
    **dict.fromkeys(("ffs", "ffsll"), "__builtin_ffsll({u0})"),
    **dict.fromkeys(("brev", "brevll"), "reverse_bits({u0}) >> (64 - {bits})"),
    **dict.fromkeys(("float_as_int", "float_as_uint"), "f32_to_bits({0})"),
    **dict.fromkeys(("int_as_float", "uint_as_float"), "f32_from_bits({0})"),
    "double_as_longlong": "f64_to_bits({0})",
    "longlong_as_double": "f64_from_bits({0})",
    "double2hiint": "f64_to_bits({0}) >> 32",
    "double2loint": "f64_to_bits({0})",
    "hiloint2double": "f64_from_bits((uint64_t){0} << 32 | {u1})",
    "byte_perm": "permute_bytes((uint64_t){u1} << 32 | {u0}, {2})",
    "mulhi": "(int64_t){0} * {1} >> 32",
    "umulhi": "(uint64_t){u0} * {u1} >> 32",
    "mul64hi": "(__int128){0} * {1} >> 64",
    "umul64hi": "(unsigned __int128){u0} * {u1} >> 64",
    "mul24": "((int32_t)({u0} << 8) >> 8) * ((int32_t)({u1} << 8) >> 8)",
    "umul24": "({u0} & 0xFFFFFF) * ({u1} & 0xFFFFFF)",
    "hadd": "((int64_t){0} + {1}) >> 1",
    "rhadd": "((int64_t){0} + {1} + 1) >> 1",
    "uhadd": "((uint64_t){u0} + {u1}) >> 1",
    "urhadd": "((uint64_t){u0} + {u1} + 1) >> 1",
    "sad": "({0} > {1} ? {0} - {1} : {1} - {0}) + {2}",
    "usad": "({u0} > {u1} ? {u0} - {u1} : {u1} - {u0}) + {2}",
    "frsqrt_rn": "1 / sqrt({0})",
    "rcp64h": "1 / {0}",
}
# For each rounding suffix: C's rounding mode, and its function that rounds to a whole number.
_ROUNDINGS = {
    "rn": ("FE_TONEAREST", "rint"),
    "rz": ("FE_TOWARDZERO", "trunc"),
    "ru": ("FE_UPWARD", "ceil"),
    "rd": ("FE_DOWNWARD", "floor"),
}
_ARITHMETIC = {
    "add": "'*', {0}, 1, {1}",
    "sub": "'*', {0}, 1, -{1}",
    "mul": "'x', {0}, {1}, 0",
    "fma": "'*', {0}, {1}, {2}",
    "div": "'/', {0}, {1}, 0",
    "rcp": "'/', 1, {0}, 0",
    "sqrt": "'r', {0}, 0, 0",
}
_INTEGERS = {"int": (32, True), "uint": (32, False), "ll": (64, True), "ull": (64, False)}


def template(symbol: str, operands: int) -> str:
    name = symbol.removeprefix("__nv_").removeprefix("fast_")
    if symbol.startswith("__nv_"):
        if found := _OTHERS.get(name) or _with_rounding(name):
            return found
        for stem in name, name.removesuffix("f"):
            if stem in _SAME_IN_C:
                return f"{name}({', '.join(f'{{{n}}}' for n in range(operands))})"
            if stem in _FOR_FLOATS:
                return _FOR_FLOATS[stem]
    raise Unsupported(f"the external function {symbol}")


def saturated(number: str, bits: int, signed: bool) -> str:
    """A float as an integer, as PTX's `cvt` makes it. It has no conversion to 8 bits of its own."""
    return f"saturate_{'' if signed else 'u'}int{max(bits, 16)}({number})"


def _with_rounding(name: str) -> str | None:
    stem, _, suffix = name.rpartition("_")
    if suffix not in _ROUNDINGS:
        return None
    mode, to_whole = _ROUNDINGS[suffix]
    if match := re.fullmatch(r"([a-z]+)2([a-z]+)", stem):
        source, target = match.groups()
        if target in _INTEGERS:
            return saturated(to_whole + "({0})", *_INTEGERS[target])
        operand = "{u0}" if source.startswith("u") else "{0}"
        return f"round_in_mode({mode}, {int(target == 'float')}, '=', {operand}, 0, 0)"
    operation = "fma" if stem.startswith("fma") else stem[1:]
    single = stem.startswith("f") and stem != "fma"
    arguments = _ARITHMETIC.get(operation)
    return arguments and f"round_in_mode({mode}, {int(single)}, {arguments})"

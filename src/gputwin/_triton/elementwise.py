"""The C expression for one element of each elementwise operation."""

import re

from gputwin._triton import dtypes, libdevice
from gputwin._triton.dtypes import bits, signed, unsigned
from gputwin._triton.ir import Operation, Unsupported

# {0} is an operand as it is held, {s0} as a signed number and {u0} as an unsigned one. {f} ends the
# name of a C function for the type. Divisions by zero and long shifts give what PTX gives.
_TEMPLATES = {
    **dict.fromkeys(("arith.addi", "arith.addf"), "{0} + {1}"),
    **dict.fromkeys(("arith.subi", "arith.subf"), "{0} - {1}"),
    **dict.fromkeys(("arith.muli", "arith.mulf"), "{0} * {1}"),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), "{0} / {1}"),
    "arith.divsi": "{1} == 0 ? -1 : {s1} == -1 ? -{0} : {s0} / {s1}",
    "arith.divui": "{1} == 0 ? -1 : {u0} / {u1}",
    "arith.remsi": "{1} == 0 ? -1 : {s1} == -1 ? 0 : {s0} % {s1}",
    "arith.remui": "{1} == 0 ? -1 : {u0} % {u1}",
    "arith.remf": "fmod{f}({0}, {1})",
    "arith.negf": "-{0}",
    "arith.andi": "{0} & {1}",
    "arith.ori": "{0} | {1}",
    "arith.xori": "{0} ^ {1}",
    "arith.shli": "{u1} < {bits} ? {u0} << {u1} : 0",
    "arith.shrui": "{u1} < {bits} ? {u0} >> {u1} : 0",
    "arith.shrsi": "{s0} >> ({u1} < {bits} ? {u1} : {bits} - 1)",
    "arith.maxsi": "{s0} > {s1} ? {0} : {1}",
    "arith.minsi": "{s0} < {s1} ? {0} : {1}",
    "arith.maxui": "{u0} > {u1} ? {0} : {1}",
    "arith.minui": "{u0} < {u1} ? {0} : {1}",
    "arith.maxnumf": "({0} > {1}) | ({1} != {1}) ? {0} : {1}",
    "arith.minnumf": "({0} < {1}) | ({1} != {1}) ? {0} : {1}",
    "arith.maximumf": "({0} > {1}) | ({0} != {0}) ? {0} : {1}",
    "arith.minimumf": "({0} < {1}) | ({0} != {0}) ? {0} : {1}",
    "arith.select": "{0} ? {1} : {2}",
    **dict.fromkeys(("arith.extsi", "arith.sitofp", "arith.index_cast"), "{s0}"),
    **dict.fromkeys(("arith.extui", "arith.uitofp"), "{u0}"),
    **dict.fromkeys(("arith.trunci", "arith.extf", "arith.truncf"), "{0}"),
    **dict.fromkeys(("tt.int_to_ptr", "tt.ptr_to_int"), "{0}"),
    "math.absi": "{0} < 0 ? -{0} : {0}",
    "math.absf": "fabs{f}({0})",
    "math.rsqrt": "1 / sqrt{f}({0})",
    "math.fma": "fma{f}({0}, {1}, {2})",
    "tt.precise_sqrt": "sqrt{f}({0})",
    **{
        f"math.{name}": name + "{f}({0})"
        for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "erf", "floor", "ceil")
    },
}
# In the order of `arith.CmpIPredicate` and `arith.CmpFPredicate`.
_INTEGER_TESTS = (
    *("{0} == {1}", "{0} != {1}"),
    *(f"{{{kind}0}} {test} {{{kind}1}}" for kind in "su" for test in ("<", "<=", ">", ">=")),
)
_DIFFER, _ORDERED = "({0} < {1}) | ({0} > {1})", "({0} == {0}) & ({1} == {1})"
_FLOAT_TESTS = (
    *("0", *(f"{{0}} {test} {{1}}" for test in ("==", ">", ">=", "<", "<=")), _DIFFER, _ORDERED),
    *(f"!({_DIFFER})", *(f"!({{0}} {test} {{1}})" for test in ("<=", "<", ">=", ">", "=="))),
    *(f"!({_ORDERED})", "1"),
)
# Inline PTX of one instruction on float32, such as `tanh.approx.f32 $0, $1;`.
_INSTRUCTION = re.compile(
    r"[\s{]*(\w+)(?:\.(?:approx|ftz|rn|full))*\.f32\s+\$0(?:,\s*\$\d)+;[\s}]*"
)
_PTX = {
    "ex2": "exp2f({0})",
    "lg2": "log2f({0})",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrtf({0})",
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    **{name: name + "f({0})" for name in ("tanh", "sin", "cos", "sqrt")},
    "fma": "fmaf({0}, {1}, {2})",
}
_EXACT = "arith.select", "arith.extf", "arith.negf", "math.absf", "arith.bitcast", "tt.bitcast"
_ROUND_TO_ZERO = "0"


def expression(operation: Operation, operands: list[str]) -> str:
    """`operands` are C expressions that need no brackets, and have no effects."""
    elements = [operand.type.element for operand in operation.operands]
    result = operation.results[0].type.element if len(operation.results) == 1 else ""
    text = fill(_template(operation, elements, result), operands, elements)
    return text if operation.name in _EXACT else dtypes.rounded(text, result)


def fill(template: str, operands: list[str], elements: list[str]) -> str:
    names = {"f": "" if "f64" in elements else "f"}
    for n, (operand, element) in enumerate(zip(operands, elements, strict=True)):
        names |= {f"s{n}": signed(operand, element), f"u{n}": unsigned(operand, element)}
    return template.format(*operands, **names, bits=bits(elements[0]) if elements else 0)


def template_of(name: str) -> str:
    return _TEMPLATES[name]


def _template(operation: Operation, elements: list[str], result: str) -> str:
    match operation.name:
        case "arith.cmpi":
            return _INTEGER_TESTS[operation.integer("predicate")]
        case "arith.cmpf":
            return _FLOAT_TESTS[operation.integer("predicate")]
        case "arith.fptosi" | "arith.fptoui":
            return libdevice.saturated("{0}", bits(result), operation.name == "arith.fptosi")
        case "arith.bitcast" | "tt.bitcast":
            return dtypes.from_bits(dtypes.to_bits("{0}", elements[0]), result)
        case "tt.addptr":
            return f"{{0}} + (int64_t){{s1}} * {bits(operation.results[0].type.pointee) // 8}"
        case "tt.fp_to_fp":
            truncates = operation.attributes.get("rounding") == _ROUND_TO_ZERO
            return f"truncate_{result}({{0}})" if truncates else "{0}"
        case "tt.mulhiui":
            wide = "unsigned __int128" if result == "i64" else "uint64_t"
            return f"({wide}){{u0}} * {{u1}} >> {{bits}}"
        case "tt.clampf":
            keeps_nan = operation.attributes["propagateNan"] != "0"
            return ("{0} < {1}" if keeps_nan else "!({0} > {1})") + " ? {1} : {0} > {2} ? {2} : {0}"
        case "tt.extern_elementwise":
            return libdevice.template(operation.text("symbol"), len(elements))
        case "tt.elementwise_inline_asm":
            return _inline_ptx(operation.text("asm_string"), [*elements, result])
        case name if name in _TEMPLATES:
            return _TEMPLATES[name]
    raise Unsupported(f"the operation {operation.name}")


def _inline_ptx(code: str, elements: list[str]) -> str:
    if code.strip().startswith("griddepcontrol"):  # It only lets the next kernel start early.
        return "0"
    match = _INSTRUCTION.fullmatch(code)
    if not (match and match[1] in _PTX and set(elements) == {"f32"}):
        raise Unsupported(f"the inline assembly {' '.join(code.split())[:60]!r}")
    operands = (f"{{{int(number) - 1}}}" for number in re.findall(r"\$([1-9])", code))
    return _PTX[match[1]].format(*operands)

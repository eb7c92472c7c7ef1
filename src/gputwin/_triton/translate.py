"""Translating a kernel's IR to a C function that runs one program of its grid."""

import math
from typing import NamedTuple

from gputwin._triton import dtypes, elementwise, views
from gputwin._triton.accesses import Access
from gputwin._triton.emitter import Emitter, Variable, index_of, nested_loops, offset
from gputwin._triton.ir import Block, Module, Operation, Type, Unsupported, Value

_NO_EFFECT = "gpu.barrier", "ttg.barrier", "ttg.local_barrier", "llvm.intr.assume"
# By `tt.RMWOp`. An exchange keeps the second operand.
_ATOMICS = dict(
    enumerate(["andi", "ori", "xori", "addi", "addf", "maxsi", "minsi", "maxui", "minui"], start=1)
)
_TF32 = "0"  # Of `tt.InputPrecision`. The other modes are as exact as float32.


class Translation(NamedTuple):
    source: str
    scratch_bytes: int
    assertions: list[Operation]  # In the order of their numbers in the source.


def translate(module: Module, accesses: list[Access], has_tf32: bool) -> Translation:
    """Raises `Unsupported`. `runtime.h` declares what the source calls."""
    translator = _Translator(module, accesses, has_tf32)
    body, scratch_bytes = translator.kernel()
    head = "void program(struct thread *thread, const int64_t *arguments, char *scratch)"
    return Translation(f"{head} {{\n{body}\n}}\n", scratch_bytes, translator.assertions)


class _Translator:
    """The method for an operation such as `tt.load` is `_tt_load`."""

    def __init__(self, module: Module, accesses: list[Access], has_tf32: bool) -> None:
        self.assertions: list[Operation] = []
        self._module, self._has_tf32 = module, has_tf32
        self._sites = {access.operation: site for site, access in enumerate(accesses)}
        self._out = Emitter()
        self._variables: dict[Value, Variable] = {}

    def kernel(self) -> tuple[str, int]:
        given = []
        for position, argument in enumerate(self._module.kernel.regions[0][0].arguments):
            word, element = f"arguments[{position}]", argument.type.element
            if dtypes.is_float(element):  # They all come as doubles.
                word = dtypes.rounded(f"f64_from_bits({word})", element)
            given.append(self._scalar(argument.type, word))
        self._inline(self._module.kernel, given, [])
        return self._out.finish()

    def _scalar(self, type: Type, expression: str) -> Variable:
        return self._out.compute(type._replace(shape=()), [], lambda: expression)

    def _of(self, values: list[Value]) -> list[Variable]:
        return [self._variables[value] for value in values]

    def _declare(self, values: list[Value]) -> list[Variable]:
        return [self._out.declare(value.type) for value in values]

    def _block(self, block: Block, arguments: list[Variable]) -> list[Variable]:
        """Translates all but its terminator, and returns that one's operands."""
        self._variables.update(zip(block.arguments, arguments, strict=True))
        for operation in block.operations[:-1]:
            results = self._operation(operation, self._of(operation.operands))
            self._variables.update(zip(operation.results, results, strict=True))
        return self._of(block.operations[-1].operands)

    def _operation(self, op: Operation, operands: list[Variable]) -> list[Variable]:
        if op.name in _NO_EFFECT:
            return []
        if op.name in views.NAMES and op.results[0].type.shape:
            return [
                Variable(result.type, view=views.view(self._out, op, operands, number))
                for number, result in enumerate(op.results)
            ]
        if method := getattr(self, "_" + op.name.replace(".", "_"), None):
            return list(method(op, *operands))
        # This raises for what is not elementwise, whatever its results are.
        elementwise.expression(op, ["x"] * len(operands))
        build = lambda *elements: elementwise.expression(op, list(elements))  # noqa: E731
        return [self._out.compute(op.results[0].type, operands, build)]

    # Values that come from nowhere

    def _arith_constant(self, op: Operation) -> list[Variable]:
        type = op.results[0].type
        text = dtypes.literal(op.attributes.get("value", "0"), type.element)
        return [Variable(type, text, view=(lambda index: text) if type.shape else None)]

    def _ub_poison(self, op: Operation) -> list[Variable]:
        return [self._out.compute(op.results[0].type, [], lambda: "0")]

    def _tt_get_program_id(self, op: Operation) -> list[Variable]:
        return [self._scalar(op.results[0].type, f"thread->program[{op.integer('axis')}]")]

    def _tt_get_num_programs(self, op: Operation) -> list[Variable]:
        return [self._scalar(op.results[0].type, f"thread->launch->grid[{op.integer('axis')}]")]

    def _tt_unsplat(self, op: Operation, source: Variable) -> list[Variable]:
        first = self._out.element(source, index_of(source.type.shape))
        return [self._scalar(source.type, first)]

    def _tt_split(self, op: Operation, pair: Variable) -> list[Variable]:
        return [self._scalar(pair.type, self._out.element(pair, (half,))) for half in "01"]

    # Control flow

    def _inline(self, function: Operation, given: list[Variable], results: list[Variable]) -> None:
        out, blocks = self._out, function.regions[0]
        labels = {block.label: out.fresh_name("label") for block in blocks}
        arguments = {block.label: self._declare(block.arguments) for block in blocks[1:]}
        end = out.fresh_name("label")
        for block in blocks:
            out.control(f"{labels[block.label]}:;")
            operands, last = (
                self._block(block, arguments.get(block.label, given)),
                block.operations[-1],
            )
            if not last.successors:
                out.assign(results, operands)
                out.control(f"goto {end};")
                continue
            for number, (label, passed) in enumerate(last.branches()):
                is_conditional = len(last.successors) > 1 and number == 0
                out.control(f"if ({operands[0].name}) {{" if is_conditional else "{")
                out.assign(arguments[label], self._of(passed))
                out.control(f"goto {labels[label]}; }}")
        out.control(f"{end}:;")

    def _tt_call(self, op: Operation, *given: Variable) -> list[Variable]:
        results = self._declare(op.results)
        self._inline(self._module.functions[op.text("callee")], list(given), results)
        return results

    def _scf_if(self, op: Operation, condition: Variable) -> list[Variable]:
        results = self._declare(op.results)
        for head, region in zip((f"if ({condition.name}) {{", "else {"), op.regions, strict=True):
            self._out.control(head)
            if region:
                self._out.assign(results, self._block(region[0], []))
            self._out.control("}")
        return results

    def _scf_for(
        self, op: Operation, low: Variable, high: Variable, step: Variable, *first: Variable
    ) -> list[Variable]:
        carried, n = self._declare(op.results), self._out.fresh_name("n")
        self._out.assign(carried, list(first))
        head = f"for (int64_t {n} = {low.name}; {n} < {high.name}; {n} += {step.name})"
        with self._out.repeating(head):
            arguments = [self._scalar(low.type, n), *carried]
            self._out.assign(carried, self._block(op.regions[0][0], arguments))
        return carried

    def _scf_while(self, op: Operation, *first: Variable) -> list[Variable]:
        out, (test,), (body,) = self._out, *op.regions
        carried, results = self._declare(test.arguments), self._declare(op.results)
        out.assign(carried, list(first))
        polls = any(
            inner.name.startswith("tt.atomic") or inner.attributes.get("isVolatile") == "true"
            for inner in op.walk()
        )
        n = out.fresh_name("n")
        with out.repeating(f"for (int64_t {n} = 0;; ++{n})"):
            if polls:
                out.control(f"if ({n} > MOST_POLLS) return stop(thread, WAITS_FOR_EVER, 0);")
            condition, *passed = self._block(test, carried)
            out.assign(results, passed)
            out.control(f"if (!{condition.name}) break;")
            out.assign(carried, self._block(body, results))
        return results

    # Memory

    def _access(self, op: Operation, pointer: Variable, mask: Variable | None) -> str:
        """The arguments that the runtime's `load` and `store` begin with."""
        flags = self._out.array(mask) if mask else "NULL"
        size, row = pointer.type.size, next((n for n in pointer.type.shape[::-1] if n > 1), 1)
        width = dtypes.bits(pointer.type.pointee) // 8
        addresses = self._out.array(pointer)
        return f"thread, {self._sites[op]}, {addresses}, {flags}, {size}, {row}, {width}"

    def _tt_load(
        self,
        op: Operation,
        pointer: Variable,
        mask: Variable | None = None,
        other: Variable | None = None,
    ) -> list[Variable]:
        type, access = op.results[0].type, self._access(op, pointer, mask)
        raw = self._out.declare(Type(dtypes.stored_as(type.element), type.shape))
        self._out.statement(f"load({access}, {raw.array or '&' + raw.name});")
        if type.element in dtypes.NARROW_FLOATS:
            raw = self._out.compute(type, [raw], lambda x: dtypes.from_bits(x, type.element))
        if mask and other:
            return [self._out.compute(type, [mask, raw, other], "{} ? {} : {}".format)]
        return [raw]

    def _tt_store(
        self, op: Operation, pointer: Variable, value: Variable, mask: Variable | None = None
    ) -> list[Variable]:
        if (element := value.type.element) in dtypes.NARROW_FLOATS:
            raw = Type(dtypes.stored_as(element), value.type.shape)
            value = self._out.compute(raw, [value], lambda x: dtypes.to_bits(x, element))
        values = self._out.array(value)
        self._out.statement(f"store({self._access(op, pointer, mask)}, {values});")
        return []

    def _tt_atomic_rmw(
        self, op: Operation, pointer: Variable, value: Variable, mask: Variable | None = None
    ) -> list[Variable]:
        name = _ATOMICS.get(op.integer("atomic_rmw_op"))
        template = elementwise.template_of(f"arith.{name}") if name else "{1}"
        return [self._atomic(op, pointer, [value], mask, template)]

    def _tt_atomic_cas(self, op: Operation, pointer: Variable, *values: Variable) -> list[Variable]:
        element = op.results[0].type.element
        same = f"{dtypes.to_bits('{0}', element)} == {dtypes.to_bits('{1}', element)}"
        return [self._atomic(op, pointer, list(values), None, same + " ? {2} : {0}")]

    def _atomic(
        self,
        op: Operation,
        pointer: Variable,
        values: list[Variable],
        mask: Variable | None,
        template: str,
    ) -> Variable:
        """A kernel with atomics runs on one thread, so these need not be atomic."""
        out, type = self._out, op.results[0].type
        index, element, old = index_of(type.shape), type.element, out.declare(type)
        operands = [out.element(value, index) for value in (old, *values)]
        new = elementwise.fill(template, operands, [element] * len(operands))
        width, active = dtypes.bits(element), out.element(mask, index) if mask else "1"
        place = f"locate(thread, {self._sites[op]}, {out.element(pointer, index)}, {width // 8})"
        body = (
            f"int{width}_t *place = {active} ? {place} : NULL;\n"
            f"{operands[0]} = place ? {dtypes.from_bits('*place', element)} : 0;\n"
            f"if (place) *place = {dtypes.to_bits(f'({dtypes.rounded(new, element)})', element)};"
        )
        out.statement(nested_loops(type.shape, body))
        return old

    # Whole blocks

    def _tt_dot(self, op: Operation, a: Variable, b: Variable, total: Variable) -> list[Variable]:
        out, type = self._out, op.results[0].type
        wide = Type(dtypes.held_as(type.element), type.shape)
        tf32 = a.type.element == "f32" and op.attributes["inputPrecision"] == _TF32
        build = ("truncate_tf32({})" if tf32 and self._has_tf32 else "{}").format
        factors = [
            x
            if build("x") == "x" and dtypes.held_as(x.type.element) == wide.element
            else out.compute(Type(wide.element, x.type.shape), [x], build)
            for x in (a, b)
        ]
        arrays, result = ", ".join(map(out.array, [*factors, total])), out.declare(wide)
        sizes = math.prod(type.shape[:-2]), *type.shape[-2:], a.type.shape[-1]
        out.statement(f"dot_{wide.element}({result.array}, {arrays}, {str(sizes)[1:-1]});")
        if wide.element == type.element:
            return [result]
        return [out.compute(type, [result], lambda x: dtypes.rounded(x, type.element))]

    def _combine(
        self, op: Operation, arrays: list[Variable], left: str, right: str, to: str
    ) -> None:
        """Applies the operation's region to two elements of each array."""
        given = [self._scalar(a.type, f"{a.array}[{at}]") for at in (left, right) for a in arrays]
        for array, result in zip(arrays, self._block(op.regions[0][0], given), strict=True):
            self._out.statement(f"{array.array}[{to}] = {result.name};")

    def _copies(
        self, op: Operation, sources: tuple[Variable, ...]
    ) -> tuple[list[Variable], int, int]:
        """To work on in place. With the size of the operation's axis, and of all after it."""
        copies = [self._out.compute(source.type, [source], lambda x: x) for source in sources]
        for copy in copies:
            self._out.array(copy)
        shape, axis = sources[0].type.shape, op.integer("axis")
        return copies, shape[axis], math.prod(shape[axis + 1 :])

    def _tt_reduce(self, op: Operation, *sources: Variable) -> list[Variable]:
        """By halves, as a GPU's threads do. Every size of a block is a power of two."""
        out, (copies, length, inner) = self._out, self._copies(op, sources)
        shape, axis, span = sources[0].type.shape, op.integer("axis"), length * inner
        head = (
            f"for (long row = 0; row < {math.prod(shape)}; row += {span}) "
            f"for (long half = {span // 2}; half >= {inner}; half /= 2) "
            "INDEPENDENT for (long at = 0; at < half; ++at)"
        )
        with out.repeating(head):
            self._combine(op, copies, "row + at", "row + at + half", "row + at")
        index = index_of(op.results[0].type.shape)
        first = offset(shape, (*index[:axis], "0", *index[axis:]))
        return [
            out.compute(result.type, [], f"{copy.array}[{first}]".format)
            for result, copy in zip(op.results, copies, strict=True)
        ]

    def _tt_scan(self, op: Operation, *sources: Variable) -> list[Variable]:
        copies, length, inner = self._copies(op, sources)
        span, backwards = length * inner, op.attributes["reverse"] == "true"
        at = f"row + {span - 1} - step" if backwards else "row + step"
        head = (
            f"for (long row = 0; row < {sources[0].type.size}; row += {span}) "
            f"for (long step = {inner}; step < {span}; ++step)"
        )
        with self._out.repeating(head):
            self._combine(op, copies, f"{at} {'+' if backwards else '-'} {inner}", at, at)
        return copies

    def _tt_map_elementwise(self, op: Operation, *sources: Variable) -> list[Variable]:
        out, pack = self._out, op.integer("pack")
        arrays, results = list(map(out.array, sources)), self._declare(op.results)
        with out.repeating(f"for (long at = 0; at < {sources[0].type.size}; at += {pack})"):
            given = [
                self._scalar(source.type, f"{array}[at + {n}]")
                for source, array in zip(sources, arrays, strict=True)
                for n in range(pack)
            ]
            places = [(r.type, f"{r.array}[at + {n}]") for r in results for n in range(pack)]
            self._inline(op, given, [Variable(Type(t.element), place) for t, place in places])
        return results

    def _tt_histogram(
        self, op: Operation, source: Variable, mask: Variable | None = None
    ) -> list[Variable]:
        out, index = self._out, index_of(source.type.shape)
        counts = out.compute(op.results[0].type, [], lambda: "0")
        value, active = out.element(source, index), out.element(mask, index) if mask else "1"
        body = (
            f"if ({active} && (size_t){value} < {counts.type.size}) ++{out.array(counts)}[{value}];"
        )
        out.statement(nested_loops(source.type.shape, body))
        return [counts]

    # Debugging

    def _tt_assert(self, op: Operation, condition: Variable) -> list[Variable]:
        holds = self._out.element(condition, index_of(condition.type.shape))
        fail = f"return stop(thread, ASSERTION_FAILED, {len(self.assertions)});"
        self._out.statement(nested_loops(condition.type.shape, f"if (!{holds}) {fail}"))
        self.assertions.append(op)
        return []

    def _tt_print(self, op: Operation, *values: Variable) -> list[Variable]:
        """One line for each element, as Triton's `PrintOpToLLVM.cpp` has it."""
        prefix = "".join(f"\\{byte:03o}" for byte in op.text("prefix").replace("%", "%%").encode())
        program = ", ".join(f"thread->program[{axis}]" for axis in range(3))
        if not values:
            self._out.statement(f'printf("pid (%u, %u, %u){prefix}\\n", {program});')
        for number, value in enumerate(values):
            shape, element = value.type.shape, value.type.element
            text = self._out.element(value, index := index_of(shape))
            if op.attributes["hex"] == "true" or value.type.pointee:
                form = f"0x%0{dtypes.bits(element) // 4}lx"
                text = f"(long){dtypes.unsigned(dtypes.to_bits(text, element), element)}"
            elif dtypes.is_float(element):
                form = "%f"
            elif op.integers("isSigned")[number]:
                form, text = "%ld", f"(long){text}"
            else:
                form, text = "%lu", f"(long){dtypes.unsigned(text, element)}"
            places = ", ".join(f"%{len(str(size))}ld" for size in shape)
            operand = f"(operand {number}) " * (len(values) > 1)
            line = f'"pid (%u, %u, %u) idx ({places}){prefix}{operand}{form}\\n"'
            arguments = ", ".join([line, program, *(f"(long){i}" for i in index), text])
            self._out.statement(nested_loops(shape, f"printf({arguments});"))
        return []

    def _tt_dot_scaled(self, op: Operation, *operands: Variable) -> list[Variable]:
        raise Unsupported("tl.dot_scaled")

"""Telling from a program's source whether a loop can only end on a value from the device."""

import ast
import linecache
from collections.abc import Iterator

_Loop = ast.While | ast.For
_OWN_SCOPE = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda


def steered_loop(file: str, line: int, reads: set[int]) -> int | None:
    """The first line of the innermost loop around `line` whose every exit depends on `reads`.

    Those are the file's lines that read skipped values, themselves or through a call.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return None
    loops = [node for node in ast.walk(tree) if isinstance(node, _Loop) and _spans(node, {line})]
    for loop in reversed(loops):
        if isinstance(loop, ast.While) or _counts_for_ever(loop):
            flow, exits = _Flow(loop, reads), list(_exits(loop))
            if exits and all(any(map(flow.reaches, conditions)) for conditions in exits):
                return loop.lineno
    return None


def _spans(node: ast.stmt | ast.expr, lines: set[int]) -> bool:
    return any(node.lineno <= line <= (node.end_lineno or node.lineno) for line in lines)


def _counts_for_ever(loop: ast.For) -> bool:
    called = ast.unparse(loop.iter.func) if isinstance(loop.iter, ast.Call) else ""
    return called in ("count", "itertools.count")


def _exits(loop: _Loop) -> Iterator[list[ast.expr]]:
    """For each way out of a loop, the conditions that must all hold to take it."""
    if isinstance(loop, ast.While) and not isinstance(loop.test, ast.Constant):
        yield from ([part] for part in _operands(loop.test, ast.And))
    for statement, conditions, nested in _statements(loop, [], nested=False):
        leaves = isinstance(statement, ast.Return) or (
            isinstance(statement, ast.Break) and not nested
        )
        if leaves and conditions:
            for way in _operands(conditions[-1], ast.Or):
                yield [*conditions[:-1], *_operands(way, ast.And)]


def _operands(test: ast.expr, operator: type[ast.boolop]) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, operator) else [test]


def _statements(
    parent: ast.AST, conditions: list[ast.expr], nested: bool
) -> Iterator[tuple[ast.AST, list[ast.expr], bool]]:
    """Each with the tests of the `if`s around it, and whether an inner loop holds it."""
    for node in ast.iter_child_nodes(parent):
        if not isinstance(node, (*_OWN_SCOPE, ast.expr)):
            yield node, conditions, nested
            inner = [*conditions, node.test] if isinstance(node, ast.If) else conditions
            yield from _statements(node, inner, nested or isinstance(node, _Loop))


class _Flow:
    """The variables of a loop's body that the values read flow into."""

    def __init__(self, loop: _Loop, reads: set[int]) -> None:
        self._reads = reads
        self._variables: set[str] = set()
        self._counters = {ast.unparse(loop.target)} if isinstance(loop, ast.For) else set()
        for node in ast.walk(loop):
            if isinstance(node, ast.AugAssign) and isinstance(node.value, ast.Constant):
                self._counters.add(ast.unparse(node.target))
        known = -1
        while known < len(self._variables):
            known = len(self._variables)
            for statement, conditions, _ in _statements(loop, [], nested=False):
                self._follow(statement, conditions)

    def reaches(self, node: ast.expr) -> bool:
        # A line that reads may also test a limit, as in `while error.item() > 0 and i < 100`.
        is_limit = isinstance(node, ast.Compare) and any(
            ast.unparse(side) in self._counters or ast.unparse(side).startswith("len(")
            for side in (node.left, *node.comparators)
        )
        reads = _spans(node, self._reads) and not is_limit
        return reads or not self._variables.isdisjoint(_variables(node))

    def _follow(self, statement: ast.AST, conditions: list[ast.expr]) -> None:
        match statement:
            case ast.Assign(targets=targets, value=value):
                pass
            case (
                ast.AugAssign(target=target, value=value)
                | ast.AnnAssign(target=target, value=ast.expr() as value)
                | ast.Expr(value=ast.Call(func=ast.Attribute(value=target)) as value)
            ):
                targets = [target]
            case _:
                return
        if any(map(self.reaches, [value, *conditions])):
            self._variables.update(name for target in targets for name in _variables(target))


def _variables(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name) or (
        isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    ):
        yield ast.unparse(node)
    elif not (isinstance(node, ast.Call) and ast.unparse(node.func) == "len"):  # That only counts.
        for child in ast.iter_child_nodes(node):
            yield from _variables(child)

"""What a program does with the facts that it reads about its card, judged from its source."""

import ast
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator

from gputwin._analysis.fit import CardUse
from gputwin._checks.findings import shorten
from gputwin._runtime.card_reads import Fact

_OUTPUT = re.compile(r"(.*\.)?(\w*print\w*|debug|info|warn(ing)?|log|write)")
_FORMATTING = {"round", "int", "float", "str", "repr", "format"}
_TESTS = {"startswith", "endswith", "find", "get", "match", "search", "fullmatch"}
_SOURCES = {
    Fact.MEMORY: {"total_memory", "mem_get_info", "get_memory_info", "nvmlDeviceGetMemoryInfo"},
    Fact.NAME: {"name", "gcnArchName", "get_device_name", "nvmlDeviceGetName"},
    Fact.CAPABILITY: {
        "major",
        "minor",
        "get_device_capability",
        "nvmlDeviceGetCudaComputeCapability",
    },
}


def of_reads(reads: Iterable[tuple[str, str, int]]) -> CardUse:
    found: dict[str, str] = {}
    for fact, file, line in reads:
        place = f"{shorten(file)}:{line}" if line else file
        uses = _uses(Fact(fact), file, line)
        if uses is None or not all(map(_is_printed, uses)):
            found.setdefault(f"uses_{fact}", place)
        if fact == Fact.NAME and any(map(_is_tested, uses or ())):
            found.setdefault("tests_name", place)
    return CardUse(**found)


Use = list[ast.AST]  # An expression, and then all that contains it.


def _uses(fact: Fact, file: str, line: int) -> list[Use] | None:
    """Where the value that a line reads ends up, through plain variables. None if unknown."""
    try:
        everything = list(_walk([ast.parse("".join(linecache.getlines(file)))]))
    except (SyntaxError, ValueError, RecursionError):
        return None
    pending = [
        use
        for use in everything
        if isinstance(node := use[0], ast.Attribute | ast.Name)
        and node.lineno <= line <= (node.end_lineno or line)
        and ast.unparse(node).rpartition(".")[2] in _SOURCES[fact]
    ]
    if not pending:
        return None
    uses, followed = [], set[str]()
    while pending:
        use = pending.pop()
        if not (variables := _assigned_to(use)) or _is_tested(use):
            uses.append(use)
        new = variables - followed
        followed |= new
        loads = [
            other
            for other in everything
            if isinstance(name := other[0], ast.Name) and isinstance(name.ctx, ast.Load)
            if name.id in new
        ]
        if new and not loads:  # Another file may import it.
            uses.append(use)
        pending += loads
    return uses


def _walk(use: Use) -> Iterator[Use]:
    yield use
    for child in ast.iter_child_nodes(use[0]):
        yield from _walk([child, *use])


def _expression(use: Use) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node with its parent, outwards, up to the statement."""
    for node, parent in itertools.pairwise(use):
        if isinstance(node, ast.stmt):
            return
        yield node, parent


def _assigned_to(use: Use) -> set[str]:
    """The variables of `a, b = ...`, if the value goes nowhere else on its way there."""
    steps = list(_expression(use))
    statement = steps[-1][1]
    if not isinstance(statement, ast.Assign) or any(_is_argument(*step) for step in steps):
        return set()
    targets = [t for target in statement.targets for t in getattr(target, "elts", [target])]
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return names if all(isinstance(target, ast.Name) for target in targets) else set()


def _is_argument(node: ast.AST, parent: ast.AST) -> bool:
    """Of a call that does more than format it."""
    if not isinstance(parent, ast.Call) or node is parent.func:
        return False
    return ast.unparse(parent.func).rpartition(".")[2] not in _FORMATTING


def _is_printed(use: Use) -> bool:
    """Whether it is only formatted on its way to a statement such as `print(...)`."""
    steps = list(_expression(use))
    calls = [parent for node, parent in steps if _is_argument(node, parent)]
    last, statement = steps[-1]
    is_output = isinstance(last, ast.Call) and _OUTPUT.fullmatch(ast.unparse(last.func))
    return isinstance(statement, ast.Expr) and calls == [last] and bool(is_output)


def _is_tested(use: Use) -> bool:
    return not _is_printed(use) and any(
        isinstance(parent, ast.Compare | ast.Match)
        or (isinstance(parent, ast.Subscript) and node is parent.slice)
        or (isinstance(parent, ast.Call) and getattr(parent.func, "attr", "") in _TESTS)
        for node, parent in _expression(use)
    )

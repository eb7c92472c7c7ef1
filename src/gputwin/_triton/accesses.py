"""Which of a kernel's arguments each load, store and atomic goes through, told from its IR."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from gputwin._triton.ir import POINTER, Module, Operation, Value

# Whether each reads, and whether it writes.
_MEMORY_OPERATIONS = {
    "tt.load": (True, False),
    "tt.store": (False, True),
    "tt.atomic_rmw": (True, True),
    "tt.atomic_cas": (True, True),
}


class Access(NamedTuple):
    operation: Operation
    reads: bool
    writes: bool
    arguments: tuple[int, ...]  # The positions of those that its pointer may come from.
    anywhere: bool  # The pointer may also have been made from an integer, as from a table of them.


def find_accesses(module: Module) -> list[Access]:
    sources: dict[Value, list[Value]] = collections.defaultdict(list)
    operations = [op for function in module.functions.values() for op in function.walk()]
    for operation in operations:
        for target, source in _flows(module, operation):
            if target.type.element == source.type.element == POINTER:
                sources[target].append(source)
    positions = {value: n for n, value in enumerate(module.kernel.regions[0][0].arguments)}
    accesses = []
    for operation in operations:
        if operation.name in _MEMORY_OPERATIONS:
            seen, pending = set(), [operation.operands[0]]
            while pending:
                if (value := pending.pop()) not in seen:
                    seen.add(value)
                    pending += sources[value]
            origins = {value for value in seen if not sources[value]}
            arguments = tuple(sorted(positions[value] for value in origins & positions.keys()))
            uses = _MEMORY_OPERATIONS[operation.name]
            accesses.append(Access(operation, *uses, arguments, len(origins) > len(arguments)))
    return accesses


def _flows(module: Module, operation: Operation) -> Iterator[tuple[Value, Value]]:
    """Pairs of a value and one that it may be a copy of, or be computed from."""
    blocks = [block for region in operation.regions for block in region]
    ends = [block.operations[-1] for block in blocks if block.operations]
    pairs: list[tuple[list[Value], list[Value]]] = []
    match operation.name:
        case "scf.for":
            for carried in blocks[0].arguments[1:], operation.results:
                pairs += [(carried, operation.operands[3:]), (carried, ends[0].operands)]
        case "scf.while":
            pairs += [
                (blocks[0].arguments, given) for given in (operation.operands, ends[1].operands)
            ]
            pairs += [(to, ends[0].operands[1:]) for to in (blocks[1].arguments, operation.results)]
        case "scf.if":
            pairs += [(operation.results, end.operands) for end in ends]
        case "tt.func":
            by_label = {block.label: block for block in blocks}
            branches = [branch for end in ends if end.successors for branch in end.branches()]
            pairs += [(by_label[label].arguments, passed) for label, passed in branches]
        case "tt.call":
            callee = module.functions[operation.text("callee")]
            pairs.append((callee.regions[0][0].arguments, operation.operands))
            pairs += [
                (operation.results, o.operands) for o in callee.walk() if o.name == "tt.return"
            ]
        case name if name not in _MEMORY_OPERATIONS:
            yield from ((r, operand) for r in operation.results for operand in operation.operands)
    for targets, values in pairs:
        yield from zip(targets, values, strict=True)

"""Operations that only rearrange a block's elements, as maps from an index to an expression."""

import math
from collections.abc import Callable

from gputwin._triton.emitter import Emitter, Index, Variable, offset
from gputwin._triton.ir import Operation

NAMES = frozenset(
    f"tt.{name}"
    for name in [
        "splat",
        "broadcast",
        "expand_dims",
        "trans",
        "reshape",
        "make_range",
        "join",
        "split",
        "cat",
        "gather",
    ]
)


def view(
    out: Emitter, operation: Operation, sources: list[Variable], number: int
) -> Callable[[Index], str]:
    """Of the operation's result of that number."""
    shape = operation.results[number].type.shape

    def read(source: int, index: Index) -> str:
        return out.element(sources[source], index)

    def element(index: Index) -> str:
        match operation.name:
            case "tt.make_range":
                return f"((int32_t)({operation.integer('start')} + {index[0]}))"
            case "tt.splat":
                return read(0, ())
            case "tt.broadcast":
                sizes = sources[0].type.shape
                return read(
                    0, tuple("0" if n == 1 else i for n, i in zip(sizes, index, strict=True))
                )
            case "tt.expand_dims":
                axis = operation.integer("axis")
                return read(0, index[:axis] + index[axis + 1 :])
            case "tt.trans":
                order = operation.integers("order")
                return read(0, tuple(index[order.index(dim)] for dim in range(len(order))))
            case "tt.reshape":
                flat, sizes = offset(shape, index), sources[0].type.shape
                strides = [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
                parts = zip(strides, sizes, strict=True)
                return read(0, tuple(f"((size_t)({flat}) / {s} % {n})" for s, n in parts))
            case "tt.join":
                return f"({index[-1]} ? {read(1, index[:-1])} : {read(0, index[:-1])})"
            case "tt.split":
                return read(0, (*index, str(number)))
            case "tt.cat":
                half = sources[0].type.shape[0]
                within = (f"({index[0]} % {half})", *index[1:])
                return f"({index[0]} < {half} ? {read(0, within)} : {read(1, within)})"
        axis = operation.integer("axis")  # Of `tt.gather`, whose index must stay inside the block.
        chosen = f"((size_t){read(1, index)} % {sources[0].type.shape[axis]})"
        return read(0, (*index[:axis], chosen, *index[axis + 1 :]))

    return element

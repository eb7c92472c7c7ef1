"""What a family's module needs to declare its rules."""

from gputwin._pytorch.ops.rules import passes
from gputwin._pytorch.ops.rules.binding import Operator, Outs
from gputwin._pytorch.ops.rules.dtypes import (
    HALF_TYPES,
    accumulator_size,
    not_implemented,
    timed_dtype,
    type_name,
)
from gputwin._pytorch.ops.rules.family import (
    Arithmetic,
    Family,
    HostAccess,
    Indexing,
    Primitive,
    Route,
    When,
    require,
)
from gputwin._pytorch.ops.rules.scratch import Scratch, meta_tensor
from gputwin._pytorch.ops.rules.target import Target
from gputwin._units import ceil_div

__all__ = [
    "HALF_TYPES",
    "Arithmetic",
    "Family",
    "HostAccess",
    "Indexing",
    "Operator",
    "Outs",
    "Primitive",
    "Route",
    "Scratch",
    "Target",
    "When",
    "accumulator_size",
    "ceil_div",
    "meta_tensor",
    "not_implemented",
    "passes",
    "require",
    "timed_dtype",
    "type_name",
]

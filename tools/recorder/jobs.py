"""What a recording asks of a process that has torch. The recorder itself never imports it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Job:
    """Calls of one function, in order, in a process that has not yet initialized CUDA.

    If a call ends the process or its CUDA context, the rest go on in a new one.
    """

    function: str  # As `module:name`.
    calls: dict[str, list[Any]]  # The arguments of each, under the key that its result gets.
    env: dict[str, str] = field(default_factory=dict)
    gib: float = 0  # The GPU memory that it needs.
    seconds: int = 600  # For each call.
    imports: list[str] = field(default_factory=list)  # Slow ones, to be done before forking.


def isolated(function: str, calls: dict[str, list[Any]], **options: Any) -> list[Job]:
    """A process for each call."""
    return [Job(function, {key: arguments}, **options) for key, arguments in calls.items()]


def has_failed(result: Any) -> bool:
    """Whether the call gave no result. An error that a probe set out to record is a result."""
    return isinstance(result, dict) and "failed" in result

"""Where two JSON values differ."""

from collections.abc import Iterator
from typing import Any

ABSENT = "(absent)"


def differences(left: Any, right: Any, place: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each innermost place that differs, with both values there."""
    if left == right:
        return
    if isinstance(left, dict) and isinstance(right, dict):
        for key in left | right:
            yield from differences(left.get(key, ABSENT), right.get(key, ABSENT), f"{place}/{key}")
    elif isinstance(left, list) and isinstance(right, list) and len(left) == len(right):
        for index, pair in enumerate(zip(left, right, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    else:
        yield place, left, right


def describe(found: list[tuple[str, Any, Any]], sides: tuple[str, str], most: int = 3) -> str:
    lines = [
        f"  {place}: {sides[0]} {str(left)[:200]}, {sides[1]} {str(right)[:200]}"
        for place, left, right in found[:most]
    ]
    if len(found) > most:
        lines.append(f"  and {len(found) - most} more")
    return "\n".join(lines)

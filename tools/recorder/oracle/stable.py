"""A recording, less what differs from run to run or from build to build."""

import itertools
import re
from typing import Any

_MASKS = [
    (re.compile(r"0x[0-9a-f]{9,}"), "ADDRESS"),
    (re.compile(r" \(Triggered internally at .*?\)"), ""),
    (re.compile(r"(INTERNAL ASSERT FAILED) at \S+,"), r"\1,"),
    (re.compile(r"(This could be because the operator).*", re.DOTALL), r"\1"),
]
_SPLIT_TOTALS = re.compile(r"inactive_split.*(?<!current)$")  # The order of frees shows in these.
# In this kind of trace, torch up to 2.12 carries out deferred frees in the order of a hash table.
_DEFERS_FREES = "pools_tight"


def stable(value: Any) -> Any:
    if isinstance(value, str):
        for pattern, replacement in _MASKS:
            value = pattern.sub(replacement, value)
        return value
    if isinstance(value, list):
        return [stable(each) for each in value]
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("events"), list):
        value = without_split_totals(value) | {"events": _with_frees_sorted(value["events"])}
    if value.get("profile") == _DEFERS_FREES:
        value = without_split_totals(value)
    return {key: stable(each) for key, each in value.items()}


def without_split_totals(value: dict[str, Any]) -> dict[str, Any]:
    """An object that held nothing else goes too."""
    kept = {
        key: without_split_totals(each) if isinstance(each, dict) else each
        for key, each in value.items()
        if not _SPLIT_TOTALS.match(key)
    }
    return {key: each for key, each in kept.items() if each != {} or value[key] == {}}


def _with_frees_sorted(events: list[list[Any]]) -> list[list[Any]]:
    """On leaving `autocast`, its cached casts are freed in the order of a hash table."""
    runs = itertools.groupby(events, _is_free_between_operators)
    return [event for loose, run in runs for event in (sorted(run, key=str) if loose else run)]


def _is_free_between_operators(event: list[Any]) -> bool:
    action, _, _, operators = event
    return action == "free" and "aten::" not in operators

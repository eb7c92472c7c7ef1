"""What one JSON value changes in another. `tests/data/README.md` describes the format."""

from typing import Any


def patch(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        changed = {key: patch(old.get(key), new[key]) for key in new if old.get(key) != new[key]}
        return changed | {key: None for key in old if key not in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        changed = {str(index): each for index, each in enumerate(new) if each != old[index]}
        if 2 * len(changed) < len(new):
            return changed
    return new

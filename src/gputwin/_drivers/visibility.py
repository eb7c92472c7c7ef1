"""`CUDA_VISIBLE_DEVICES`."""

from collections.abc import Sequence


def visible(setting: str | None, uuids: Sequence[str]) -> list[int]:
    """The devices that a value of the variable selects, in its order.

    CUDA stops at the first entry that names no device, and a repeated one hides them all.
    """
    if setting is None:
        return list(range(len(uuids)))
    chosen: list[int] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.startswith("GPU-"):
            named = [n for n, uuid in enumerate(uuids) if uuid.startswith(entry[4:])]
        else:
            digits = entry[: len(entry) - len(entry.lstrip("0123456789"))]
            named = [int(digits)] if digits and int(digits) < len(uuids) else []
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen

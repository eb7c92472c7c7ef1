"""Takes out of a recording what identifies the machine that made it."""

import re
from typing import Any

_HEX = "[0-9a-fA-F]"
_REPLACEMENTS = [
    # Folders go and the file's name stays. A URL's slashes follow a colon, a slash or a word.
    (re.compile(r"(?<![\w:/.)\]])/(?:[\w.+@~-]+/)+"), ".../"),
    (re.compile(rf"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}"), "UUID"),
    (re.compile(r"(pci_\w+_id=|\"pciDeviceId\": ?)\d+"), r"\g<1>0"),
    (re.compile(r"\bProcess \d+ has"), "Process 0 has"),
]


def redact(value: Any) -> Any:
    """Removes folders, GPU UUIDs, PCI addresses and process ids from every text in a value."""
    if isinstance(value, dict):
        return {key: redact(each) for key, each in value.items()}
    if isinstance(value, list):
        return [redact(each) for each in value]
    if isinstance(value, str):
        for pattern, replacement in _REPLACEMENTS:
            value = pattern.sub(replacement, value)
    return value

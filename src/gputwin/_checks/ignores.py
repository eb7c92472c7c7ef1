"""The findings that a user has chosen to ignore, by `--ignore` or in pyproject.toml."""

import fnmatch
import os
from collections.abc import Iterable
from typing import NamedTuple

from gputwin._checks.findings import Finding, known_kind


class Ignore(NamedTuple):
    kind: str
    glob: str
    root: str  # The folder that a relative glob starts from.

    @classmethod
    def parse(cls, text: str, root: str) -> "Ignore":
        kind, colon, glob = map(str.strip, text.partition(":"))
        if colon and not glob:
            raise ValueError(f"{text!r} has no pattern of files after its colon")
        return cls(known_kind(kind), glob.removeprefix("./") or "*", root)

    def covers(self, finding: Finding) -> bool:
        """A pattern matches a file's whole path, its path from the root, or any tail of that."""
        patterns = self.glob, f"*/{self.glob}", f"*/{self.glob.rstrip('/')}/*"
        return finding.kind == self.kind and any(
            fnmatch.fnmatchcase(name, pattern)
            for place in finding.locations
            for name in (place.file, os.path.relpath(place.file, self.root))
            for pattern in patterns
        )


def ignores(given: Iterable[str], folder: str) -> list[Ignore]:
    """Those given, and those of the nearest pyproject.toml. Raises ValueError with the cause."""
    rules = [Ignore.parse(text, folder) for text in given]
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == os.path.dirname(folder):
            return rules
        folder = os.path.dirname(folder)
    try:
        return rules + [Ignore.parse(text, folder) for text in _configured(path)]
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None


def _configured(path: str) -> list[str]:
    with open(path, "rb") as file:
        data = file.read()
    if b"gputwin" not in data:  # A fault in it is then another tool's to report.
        return []
    import tomllib

    tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    table = tools.get("gputwin", {}) if isinstance(tools, dict) else {}
    if not isinstance(table, dict):
        raise ValueError("tool.gputwin must be a table")
    if unknown := sorted(table.keys() - {"ignore"}):
        raise ValueError(f"[tool.gputwin] has no setting {unknown[0]!r}, only 'ignore'")
    texts = table.get("ignore", [])
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise ValueError('ignore must be a list of strings, as in ["stream-race:legacy/*.py"]')
    return texts

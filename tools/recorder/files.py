"""Recordings on disk. The same value always gives the same bytes."""

import gzip
import json
from pathlib import Path
from typing import Any


def write(path: Path, value: Any) -> None:
    """Text is written as it is, and any other value as JSON."""
    if isinstance(value, str):
        data = value.encode()
    elif path.suffix == ".gz":
        data = gzip.compress(json.dumps(value, separators=(",", ":")).encode(), mtime=0)
    else:
        data = f"{json.dumps(value, indent=1)}\n".encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def read(path: Path) -> Any:
    data = path.read_bytes()
    if path.suffix == ".txt":
        return data.decode()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)

"""Starting processes that know nothing of the test process's own virtual GPUs."""

import gzip
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

DATA = Path(__file__).parent / "data"
GPUTWIN = [sys.executable, "-m", "gputwin"]


def environment(**changes):
    kept = {
        name: value
        for name, value in os.environ.items()
        if name not in ("PYTHONPATH", "USE_HUB_KERNELS", "TORCHINDUCTOR_CACHE_DIR")
        and (name == "GPUTWIN_CACHE_DIR" or not name.startswith("GPUTWIN_"))
    }
    kept["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), kept.get("PATH", "")])
    return kept | {name: str(value) for name, value in changes.items()}


def call(*command, env=None, **options):
    words = [str(word) for word in command]
    env = environment(**(env or {}))
    return subprocess.run(words, env=env, capture_output=True, text=True, timeout=300, **options)


def gputwin(*arguments, **options):
    return call(*GPUTWIN, *arguments, **options)


def python(code, **options):
    return call(sys.executable, "-c", textwrap.dedent(code), **options)


def output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def script(folder, code, name="program.py"):
    path = Path(folder, name)
    path.write_text(textwrap.dedent(code))
    return path


def reported(folder, code, *flags, **options):
    """Run a program under `gputwin run`, and return the process and its report."""
    report = Path(folder, "report.json")
    done = gputwin("run", "--json", report, *flags, script(folder, code), **options)
    return done, json.loads(report.read_text())


def recorded(name, release=None):
    """A file of `DATA`, as a release of torch such as "2.10" gives it. The default is 2.14."""
    value, changes = _read(DATA / name), DATA / f"releases/{release}/{name}"
    return _patched(value, _read(changes)) if changes.exists() else value


def fact(name, release=None):
    return recorded(f"facts/{name}", release)


def _read(path):
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return data.decode() if path.suffix == ".txt" else json.loads(data)


def _patched(value, changes):
    if isinstance(changes, dict) and isinstance(value, list):
        return [changes.get(str(index), item) for index, item in enumerate(value)]
    if isinstance(changes, dict) and isinstance(value, dict):
        merged = value | {key: _patched(value.get(key), each) for key, each in changes.items()}
        return {key: each for key, each in merged.items() if changes.get(key, key) is not None}
    return changes


def assert_books_balance(segments, stats):
    """The statistics of one device must follow from its segments."""
    blocks = [block for segment in segments for block in segment["blocks"]]
    allocated = [block for block in blocks if block["state"] == "active_allocated"]
    active = [block for block in blocks if block["state"] != "inactive"]
    whole = [segment for segment in segments if not segment["is_expandable"]]
    split = [
        b for s in whole if len(s["blocks"]) > 1 for b in s["blocks"] if b["state"] == "inactive"
    ]
    expected = {
        "allocation": len(allocated),
        "allocated_bytes": sum(block["size"] for block in allocated),
        "active": len(active),
        "active_bytes": sum(block["size"] for block in active),
        "requested_bytes": sum(block["requested_size"] for block in active),
        "reserved_bytes": sum(segment["total_size"] for segment in segments),
        "segment": len(whole),
        "inactive_split": len(split),
        "inactive_split_bytes": sum(block["size"] for block in split),
    }
    assert {name: stats[name]["all"]["current"] for name in expected} == expected
    for segment in segments:
        address, previous = segment["address"], None
        for block in segment["blocks"]:
            assert block["address"] == address and block["size"] > 0
            assert not previous == block["state"] == "inactive", "free neighbours were not merged"
            address, previous = address + block["size"], block["state"]

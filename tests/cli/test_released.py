"""Files of version 0.1.0 still open, and reports keep the keys and types that it wrote."""

import json
import shutil

import pytest
from support import DATA, gputwin

from gputwin._checks.ignores import ignores

RELEASED = DATA / "released"
COMMANDS = {
    "run": ("--gpu", "t4", "train.py", 8, "faults"),
    "replay": ("run.pickle",),
    "fit": ("--search", "batch=1:2", "train.py", "{batch}"),
}


def typed_keys(value, path=""):
    """Each path in a report, with its type. A null says nothing of a key's type."""
    found = {(path, "any")} | ({(path, type(value).__name__)} if value is not None else set())
    if isinstance(value, dict):
        found = found.union(*(typed_keys(item, f"{path}.{key}") for key, item in value.items()))
    elif isinstance(value, list):
        found = found.union(*(typed_keys(item, f"{path}[]") for item in value))
    return found


def reports(command, tmp_path):
    """The released report, and today's from the same command."""
    folder = shutil.copytree(RELEASED, tmp_path / "job")
    done = gputwin(command, "--json", tmp_path / "new.json", *COMMANDS[command], cwd=folder)
    old = json.loads((RELEASED / f"{command}.json").read_text())
    assert done.returncode == old["exit_code"], done.stderr
    return old, json.loads((tmp_path / "new.json").read_text())


def assert_kept(old, new):
    """Every value of `old` is in `new`, which may have more keys."""
    if isinstance(old, dict):
        for key in old:
            assert_kept(old[key], new[key])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_kept(*pair)
    else:
        assert old == new


@pytest.mark.parametrize("command", COMMANDS)
def test_a_report_keeps_every_released_key_and_its_type(command, tmp_path):
    old, new = reports(command, tmp_path)
    assert new["schema"] == old["schema"] == 1
    del old["caveats"][len(new["caveats"]) :]  # Random numbers no longer need theirs.
    assert typed_keys(old) - typed_keys(new) == set()


def test_a_released_snapshot_replays_to_the_released_figures(tmp_path):
    old, new = reports("replay", tmp_path)
    assert_kept(old["devices"], new["devices"])


def test_released_settings_are_read_whole():
    rules = [(rule.kind, rule.glob) for rule in ignores([], str(RELEASED))]
    assert rules == [("memory-growth", "*"), ("stream-race", "legacy/*.py")]

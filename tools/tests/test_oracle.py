"""The recordings in the repository, against the oracle. This needs a CUDA wheel of torch."""

import sys

import pytest

from tools.recorder.oracle import remake
from tools.recorder.oracle.build import NoCudaWheelError, oracle
from tools.recorder.oracle.patches import patch
from tools.recorder.target import DATA

# Not recordings: programs, and figures that others published.
WRITTEN = "README.md", "bugs/", "hardware/", "released/"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    try:
        return oracle(sys.executable, tmp_path_factory.mktemp("oracle"))
    except NoCudaWheelError as error:
        pytest.skip(str(error))


def test_the_installed_release_gives_what_is_recorded_of_it(target, monkeypatch):
    for name in "PYTHONPATH", "GPUTWIN_ACTIVE":  # They may start gputwin.
        monkeypatch.delenv(name, raising=False)
    assert remake.remake(target, ["oom_message", "blas_workspaces", "short_ties"], check=True)


def test_every_recording_in_the_repository_has_a_recorder():
    names = {str(path.relative_to(DATA)) for path in DATA.rglob("*") if path.is_file()}
    names = {name.split("/", 2)[2] if name.startswith("releases/") else name for name in names}
    names = {name for name in names if not name.startswith(WRITTEN)}
    assert names == remake.catalog("2.14.1").keys()


def test_a_patch_holds_only_what_changed():
    old = {"same": 1, "gone": 2, "cases": [[1], [2], [3]], "nested": {"a": 1, "b": 2}}
    new = {"same": 1, "added": 3, "cases": [[1], [9], [3]], "nested": {"a": 1, "b": 5}}
    expected = {"gone": None, "added": 3, "cases": {"1": [9]}, "nested": {"b": 5}}
    assert patch(old, new) == expected

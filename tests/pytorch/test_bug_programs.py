"""Each program runs in a fork of one process that has imported torch, which saves minutes."""

import collections
import functools
import json
import re

import pytest
import torch
from support import DATA, reported

from gputwin._checks.findings import SEVERITIES

CASES = json.loads((DATA / "bugs/cases.json").read_text())
RUNNER = """
    import gc, json, os, runpy, sys
    import torch, torch._dynamo

    gc.freeze()  # Or each fork would spend seconds on collecting the imports.
    programs, arguments = json.load(sys.stdin)
    codes = {}
    for name, path in programs.items():
        if not os.fork():
            with open(f"{name}.err", "w") as errors:
                os.dup2(errors.fileno(), 2)
            sys.argv = [path, *arguments]
            runpy.run_path(path, run_name="__main__")
            sys.exit()
        codes[name] = os.waitstatus_to_exitcode(os.wait()[1])
    with open("codes.json", "w") as file:
        json.dump(codes, file)
"""
Ending = collections.namedtuple("Ending", "code errors findings")


def needs_triton(case):
    return case["kind"] in ("triton", "compile")


def group_of(case):
    """Cases with the same answer share a launcher."""
    return needs_triton(case), case["gpus"], case.get("memory")


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    @functools.cache
    def run(group, *arguments):
        folder, (_, gpus, memory) = tmp_path_factory.mktemp("bugs"), group
        names = [case["name"] for case in CASES if group_of(case) == group]
        job = json.dumps([{name: str(DATA / f"bugs/{name}.py") for name in names}, arguments])
        flags = "--gpus", gpus, *(["--memory", memory] if memory else [])
        done, report = reported(folder, RUNNER, *flags, input=job, cwd=folder)
        is_error = any(finding["severity"] == "error" for finding in report["findings"])
        assert done.returncode == 3 * is_error, done.stderr
        findings = {name: set() for name in names}
        for finding in report["findings"]:
            files = " ".join(place["file"] for place in finding["locations"])
            owners = [name for name in names if f"/{name}.py" in files]
            assert owners, finding
            findings[owners[0]].add(finding["kind"])
        codes = json.loads((folder / "codes.json").read_text())
        return {n: Ending(codes[n], (folder / f"{n}.err").read_text(), findings[n]) for n in names}

    return lambda case, *arguments: run(group_of(case), *arguments)[case["name"]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_gpu_only_bug_shows_and_its_fix_passes(case, endings):
    if needs_triton(case):
        pytest.importorskip("triton", reason="the CPU wheel has no Triton")
    fixed, broken, expect = endings(case, "fixed"), endings(case), case["expect"]
    assert fixed.code == 0 and not fixed.findings, fixed.errors
    if case["name"] == "graph_pageable_upload" and torch.__version__ < (2, 11):
        expect = expect | {"match": "operation not permitted when stream is capturing"}  # CUDA's.
    if "raises" in expect:
        assert broken.code == 1 and re.search(expect["match"], broken.errors)
    else:
        assert broken.code == int(expect.get("may_fail", False)), broken.errors
        assert expect["finding"] in broken.findings
        assert SEVERITIES[expect["finding"]] == "error" or broken.findings == {expect["finding"]}

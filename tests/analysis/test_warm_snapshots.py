"""Memory that was allocated before a snapshot's history began."""

import json

import pytest
from analysis.recordings import MIB, saved
from support import gputwin, output

BASE = 1 << 40
FORWARD = [{"filename": "model.py", "line": 7, "name": "forward"}]
SETUP = [{"filename": "model.py", "line": 3, "name": "__init__"}]
LOOP = [{"filename": "train.py", "line": 20, "name": "train"}]


def event(action, offset, size, frames):
    address = BASE + offset * MIB
    return {"action": action, "addr": address, "size": size * MIB, "stream": 0, "frames": frames}


def freed(*details):
    return [event("free_requested", *details), event("free_completed", *details)]


def snapshot(blocks, history):
    """One segment. A block is its size in MiB, its state and its stack."""
    blocks = [{"size": n * MIB, "state": state, "frames": frames} for n, state, frames in blocks]
    segment = {"address": BASE, "total_size": sum(b["size"] for b in blocks), "blocks": blocks}
    return {"segments": [segment], "device_traces": [history]}


def replayed(folder, snapshot):
    outputs = "--json", folder / "report.json", "--html", folder / "page.html"
    text = output(gputwin("replay", *outputs, saved(folder, snapshot)))
    (device,) = json.loads((folder / "report.json").read_text())["devices"]
    return text, (folder / "page.html").read_text(), device


def lines(device):
    return [
        (line["bytes"] // MIB, line["location"]["line"], line["category"], line["before_recording"])
        for line in device["peak"]["lines"]
    ]


def test_earlier_memory_has_its_own_share_and_line_and_keeps_a_known_stack(tmp_path):
    blocks = zip((40, 30, 20, 10), ["active_allocated"] * 4, ([], SETUP, FORWARD, []), strict=True)
    history = [event("alloc", 70, 20, FORWARD), event("alloc", 90, 10, [])]
    text, page, device = replayed(tmp_path, snapshot(blocks, history))
    assert lines(device) == [
        (40, 0, "before_recording", True),
        (30, 3, "parameters", True),
        (20, 7, "activations", False),
        (10, 0, "gradients", False),
    ]
    shares = device["peak"]["categories"]
    assert (shares["before_recording"], shares["unknown"]) == (40 * MIB, 0)
    assert device["peak"]["before_recording"] == 70 * MIB
    for shown in text, page:
        assert "70.00 MiB was allocated before recording began, and 40.00 MiB of it" in shown
        assert "(allocated before recording began)" in shown
        assert "model.py:3 (before recording)" in shown


@pytest.mark.parametrize(
    ("at_frees", "expected"),
    [((FORWARD, SETUP), (3, "parameters")), ((LOOP, LOOP), (0, "before_recording"))],
    ids=["context=alloc", "context=all"],
)
def test_a_frees_stack_is_used_only_where_it_is_the_allocations(at_frees, expected, tmp_path):
    history = [event("alloc", 40, 20, FORWARD), *freed(40, 20, at_frees[0])]
    history += freed(0, 40, at_frees[1])
    *_, device = replayed(tmp_path, snapshot([(60, "inactive", [])], history))
    assert lines(device) == [(40, *expected, True), (20, 7, "activations", False)]


def test_a_block_that_was_already_freed_is_no_part_of_the_peak(tmp_path):
    blocks = [(40, "active_pending_free", []), (20, "active_allocated", FORWARD)]
    *_, device = replayed(tmp_path, snapshot(blocks, [event("alloc", 40, 20, FORWARD)]))
    assert device["peak_allocated"] == device["peak"]["allocated"] == 20 * MIB
    assert device["peak"]["awaiting_streams"] == 40 * MIB

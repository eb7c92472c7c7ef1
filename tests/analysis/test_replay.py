import gzip
import json
import os
import pickle

import pytest
from analysis.recordings import MIB, record, saved
from support import gputwin, output, python

from gputwin._analysis import pickles
from gputwin._reports import of_replay
from gputwin.cuda import OutOfMemoryError


def replayed(folder, snapshot, settings=None):
    return of_replay.build(str(saved(folder, snapshot)), None, settings, lambda *_: None)[0]


def peaks(session, device):
    stats = session.allocator.stats(device)
    return [
        stats[f"{name}_bytes"]["all"]["peak"] for name in ("allocated", "requested", "reserved")
    ]


@pytest.mark.parametrize(
    "conf", ["", "expandable_segments:True", "max_split_size_mb:24", "roundup_power2_divisions:4"]
)
def test_a_cold_snapshot_is_reproduced_whole_on_every_device(conf, make_runtime, tmp_path):
    session = make_runtime("8GiB", gpus=2, conf=conf).session()
    report = replayed(tmp_path, record(session))
    assert [device.index for device in report.devices] == [0, 1] and not report.caveats
    for device in report.devices:
        ours = [device.peak_allocated, device.peak_requested, device.peak_reserved]
        assert ours == peaks(session, device.index)
        assert device.replay.reproduced == device.replay.placements > 300
        assert device.replay.trials[0].peak_reserved == device.peak_reserved
        moment = device.peak
        unused = moment.awaiting_streams + moment.fragmentation + moment.cached
        assert sum(moment.categories.values()) + unused == moment.reserved


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("conf", ["", "expandable_segments:True"])
def test_a_warm_snapshot_starts_from_what_was_there(conf, seed, make_runtime, tmp_path):
    session = make_runtime("8GiB", conf=conf).session()
    (device,) = replayed(tmp_path, record(session, unrecorded=400, seed=seed)).devices
    assert [device.peak_requested, device.peak_reserved] == peaks(session, 0)[1:]
    assert device.replay.warm and device.replay.reproduced > 0.9 * device.replay.placements


def test_a_snapshot_of_torch_2_0_opens(make_runtime, tmp_path):
    session = make_runtime("8GiB").session()
    snapshot = record(session)
    del snapshot["allocator_settings"]
    for entry in snapshot["device_traces"][0]:
        del entry["time_us"], entry["pool_id"], entry["user_metadata"]
    for segment in snapshot["segments"]:
        del segment["is_expandable"], segment["segment_pool_id"]
        for block in segment["blocks"]:
            old = {"addr": block.pop("address"), "real_size": block.pop("requested_size")}
            block["history"] = [old | {"frames": block.pop("frames")}]
    assert replayed(tmp_path, snapshot).devices[0].peak_allocated == peaks(session, 0)[0]


@pytest.fixture
def fragmented(make_runtime, tmp_path):
    allocator = make_runtime("100MiB").session().allocator
    allocator.record_history(1000, 2, True, [])
    allocator.free_checked(allocator.allocate(0, 64 * MIB, 0))
    allocator.allocate(0, 2 * MIB, 0)
    with pytest.raises(OutOfMemoryError):
        allocator.allocate(0, 64 * MIB, 0)
    return saved(tmp_path, allocator.snapshot())


def test_a_recorded_failure_is_explained_with_a_setting_that_gets_past_it(fragmented, tmp_path):
    done = gputwin("replay", "--json", tmp_path / "report.json", fragmented)
    (failure,) = json.loads((tmp_path / "report.json").read_text())["devices"][0][
        "out_of_memory_errors"
    ]
    assert failure["requested"] == 64 * MIB and failure["memory"]["fragmentation"] == 62 * MIB
    assert failure["location"]["file"] == __file__
    assert failure["fits_with"] == ["expandable_segments:True"]
    assert "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True" in output(done)


@pytest.mark.parametrize(
    "card", [(), ("--gpu", "t4"), ("--alloc-conf", "expandable_segments:True")]
)
def test_no_setting_is_said_to_fit_when_the_trace_ends_at_the_error(card, fragmented, tmp_path):
    outputs = "--json", tmp_path / "report.json", "--html", tmp_path / "page.html"
    text = output(gputwin("replay", *card, *outputs, fragmented.name, cwd=tmp_path))
    for shown in text, (tmp_path / "page.html").read_text():
        assert " fits" not in shown and "would allocate next is not recorded" in shown
    replay = json.loads((tmp_path / "report.json").read_text())["devices"][0]["replay"]
    assert replay["best"]["gets_past"] and not any(trial["fits"] for trial in replay["trials"])


def test_a_whole_trace_is_said_to_fit(make_runtime, tmp_path):
    path = saved(tmp_path, record(make_runtime("8GiB").session(), steps=20))
    assert "fits on Tesla T4" in output(gputwin("replay", "--gpu=t4", "--alloc-conf=", path))


@pytest.mark.parametrize(
    ("conf", "trials"),
    [
        ("", 6),
        ("expandable_segments:False", 6),
        ("max_split_size_mb: 128", 6),
        ("max_split_size_mb:24", 7),
    ],
)
def test_the_recorded_setting_is_marked_once(conf, trials, make_runtime, tmp_path):
    path = saved(tmp_path, record(make_runtime("8GiB", conf=conf).session(), steps=20))
    outputs = "--json", tmp_path / "report.json", "--html", tmp_path / "page.html"
    text, label = output(gputwin("replay", *outputs, path)), conf or "the default settings"
    assert f"{label} (recorded)" in text and text.count("(recorded)") == 1
    assert f"{label}</code> <b>(recorded)" in (tmp_path / "page.html").read_text()
    replay = json.loads((tmp_path / "report.json").read_text())["devices"][0]["replay"]
    assert [trial["recorded"] for trial in replay["trials"]] == [True] + [False] * (trials - 1)


def test_no_setting_is_marked_if_the_snapshot_names_none(make_runtime, tmp_path):
    snapshot = record(make_runtime("8GiB").session(), steps=20)
    del snapshot["allocator_settings"]
    assert not any(t.recorded for t in replayed(tmp_path, snapshot).devices[0].replay.trials)


def test_a_given_setting_or_card_is_tried(fragmented):
    assert "no setting tried fits" in output(gputwin("replay", "--memory", "50MiB", fragmented))
    chosen = "--gpu", "t4", "--alloc-conf", "max_split_size_mb:32"
    assert "request on Tesla T4 at 84.00 MiB" in output(gputwin("replay", *chosen, fragmented))
    refused = gputwin("replay", "--alloc-conf", "max_split:1", fragmented)
    assert refused.returncode == 2 and "Unrecognized key 'max_split'" in refused.stderr


def test_replay_opens_gzip_and_needs_no_torch(fragmented):
    fragmented.write_bytes(gzip.compress(fragmented.read_bytes()))
    code = f"""
        import sys
        sys.modules["torch"], sys.argv = None, ["gputwin", "replay", {str(fragmented)!r}]
        from gputwin._cli.main import main
        main()
    """
    assert "2 of 2 placements reproduced" in output(python(code))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("trap",)


WHOLE = pickle.dumps({"segments": [], "device_traces": [[{"action": "alloc"}] * 50]})
BAD_FILES = {
    "is empty": b"",
    "is truncated: the pickle": WHOLE[:-20],
    "is truncated": gzip.compress(WHOLE)[:-12],
    "not a pickle": b"some notes\n",
    "looks like JSON": b'{"traceEvents": []}',
    "looks like a zip archive": b"PK\x03\x04",
    "it would load 'posix.mkdir'": pickle.dumps(Trap()),
    "holds a dict with no segments": pickle.dumps({"weights": 1}),
    "has no history": pickle.dumps({"segments": [], "device_traces": [[]]}),
    "an entry has no 'addr'": WHOLE,
    "malformed": pickle.dumps({"segments": 7, "device_traces": [[]]}),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_gets_one_line_that_names_the_cause(cause, tmp_path):
    (tmp_path / "file").write_bytes(BAD_FILES[cause])
    done = gputwin("replay", "file", cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1
    assert not (tmp_path / "trap").exists()


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        file.truncate(pickles.SIZE_LIMIT + 1)
    assert "larger than 2.00 GiB" in gputwin("replay", tmp_path / "file").stderr

import json

import pytest
from support import gputwin, output, python, reported, script

RACE = """
    from gputwin import cuda

    values = cuda.FloatStorage(256)
    for _ in range(3):
        values.fill_(1)
        with cuda.stream(cuda.Stream()):
            values.clone()
        cuda.synchronize()
"""


def test_a_finding_names_both_lines_once_and_sets_the_exit_code(tmp_path):
    done, report = reported(tmp_path, RACE, "--html", "page.html", cwd=tmp_path)
    (finding,) = report["findings"]
    assert done.returncode == report["exit_code"] == 3
    assert (finding["kind"], finding["severity"], finding["count"]) == ("stream-race", "error", 3)
    places = [(place["line"], place["role"]) for place in finding["locations"]]
    assert places == [(6, "write on stream 0"), (8, "read on stream 1")]
    for text in done.stderr, (tmp_path / "page.html").read_text():
        assert "  read on stream 1    program.py:8   values.clone()\n  fix: " in text
    assert "3 times  program.py:9  cuda.synchronize()" in done.stderr


def test_the_programs_own_exit_code_comes_first(tmp_path):
    assert reported(tmp_path, RACE + "    raise SystemExit(7)")[0].returncode == 7


def test_without_a_launcher_findings_are_printed_at_exit():
    done = python(RACE, env={"GPUTWIN_DRIVER": "virtual"})
    assert done.returncode == 0 and "error[stream-race]" in done.stderr


@pytest.mark.parametrize(
    ("rule", "code"),
    [
        ("stream-race", 0),
        ("stream-race:prog*.py", 0),
        ("stream-race:lib/*", 3),
        ("memory-growth", 3),
    ],
)
def test_findings_are_ignored_by_kind_and_file(rule, code, tmp_path):
    assert reported(tmp_path, RACE, "--ignore", rule, cwd=tmp_path)[0].returncode == code
    (tmp_path / "pyproject.toml").write_text(f'[tool.gputwin]\nignore = ["{rule}"]\n')
    (tmp_path / "inner").mkdir()
    assert reported(tmp_path, RACE, cwd=tmp_path / "inner")[0].returncode == code


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ('ignore = ["races"]', "no kind of finding"),
        ('ignore = "stream-race"', "must be a list"),
        ("ignored = []", "no setting 'ignored'"),
        ("ignore = [", "pyproject.toml: Invalid value"),
    ],
)
def test_a_bad_setting_is_named_before_the_program_runs(setting, cause, tmp_path):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gputwin]\n{setting}")
    done = gputwin("run", "-c", "print('ran')", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "") and cause in done.stderr


def test_the_timeline_has_a_track_for_each_stream(tmp_path):
    code = """
        import torch

        x, side = torch.ones(4).cuda(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.nvtx.range("step"), torch.cuda.stream(side):
            x.neg_()
        side.synchronize()
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA]) as profile:
            torch.empty(1, device="cuda")
        print(profile.key_averages().table(sort_by="cuda_time_total"))
    """
    assert "aten::empty" in output(
        gputwin("run", "--trace", tmp_path / "t.json", script(tmp_path, code))
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = {(tracks[e["tid"]], e["name"]) for e in events if e["ph"] == "X"}
    assert spans == {
        ("stream 0", "Memcpy HtoD"),
        ("stream 1", "wait for stream 0"),
        ("stream 1", "aten::neg_"),
        ("MainThread", "step"),
        ("MainThread", "wait for a stream"),
    }

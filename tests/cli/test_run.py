import json
import os
import signal
import subprocess
import sys

import pytest
from support import GPUTWIN, call, environment, gputwin, output, reported, script

MIB = 2**20
ALLOCATE = "from gputwin import cuda; cuda.caching_allocator_alloc(30 * 2**20)"
PROBE = "import sys; print(sys.argv, sys.path, __name__, input(), sys.flags)"


@pytest.mark.parametrize(
    "program", [["probe.py"], ["-m", "probe"], ["-mprobe"], ["-c", PROBE]], ids=str
)
def test_the_program_starts_as_python_would_start_it(program, tmp_path):
    script(tmp_path, PROBE, "probe.py")
    words = *program, "--gpus", "x y", "-h", "--", ""
    options = {"cwd": tmp_path, "input": "typed\n", "env": {"PYTHONPATH": "/one:/two"}}
    assert output(gputwin("run", *words, **options)) == output(
        call(sys.executable, *words, **options)
    )


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    script(tmp_path, "MARK = 'mine'", "sitecustomize.py")
    code = "import sys; print(sys.modules['sitecustomize'].MARK)"
    assert output(gputwin("run", "-c", code, env={"PYTHONPATH": tmp_path})) == "mine"


def test_the_report_has_each_device_and_peaks_that_no_reset_lowers(tmp_path):
    done, report = reported(
        tmp_path,
        """
        from gputwin import cuda
        cuda.caching_allocator_delete(cuda.caching_allocator_alloc(3 * 2**20 + 1, 1))
        cuda.empty_cache()
        cuda.reset_peak_memory_stats(1)
    """,
        "--gpu",
        "T4",
        "--gpus=2",
        "--memory",
        "24 gb",
        "--overhead",
        "1MiB",
    )
    card = {"name": "Tesla T4", "capacity": 24 * 2**30, "overhead": MIB, "out_of_memory": False}
    used = {
        "peak_allocated": 3 * MIB + 512,
        "peak_requested": 3 * MIB + 1,
        "peak_reserved": 20 * MIB,
    }
    assert [{key: d[key] for key in ("index", *card, *used)} for d in report["devices"]] == [
        {"index": 0, **card, **dict.fromkeys(used, 0)},
        {"index": 1, **card, **used},
    ]
    assert (report["schema"], report["exit_code"], report["findings"], report["caveats"]) == (
        1,
        0,
        [],
        [],
    )
    assert done.stdout == "" and "20.00 MiB" in done.stderr and "Tesla T4" in done.stderr


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise SystemExit(7)", 7),
        ("raise ValueError", 1),
        ("import os; os._exit(5)", 5),
        ("import os; os.kill(os.getpid(), 9)", 137),
        ("import ctypes; ctypes.string_at(1)", 139),
    ],
)
def test_the_report_survives_any_ending(ending, code, tmp_path):
    done, report = reported(tmp_path, f"{ALLOCATE}\n{ending}")
    assert done.returncode == report["exit_code"] == code
    assert report["devices"][0]["peak_allocated"] == 30 * MIB


def test_a_kill_with_more_gpu_memory_than_the_host_has_points_to_dry_runs(tmp_path):
    code = "import os; from gputwin import cuda; cuda.ByteStorage(1 << 39); os.kill(os.getpid(), 9)"
    _, report = reported(tmp_path, code, "--memory", "1TiB")
    assert ["--dry needs" in caveat for caveat in report["caveats"]] == [True]


def test_a_report_on_standard_output_is_added_to_the_log_that_it_goes_to(tmp_path):
    (log := tmp_path / "log").write_text("old\n")
    output(call("sh", "-c", "gputwin run --json /dev/stdout -c 'print(1)' >> log", cwd=tmp_path))
    old, printed, report = log.read_text().split("\n", 2)
    assert (old, printed, json.loads(report)["schema"]) == ("old", "1", 1)


def test_a_report_keeps_the_old_ones_mode_and_never_replaces_an_options_file(tmp_path):
    (file := tmp_path / "a.json").write_text("{}")
    file.chmod(0o600)
    done = gputwin("run", "--json", file, "-c", "pass", f"--config={file}")
    assert done.returncode == 2 and "would overwrite the input" in done.stderr
    output(gputwin("run", "--json", file, "-c", "pass"))
    assert "schema" in file.read_text() and file.stat().st_mode & 0o777 == 0o600


def test_running_out_of_memory_is_reported(tmp_path):
    done, report = reported(tmp_path, ALLOCATE, "--memory", "20MiB", "--overhead", 0)
    assert report["devices"][0]["out_of_memory"] and "at least 10.00 MiB more" in done.stderr


def test_children_see_the_same_gpus_and_end_up_in_the_report(tmp_path):
    done, report = reported(
        tmp_path,
        """
        import multiprocessing, os, subprocess, sys

        def work(device):
            import torch
            torch.ones(2**20 * (device + 1), dtype=torch.uint8, device=device)

        if __name__ == "__main__":
            for device, method in enumerate(["spawn", "fork"]):
                child = multiprocessing.get_context(method).Process(target=work, args=(device,))
                child.start()
                child.join()
            code = "import torch; torch.empty(5).cuda(); print(torch.cuda.get_device_name())"
            os.environ["CUDA_VISIBLE_DEVICES"] = "1"
            subprocess.run([sys.executable, "-c", code])
    """,
        "--gpu",
        "l4",
        "--gpus",
        2,
    )
    assert output(done) == "NVIDIA L4"
    assert [device["peak_allocated"] for device in report["devices"]] == [MIB, 2 * MIB]
    assert [process["devices"][0]["index"] for process in report["processes"]] == [0, 1, 1]
    assert any("2 processes used GPU 1" in caveat for caveat in report["caveats"])


def test_caveats_name_what_this_run_met_and_how_often(tmp_path):
    _, report = reported(
        tmp_path,
        """
        import torch
        x = torch.ones(1, 1, 4, 4, device="cuda")
        for _ in range(3):
            torch.conv2d(x, x)
        torch.compile(lambda t: t @ t)(x)
    """,
        env={
            "PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync",
            "TORCH_CUDNN_V8_API_DISABLED": "1",
        },
    )
    text = "\n".join(report["caveats"])
    assert "cuDNN workspaces are not counted: 3 convolutions" in report["caveats"]
    assert all(word in text for word in ("torch.compile", "cudaMallocAsync"))
    assert "Random" not in text


def test_transformers_is_told_not_to_download_cuda_kernels():
    code = "import os; print(os.environ['USE_HUB_KERNELS'])"
    assert output(gputwin("run", "-c", code)) == "0"
    assert output(gputwin("run", "-c", code, env={"USE_HUB_KERNELS": "1"})) == "1"


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["launcher", "group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_the_program_gets_a_signal_exactly_once(number, send, tmp_path):
    program = script(
        tmp_path,
        f"""
        import signal, time
        seen = []
        signal.signal({int(number)}, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen:
            time.sleep(0.01)
        time.sleep(0.6)
        raise SystemExit(40 + len(seen))
    """,
    )
    command = [*GPUTWIN, "run", "--json", tmp_path / "report.json", program]
    with subprocess.Popen(
        command, env=environment(), stdout=subprocess.PIPE, start_new_session=True
    ) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        send(launcher.pid, number)
        assert launcher.wait(60) == 41
    assert json.loads((tmp_path / "report.json").read_text())["exit_code"] == 41


def test_the_program_does_not_outlive_a_killed_launcher():
    command = [*GPUTWIN, "run", "-c", "print(flush=True); import time; time.sleep(600)"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as launcher:
        launcher.stdout.readline()
        launcher.kill()
        assert launcher.communicate(timeout=60)[0] == b""  # The pipe closes when all have gone.


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "name a command"),
        (["frobnicate"], "invalid choice"),
        (["run"], "name a program"),
        (["run", "-m"], "-m needs a module"),
        (["run", "absent.py"], "no script 'absent.py'"),
        (["run", "python program.py"], "leave out the quotes"),
        (["run", "--dry", "--writable", "", "program.py"], "the path is empty"),
        (["fit", "--cards", "t4,t5", "program.py"], "'t5'"),
        (["fit", "--cards", ",", "program.py"], "--cards takes names"),
        (["run", "-u", "program.py"], "unknown option -u"),
        (["run", "--fast", "program.py"], "--fast"),
        (["run", "--gpu"], "--gpu"),
        (["run", "--gpu", "a100-60gb", "program.py"], "unknown GPU 'a100-60gb'"),
        (["run", "--gpus", "0", "program.py"], "from 1 to 64"),
        (["run", "--gpus", "two", "program.py"], "not 'two'"),
        (["run", "--memory", "lots", "program.py"], "'lots' is not a size"),
        (["run", "--memory", "100MiB", "program.py"], "overhead"),
        (["run", "--json", "no/such/report.json", "program.py"], "there is no folder"),
        (["run", "--json", ".", "program.py"], "needs a file's name"),
        (["run", "--json", "program.py", "program.py"], "would overwrite"),
    ],
    ids=str,
)
def test_bad_usage_is_one_line_that_names_the_cause(words, cause, tmp_path):
    script(tmp_path, "print('ran')")
    done = gputwin(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr

"""`fit` says no more than it knows."""

import json
import os
import re
import signal
import subprocess
import textwrap

import pytest
from support import GPUTWIN, call, environment, gputwin, output, reported, script

from gputwin._cudnn.client import find_library
from gputwin._pytorch.dry_run.loops import steered_loop

TRAINER = """
    import itertools, os, sys, torch
    def make(): return torch.optim.SGD([torch.ones(9, device="cuda", requires_grad=True)])
    def take(gib): torch.empty(gib << 30, dtype=torch.uint8, device="cuda")
    first = make()
"""


def fitted(folder, code, *before, cards="t4"):
    """Lines 6 and on of program.py are `code`."""
    script(folder, textwrap.dedent(TRAINER) + textwrap.dedent(code).lstrip("\n"))
    words = "--json", "report.json", "--cards", cards, *before, "program.py"
    done = gputwin("fit", *words, cwd=folder, env={"GLOO_SOCKET_IFNAME": "lo"})
    report = json.loads((folder / "report.json").read_text())
    return done, report, "\n".join(report["caveats"])


@pytest.mark.parametrize(
    "code",
    [
        """
        second = make()
        for step in itertools.count(1):
            first.step()
            if step % 3000 == 0: take(20), second.step()
        """,
        """
        for step in itertools.count(1):
            first.step()
            if step % 500 == 0: take(20)
        """,
        """
        x = torch.ones(1, device="cuda")
        for step in range(30_000): x += 1
        first.step(), take(20)
        """,
    ],
    ids=["a second optimizer", "an evaluation", "accumulation"],
)
def test_fit_goes_on_to_a_late_peak(code, tmp_path):
    done, report, _ = fitted(tmp_path, code)
    assert done.returncode == 1 and report["fit"]["fits"] is False


def test_a_stop_names_its_line_and_what_the_figure_may_lack(tmp_path):
    code = """
        never, kept = make(), []
        while True:
            kept.append(torch.ones(1, device="cuda"))
            try: first.step()
            except BaseException: pass
    """
    done, _, caveats = fitted(tmp_path, code)
    assert done.returncode == 0 and "Stopped the program at program.py:9 after" in caveats
    assert "optimizer made at program.py:3 had made fewer than two steps" in caveats
    assert "still rising" in caveats and "may need more memory" in caveats


def test_a_stop_on_a_larger_card_is_told_when_the_chosen_one_ran_out_before(tmp_path):
    code = "take(20)\nwhile True: first.step()"
    _, report, caveats = fitted(tmp_path, code, "--gpu", "t4", cards="V100")
    verdicts = [(card["id"], card["fits"]) for card in report["fit"]["cards"]]
    assert verdicts == [("t4", False), ("v100-32gb", True)]
    assert "With enough memory: Stopped the program at program.py:7" in caveats


def test_a_program_with_no_optimizer_is_stopped_too(tmp_path):
    code = "del first\nx = torch.ones(1, device='cuda')\nwhile True: x.add_(1)"
    done, _, caveats = fitted(tmp_path, code)
    assert done.returncode == 0 and "Stopped the program at program.py:8, once" in caveats


def test_all_ranks_stop_at_one_step(tmp_path):
    code = """
        torch.cuda.set_device(rank := int(os.environ["RANK"]))
        torch.distributed.init_process_group("nccl")
        try:
            for step in itertools.count():
                torch.distributed.all_reduce(torch.ones(1, device="cuda"))
                if rank and step == 200: take(1)
                first.step()
        finally:
            torch.distributed.destroy_process_group()
    """
    torchrun = "torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    done, _, caveats = fitted(tmp_path, code, "--gpus", 2, *torchrun.split())
    assert done.returncode == 0 and caveats.count("Stopped") == 1 and "exited" not in caveats


def test_a_stage_that_misses_what_a_stopped_one_would_have_saved_is_a_caveat(tmp_path):
    script(tmp_path, 'python "$1" && cat final.pt', "job.sh")
    done, _, caveats = fitted(tmp_path, "while True: first.step()", "job.sh")
    assert done.returncode == 0 and "After that stop, the command exited with code 1" in caveats


@pytest.mark.parametrize(
    ("job", "code"),
    [
        ('python "$1"; echo done', "1 / 0"),
        ('python "$1" | cat', "sys.exit('gave up')"),
        ('python "$1" | cat', "raise SystemExit(1)"),
        ('python "$1" | cat', "os.kill(os.getpid(), 9)"),
    ],
    ids=["exception", "exit code", "SystemExit", "killed"],
)
def test_a_failure_that_the_exit_code_hides_gives_no_verdict(job, code, tmp_path):
    script(tmp_path, job, "job.sh")
    done, report, caveats = fitted(tmp_path, code, "job.sh")
    assert (done.returncode, report["fit"]) == (1, None) and "a process with a GPU" in caveats


def test_an_exit_that_the_program_catches_is_no_failure(tmp_path):
    done, report, _ = fitted(tmp_path, "try: sys.exit(2)\nexcept SystemExit: pass")
    assert done.returncode == 0 and report["fit"]["fits"]


def test_a_worker_that_fails_after_using_a_gpu_gives_no_verdict(tmp_path):
    code = """
        import multiprocessing, torch
        multiprocessing.Process(target=lambda: torch.ones(1, device="cuda") / None).start()
    """
    done = gputwin("fit", "--cards", "t4", script(tmp_path, code))
    assert done.returncode == 1 and "TypeError" in done.stderr and "fits" not in done.stdout


def test_a_caught_out_of_memory_error_is_told(tmp_path):
    done, _, caveats = fitted(tmp_path, "try: take(20)\nexcept torch.OutOfMemoryError: take(1)")
    assert done.returncode == 1 and "caught an out-of-memory error and went on" in caveats


def test_a_hang_up_under_nohup_is_no_interruption(tmp_path):
    code = "import os; from gputwin import cuda; cuda.ByteStorage(1); os.kill(os.getppid(), 1)"
    assert "fits t4" in output(call("nohup", *GPUTWIN, "fit", "--cards", "t4", "-c", code))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["INT", "TERM"])
def test_an_interrupted_fit_gives_no_verdict_though_the_program_ends_well(number, tmp_path):
    code = f"""
        import os, signal, sys, time
        from gputwin import cuda
        cuda.ByteStorage(1)
        signal.signal({int(number)}, lambda *_: sys.exit(0))
        os.killpg(0, {int(number)}), time.sleep(60)
    """
    command = [*GPUTWIN, "fit", "--json", tmp_path / "report.json", script(tmp_path, code)]
    options = {"env": environment(), "start_new_session": True, "capture_output": True}
    done = subprocess.run(command, text=True, **options)
    assert (done.returncode, done.stdout) == (130, "") and "no verdict" in done.stderr
    assert not os.path.exists(tmp_path / "report.json")


def test_loops_that_skipped_values_steer_are_ended_and_the_program_goes_on(tmp_path):
    code = """
        import torch
        v = torch.rand(512, 512, device="cuda")
        while True:
            if (v @ v).abs().max() < 1e-5:
                break
        error = 1
        while error > 1e-5:
            error = v.norm().item()
        for step in range(500):
            assert v.isfinite().all()
        print(step)
        while v.sum().item() < 5:
            pass
        print("never")
    """
    done, report = reported(tmp_path, code, "--dry", cwd=tmp_path)
    caveats = "\n".join(report["caveats"])
    assert output(done) == "499"
    assert re.findall(r"steer the loop at program.py:(\d+), so", caveats) == ["4", "8", "13"]
    assert "Stopped the program at program.py:13, since skipped values steer" in caveats


@pytest.mark.parametrize(
    ("steered", "source"),
    [
        (True, "while read() > 0: pass"),
        (True, "while not done:\n  e = read()\n  if e < 1: done = True"),
        (True, "for i in itertools.count():\n  past.append(read())\n  if past[-1] < 1: break"),
        (True, "def f(self):\n while 1:\n  self.e = read()\n  if self.e: return"),
        (True, "while True:\n  for i in range(3):\n    e = read()\n    if i: break\n  if e: break"),
        (False, "while True:\n  print(read())"),
        (False, "while read() > 0 and i < 9:\n  i += 1"),
        (True, "while True:\n  i += 1\n  if i > 9 and read(): break"),
        (False, "while len(out) < 9 and not out[-1]:\n  out.append(read())"),
        (False, "while True:\n  if read(): break\n  if i > 9: break"),
        (False, "while self.i < 9:\n  self.e = read()"),
        (False, "for i in range(9):\n  if read(): break"),
    ],
)
def test_a_loop_is_steered_only_if_every_exit_depends_on_the_device(steered, source, tmp_path):
    line = source[: source.index("read()")].count("\n") + 1
    assert bool(steered_loop(str(script(tmp_path, source)), line, {line})) == steered


def test_data_made_on_the_cpu_is_right_or_its_line_is_named(tmp_path):
    code = """
        import numpy, torch
        torch.manual_seed(0)
        print(torch.full((400_000,), 8000.0).clone().numpy()[5], torch.randn(1 << 20).std().round())
        array = numpy.zeros(1 << 20, "f")
        torch.from_numpy(array).normal_(), print(array.std().round())
        huge = torch.randn(1 << 27)
        (huge[:3] * 2).tolist()
        torch.nn.Linear(1024, 1024).weight.detach().numpy()
        print(torch.arange(4e6).flip(0).sort().values[-1])
    """
    done, report = reported(tmp_path, code, "--dry", cwd=tmp_path)
    assert output(done).split("\n") == ["8000.0 tensor(1.)", "1.0", "tensor(3999999.)"]
    assert re.findall(r"^(\w+) program.py:(\d+)", "\n".join(report["caveats"]), re.M) == [
        ("From", "7"),
        ("At", "8"),
        ("At", "9"),
    ]


@pytest.mark.skipif(not find_library(), reason="cuDNN's package is not installed")
def test_a_workspace_that_gives_way_to_a_smaller_one_is_no_out_of_memory_error(tmp_path):
    code = """
        import torch

        x = torch.empty(256, 256, 32, 32, dtype=torch.half, device="cuda")
        torch.conv2d(x, x.new_empty(256, 256, 3, 3), padding=1)
        assert torch.cuda.memory_stats()["num_ooms"]
    """
    flags = "--cards", "a100", "--memory", "300MiB", "--overhead", "0", "--json", tmp_path / "r"
    done = gputwin("fit", *flags, script(tmp_path, code))
    assert done.returncode == 0, done.stderr
    [device] = json.loads((tmp_path / "r").read_text())["devices"]
    assert not device["out_of_memory"] and not device["out_of_memory_errors"]

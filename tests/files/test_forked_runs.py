"""The later runs of `fit` take over the first one's start, and each still has files of its own."""

import textwrap

import pytest

CARDS = "--cards", "t4,a100,h100"
# It notes each start and each run in a folder that is not copied on write.
START = """
    import os, sys
    def note(name, text=""):
        with open(f"notes/{name}", "a") as file: print(text, file=file)
    note("starts")
    import torch
"""
USE = """
    x = torch.ones(9, device="cuda")
    note("runs", torch.cuda.get_device_properties(0).multi_processor_count)
"""


def fitted(job, *parts, flags=CARDS):
    (job.folder / "notes").mkdir()
    code = "".join(map(textwrap.dedent, (START, *parts)))
    done = job.run(code, "--writable", "notes", *flags, command="fit")
    notes = {path.name: path.read_text().splitlines() for path in (job.folder / "notes").iterdir()}
    return done, notes


def test_the_program_starts_once_and_no_run_sees_what_another_wrote(job):
    job.add({"model.pt": "weights", "log": "old\n"})
    before = job.files()
    early = """
        os.makedirs("out/a"); os.chdir("out"); os.symlink("a", "latest"); os.chdir("..")
        with open("log", "a") as file: file.write("early\\n")
        def capabilities(): return [line for line in open("/proc/self/status") if "CapEff" in line]
        first = capabilities()
    """
    late = """
        assert open("log").read() == "old\\nearly\\n" and open("model.pt").read() == "weights"
        assert os.listdir("out/latest") == [] and capabilities() == first
        for name in "log", "model.pt", "out/a/new":
            with open(name, "w") as file: file.write("late")
    """
    done, notes = fitted(job, early, USE, late)
    assert all(card["fits"] for card in done.report["fit"]["cards"])
    assert len(notes["starts"]) == 1 and sorted(notes["runs"]) == ["108", "132", "40"]
    assert {name: own for name, own in job.files().items() if "notes" not in name} == before


@pytest.mark.parametrize(
    "state",
    [
        "import queue, threading; jobs, done = queue.Queue(), queue.Queue()\n"
        "threading.Thread(target=lambda: done.put(jobs.get()), daemon=True).start()\n"
        "def check(): jobs.put(1); assert done.get(timeout=20)",
        "data = open('data', buffering=1)\ndef check(): assert data.read() == 'text'",
        "import mmap; shared = mmap.mmap(-1, 1)\ndef check(): assert not shared[0]; shared[0] = 1",
        "import subprocess; child = subprocess.Popen(['false'])\n"
        "def check(): assert child.wait() == 1",
        "os.remove('data')\ndef check(): assert not os.path.exists('data')",
        "import random; random.seed(1)\ndef check(): assert random.randrange(10**6) == 140891",
        "torch.ones(999, 999).exp(); (w := torch.ones(1, requires_grad=True)).exp().backward()\n"
        "def check(): w.cuda().exp().backward(); torch.ones(999, 999).exp()",
    ],
    ids=["a thread", "an open file", "shared memory", "a child", "a removal", "a seed", "autograd"],
)
def test_each_run_has_what_a_fork_would_lose_or_share(state, job_on):
    job = job_on("as it is")
    job.add({"data": "text"})
    done, notes = fitted(job, f"{state}\n", USE, "check()", flags=("--cards", "t4,h100"))
    assert [card["failure"] for card in done.report["fit"]["cards"]] == ["", ""]
    assert len(notes["starts"]) == 1 and len(notes["runs"]) == 2  # The import is still shared.


@pytest.mark.parametrize(
    "code",
    [
        "name = query(None); torch.ones(1, device='cuda')",
        "env = dict(os.environ); torch.ones(1, device='cuda'); name = query(env)",
    ],
    ids=["before the program uses the card", "with an early copy of the environment"],
)
def test_a_child_sees_the_card_of_its_own_run(code, job_on):
    query = """
        import subprocess
        def query(env): return subprocess.check_output(["nvidia-smi", "-L"], env=env, text=True)
    """
    check = "\nassert torch.cuda.get_device_name() in name, name"
    done, _ = fitted(job_on("as it is"), query, code, check, flags=("--cards", "t4,h100"))
    assert [card["failure"] for card in done.report["fit"]["cards"]] == ["", ""]


LEAVES_OPEN = """
    def main(): pass  # With a function, only a collection frees the module's variables.
    result = open("notes/result", "w")
    result.write("all of it")
"""


def test_a_writable_file_that_the_program_leaves_open_is_written_whole(job_on):
    _, notes = fitted(job_on("as it is"), USE, LEAVES_OPEN, flags=("--cards", "t4"))
    assert notes["result"] == ["all of it"]


def test_a_later_stage_reads_all_of_a_file_that_the_first_left_open(job_on):
    job = job_on("as it is")
    job.add({"first.py": textwrap.dedent(LEAVES_OPEN), "notes/old": ""})
    second = """
        import subprocess, sys, torch
        subprocess.run([sys.executable, "first.py"])
        assert open("notes/result").read() == "all of it"
        torch.ones(1, device="cuda")
    """
    assert job.run(second, "--cards", "t4", command="fit").report["fit"]["fits"]

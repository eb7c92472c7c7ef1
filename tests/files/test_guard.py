"""A dry run changes no file that was there before it, and sees its own changes."""

import os
import shutil
import socket
import sqlite3
import subprocess
import sys

import pytest
from support import call, gputwin, output, python

from gputwin._disk import cache_folder
from gputwin._files import landlock

REAL_RUN = {
    "model.pt": b"\0weights",
    "train.log": "step 1\n",
    "vectors.dat": bytes(4096),
    "out/checkpoint-4/model.bin": b"\0four",
    "out/checkpoint-4/nested/deep/state.json": "{}",
    "old/model.pt": b"\0old",
    "spare/a": "a",
    "spare/b": "b",
}
# Each line prints what it reads back, which must be what it would be without gputwin.
WRITES = """
    import ctypes, glob, mmap, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, tarfile
    import tempfile

    def read(name): print(name, open(name, "rb").read()[:20])
    def shell(line, **options): subprocess.run(line, shell=True, check=True, **options)
    def fails(action, *arguments):
        try: action(*arguments)
        except OSError as error: print(action.__name__, type(error).__name__, error.errno)

    os.mkdir(mine := "mine"); os.chdir(mine); read("../model.pt"); os.chdir("..")
    open("train.log", "a").write("step 2\\n"); read("train.log")
    with open("vectors.dat", "r+b") as file: mmap.mmap(file.fileno(), 0)[:2] = b"hi"
    read("vectors.dat")
    with sqlite3.connect("runs.db") as db:
        db.execute("pragma journal_mode=wal"); db.execute("insert into runs values (2)")
    print(sqlite3.connect("runs.db").execute("select * from runs").fetchall())
    libc = ctypes.CDLL(None); libc.fopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(libc.fopen(b"spare/a", b"w"))
    libc.fputs(b"from C", stream); libc.fclose(stream)
    read("spare/a")
    open("latest/model.bin", "wb").write(b"through a link"); read("out/checkpoint-4/model.bin")
    with tempfile.NamedTemporaryFile(delete=False, dir=os.path.dirname(os.getcwd())) as draft:
        draft.write(b"\\0new")
    os.replace(draft.name, "model.pt"); read("model.pt")
    fails(os.rename, "old", "out"); fails(os.rmdir, "old"); fails(os.unlink, "old")
    fails(os.mkdir, "old"); fails(open, "spare/b", "x"); fails(open, "absent/x", "w")
    pathlib.Path("out").rename("out.old"); os.makedirs("out/checkpoint-4")
    print(os.listdir("latest"))
    read("out.old/checkpoint-4/nested/deep/state.json")
    os.chdir("out.old/checkpoint-4/nested"); print(os.getcwd().rpartition("/job/")[2])
    os.chdir("../../..")
    shutil.rmtree("old"); os.mkdir("old"); print(os.listdir("old"))
    os.chmod("spare/b", 0o600); os.utime("spare/b", (1, 1)); os.truncate("spare/b", 0)
    os.fchmod(os.open("hard", os.O_RDONLY), 0o700)
    print([(s.st_mode, s.st_size) for s in map(os.stat, ("spare/b", "hard"))])
    os.link("spare/a", "mine/a"); shutil.copytree("spare", "mine/spare"); read("mine/spare/a")
    with tarfile.open("all.tar", "w") as archive: archive.add("spare"); print(archive.getnames())
    shell("ln -sfn spare latest && sed -i s/from/by/ latest/a")
    shell("cp -r out.old copy && mv out.old gone"); shutil.rmtree("gone")
    shell("printf '#!/bin/sh\\\\necho ran; echo x >> hard' > go && chmod +x go && ./go", env={})
    with multiprocessing.Manager() as manager: print(manager.list([1])[0])
    print(os.readlink("latest"), os.path.realpath("latest/a").rpartition("/job/")[2])
    print(sorted(glob.glob("**", recursive=True)), [e.is_symlink() for e in os.scandir("spare")])
    shell("find . -type f ! -name 'runs.db-*' | sort")
"""


def lay_out(job):
    job.add(REAL_RUN | {"hard": "h"})
    (job.folder / "latest").symlink_to("out/checkpoint-4")
    with sqlite3.connect(job.folder / "runs.db") as database:
        database.executescript("create table runs (id); insert into runs values (1)")
    database.close()


def test_every_way_of_writing_works_and_changes_nothing(job):
    lay_out(job)
    before = job.files()
    done = job.run(WRITES, PYTHONUNBUFFERED=1)
    after = job.files()
    assert {name: after.get(name) for name in before} == before
    shutil.rmtree(job.folder), lay_out(job)
    real = python(WRITES, cwd=job.folder, env={"PYTHONUNBUFFERED": 1})
    assert done.stdout == real.stdout and real.returncode == 0


def test_the_report_lists_what_was_discarded(job):
    job.add(REAL_RUN)
    code = """
        import os, shutil
        open("model.pt", "w"); open("vectors.dat", "r+"); os.remove("spare/a"); shutil.rmtree("old")
        os.mkdir("new"); open("new/model.pt", "wb").write(bytes(9))
    """
    done = job.run(code)
    changes = {
        os.path.relpath(c["path"], job.folder): c["change"] for c in done.report["discarded"]
    }
    assert changes == {
        "model.pt": "changed",
        "spare/a": "removed",
        "old": "removed",
        "new": "created",
    }
    assert "changed model.pt; removed old/, spare/a; created new/. --writable PATH" in done.stderr


def test_what_is_writable_really_changes_and_nothing_else(job):
    job.add(REAL_RUN)
    code = """
        import os, shutil
        os.rename("out/checkpoint-4", "out/best"); open("out/new.pt", "wb").write(bytes(3))
        shutil.rmtree("old"); os.mkdir("old"); os.remove("spare/a"); os.makedirs("fresh/empty")
        for name in "train.log", "model.pt": open(name, "a").write("more")
    """
    job.run(code, *(f"--writable={path}" for path in ("out", "old/", "fresh", "./train.log")))
    files = {name: f[0] for name, f in job.files().items() if isinstance(f, tuple)}
    assert files == {
        "model.pt": b"\0weights",
        "train.log": b"step 1\nmore",
        "vectors.dat": bytes(4096),
        "out/best/model.bin": b"\0four",
        "out/best/nested/deep/state.json": b"{}",
        "out/new.pt": bytes(3),
        "spare/a": b"a",
        "spare/b": b"b",
    }
    assert (job.folder / "old").is_dir() and (job.folder / "fresh/empty").is_dir()


def test_a_move_out_of_what_is_writable_loses_nothing(job):
    job.add(REAL_RUN)
    code = """
        import os
        os.rename("out", "out.bak"); os.mkdir("out"); os.replace("old/model.pt", "model.pt")
    """
    before, done = job.files(), job.run(code, "--writable", "out", "--writable", "old")
    assert before.items() <= job.files().items() and "is left as it was" in done.caveats


@pytest.mark.parametrize(
    "move",
    [
        "os.rename('out/a', 'b'); os.rename('b', 'c.pt'); open('c.pt', 'r+').write('x')",
        "os.rename('out/a', 'b.pt'); open('b.pt', 'a').write('x'); open('out/a', 'w').write('new')",
        "os.system('mv out/a . && echo x >> a')",
        "shutil.move('out/a', os.environ['XDG_CACHE_HOME'] + '/b.bin')",
    ],
    ids=["twice, then changed", "then replaced", "by mv, then changed", "into a cache"],
)
def test_a_file_that_is_moved_out_stays_whatever_becomes_of_it(move, job):
    job.add({"out/a": "precious"})
    (cache := job.root / "cache").mkdir()
    env = {"XDG_CACHE_HOME": cache, "GPUTWIN_CACHE_DIR": cache_folder()}
    done = job.run(f"import os, shutil; {move}", "--writable", "out", **env)
    assert (job.folder / "out/a").read_text() == "precious" and "is left as it was" in done.caveats


def test_a_file_that_is_moved_out_and_back_in_really_moves(job):
    job.add({"out/a": "precious"})
    job.run("import os; os.rename('out/a', 'b'); os.rename('b', 'out/c')", "--writable", "out")
    assert {path.name: path.read_text() for path in job.folder.glob("out/*")} == {"c": "precious"}


def test_a_process_that_outlives_the_run_changes_nothing(job):
    job.add(REAL_RUN)
    orphan = "while grep -qv Z /proc/{os.getppid()}/stat; do sleep 0.05; done"
    orphan += "; rm model.pt; echo tried"
    assert job.run(f"import os; os.system(f'({orphan}) &')").stdout == "tried\n"
    assert (job.folder / "model.pt").exists()


def test_a_server_that_was_listening_can_be_reached(job):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(path := str(job.root / "s"))
        job.run(f"import socket; s = socket.socket(1, 2); s.connect({path!r}); s.send(b'hello')")
        assert server.recv(9, socket.MSG_DONTWAIT) == b"hello"


AROUND_LIBC = """
    import ctypes, os, platform
    openat = {"x86_64": 257, "aarch64": 56}[platform.machine()]
    print(ctypes.CDLL(None).syscall(openat, -100, b"model.pt", os.O_WRONLY | os.O_TRUNC) >= 0)
"""


def test_a_program_that_bypasses_libc_gets_its_own_copy_from_the_kernel(job_on):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("this machine forbids user namespaces")
    (job := job_on("an ordinary user")).add(REAL_RUN)
    done = job.run(AROUND_LIBC, GPUTWIN_FILE_GUARD="overlay")
    assert done.stdout == "True\n" and "Not guarded" not in done.caveats
    assert (job.folder / "model.pt").read_bytes() == b"\0weights"


def test_without_mounts_such_a_program_may_not_write(job_on):
    if landlock.writable_only([]) is None:
        pytest.skip("this kernel has no Landlock")
    (job := job_on("no mounts")).add(REAL_RUN)
    done = job.run(AROUND_LIBC)
    assert done.stdout == "False\n" and "could not write" in done.caveats
    assert (job.folder / "model.pt").read_bytes() == b"\0weights"


def test_without_landlock_either_the_report_says_what_is_not_guarded(job_on):
    caveats = job_on("no mounts or Landlock").run("pass").caveats
    assert "Operation not permitted" in caveats and "Not guarded: programs that bypass" in caveats


def test_a_job_that_replaces_the_search_paths_keeps_the_guard(job):
    job.add({"model.pt": "weights", "job.sh": "export LD_PRELOAD= PYTHONPATH=.\nrm model.pt\n"})
    job.run("import os; assert not os.system('bash job.sh') and not os.path.exists('model.pt')")
    assert (job.folder / "model.pt").exists()


def test_a_killed_dry_run_has_changed_nothing_and_the_next_clears_its_folder(job_on, tmp_path):
    (job := job_on("as it is")).add(REAL_RUN)
    (temporary := tmp_path / "tmp").mkdir()
    before, options = job.files(), {"cwd": job.folder, "env": {"TMPDIR": temporary}}
    code = "import os; os.remove('model.pt'); os.kill(os.getppid(), 9)"
    assert gputwin("run", "--dry", "-c", code, **options).returncode == -9
    assert job.files() == before and len(os.listdir(temporary)) == 1
    listing = f"import os; print(len(os.listdir({str(temporary)!r})))"
    nested = (
        "-c",
        "import os, sys; os.execv(sys.executable, sys.argv[1:])",
        sys.executable,
        "-m",
        "gputwin",
    )
    assert (
        output(gputwin("run", *nested, "run", "-c", listing, **options)) == "2"
    )  # Both live ones.
    assert not os.listdir(temporary)


@pytest.mark.parametrize("before_the_run", [True, False])
def test_a_full_temporary_folder_is_named(before_the_run, tmp_path):
    if subprocess.run(["unshare", "-Urm", "true"]).returncode:
        pytest.skip("this machine forbids user namespaces")
    fill = 'cat /dev/zero > "$TMPDIR/filler" 2> /dev/null'
    program = "$1; $0 -c 'from gputwin import cuda; cuda.ByteStorage(1)'"
    line = f'mount -t tmpfs -o size=4m none "$TMPDIR"; {fill if before_the_run else "true"}; '
    line += f'"$0" -m gputwin run bash -c "{program}"'
    done = call("unshare", "-Urm", "sh", "-c", line, sys.executable, fill, env={"TMPDIR": tmp_path})
    assert done.returncode == (2 if before_the_run else 1)
    assert f"the temporary folder {tmp_path} is full: make room there" in done.stderr

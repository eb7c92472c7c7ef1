import ctypes
import errno
import json
import os
import platform
import struct
from pathlib import Path

import pytest
from support import gputwin, script

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
CREATE_LANDLOCK_RULES = 444


def forbid(*calls):
    """Has the kernel refuse these system calls, as Docker's default profile does."""
    load_number, jump_if_equal, answer = 0x20, 0x15, 0x06
    steps = [(load_number, 0, 0, 0)]
    for call in calls:
        steps += [(jump_if_equal, 0, 1, call), (answer, 0, 0, 0x50000 | errno.EPERM)]
    steps.append((answer, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0  # PR_SET_NO_NEW_PRIVS
    assert prctl(22, word(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def become_ordinary_user():
    """Root's files are then those of user 1000, who has no privileges after exec."""
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).unshare(0x10000000) == 0  # CLONE_NEWUSER
        for name, text in ("setgroups", "deny"), ("uid_map", "1000 0 1"), ("gid_map", "1000 0 1"):
            Path("/proc/self", name).write_text(text)


MACHINES = {
    "as it is": None,
    "an ordinary user": become_ordinary_user,
    "no mounts": lambda: forbid(UNSHARE),
    "no mounts or Landlock": lambda: forbid(UNSHARE, CREATE_LANDLOCK_RULES),
}


class Job:
    """A folder with a real run's files."""

    def __init__(self, root, machine):
        self.root, self.folder, self.machine = root, root / "job", machine
        self.folder.mkdir()

    def add(self, files):
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())

    def run(self, code, *flags, command="run --dry", **env):
        report = self.root / "report.json"
        words = *command.split(), "--json", report, *flags, script(self.root, code)
        done = gputwin(*words, cwd=self.folder, env=env, preexec_fn=MACHINES[self.machine])
        assert done.returncode == 0, done.stderr
        done.report = json.loads(report.read_text())
        done.caveats = "\n".join(done.report["caveats"])
        return done

    def files(self):
        def describe(path):
            status = path.lstat()
            if path.is_symlink() or path.is_dir():
                return os.readlink(path) if path.is_symlink() else status.st_mode
            return path.read_bytes(), status.st_mode, status.st_mtime_ns, status.st_ino

        return {str(p.relative_to(self.folder)): describe(p) for p in self.folder.rglob("*")}


@pytest.fixture(params=MACHINES)
def job(request, tmp_path):
    return Job(tmp_path, request.param)


@pytest.fixture
def job_on(tmp_path):
    return lambda machine: Job(tmp_path, machine)

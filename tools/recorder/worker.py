"""Runs jobs in forks of one process. It reads them from stdin, and prints `[key, result]` lines."""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.connection import Pipe, wait

import torch

from tools.recorder.jobs import Job


class Child:
    def __init__(self, job):
        self.job, self.waiting, self.partial = job, list(job.calls), {}
        self.pipe, theirs = Pipe(duplex=False)
        self.pid = os.fork()
        if not self.pid:
            try:
                _serve(job, theirs)
            finally:
                sys.stderr.flush()
                os._exit(0)
        theirs.close()

    def receive(self):
        """The key and result of a call if this message ends one. Raises EOFError at the end."""
        kind, value = json.loads(self.pipe.recv_bytes())
        if kind == "partial":
            self.partial = value
            return []
        result = self.partial | value if kind == "failed" else value
        self.partial = {}
        return [(self.waiting.pop(0), result)]

    def reap(self):
        """The failure of the call that killed the process, if any, and the calls that are left."""
        self.pipe.close()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        ended = []
        if self.waiting and (code or len(self.waiting) == len(self.job.calls)):
            reason = "out of time" if code == -signal.SIGALRM else f"exit code {code}"
            ended.append((self.waiting.pop(0), self.partial | {"failed": reason}))
        return ended, replace(self.job, calls={key: self.job.calls[key] for key in self.waiting})


def _serve(job, pipe):
    def send(kind, value):
        pipe.send_bytes(json.dumps([kind, value]).encode())

    os.environ.update(job.env)
    for arguments in job.calls.values():
        signal.alarm(job.seconds)
        try:
            result = pkgutil.resolve_name(job.function)(*arguments)
            if isinstance(result, Iterator):  # What it has yielded outlives a later failure.
                for result in result:  # noqa: B020
                    send("partial", result)
            send("done", result)
        except Exception:
            send("failed", {"failed": traceback.format_exc()[-2000:]})
        if len(job.calls) > 1 and not _context_works():
            return


def _context_works():
    """A device-side assertion ends the context for good."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def results(jobs, workers, gib):
    """Runs as many jobs at once as the number of workers and the GPU's memory allow."""
    waiting, running = [job for job in jobs if job.calls], {}
    while waiting or running:
        free = gib - sum(child.job.gib for child in running.values())
        job = next((job for job in waiting if job.gib <= free or not running), None)
        if job is not None and len(running) < workers:
            waiting.remove(job)
            child = Child(job)
            running[child.pipe] = child
            continue
        for pipe in wait(list(running)):
            try:
                yield from running[pipe].receive()
            except EOFError:
                ended, rest = running.pop(pipe).reap()
                yield from ended
                if rest.calls:
                    waiting.insert(0, rest)


def main():
    request = json.load(sys.stdin)
    jobs = [Job(**job) for job in request["jobs"]]
    out = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the jobs print must not mix with the results.
    for name in {name for job in jobs for name in job.imports}:
        with contextlib.suppress(ImportError):  # The jobs that need it will fail, and say so.
            importlib.import_module(name)
    gc.collect()
    gc.freeze()
    gc.disable()  # When cycles are collected depends on all else in the process.
    for key, result in results(jobs, request["workers"], request["gib"]):
        print(json.dumps([key, result]), file=out, flush=True)
    gc.unfreeze()  # Or Triton reports its frozen objects as leaks, on exit.


if __name__ == "__main__":
    main()

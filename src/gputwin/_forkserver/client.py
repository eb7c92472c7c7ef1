"""The program's side: leaving fork servers, and becoming a later run in a fork of one."""

import atexit
import contextlib
import gc
import importlib
import json
import os
import posix
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from gputwin import _system
from gputwin._files import carrying, overlay
from gputwin._forkserver import forking, hooks, imports, messages
from gputwin._forkserver.arguments import Arguments
from gputwin._forkserver.messages import Invitation, Resumption

_WORTH_A_FORK = 0.2  # Seconds of imports.
# These import their own parts whenever they are first needed, so it does not matter when that is,
# unless the program changes the environment or `sys.path` in between.
_LAZY_PACKAGES = "torch.", "transformers.", "gputwin._timing.", "gputwin._runtime."


def start() -> None:
    """As Python starts. Only the process that the launcher has started leaves fork servers."""
    hooks.client = client = _Client()
    invitation = client.invitation
    if os.getppid() == invitation.launcher and all(-n < len(sys.argv) for n in invitation.searched):
        with contextlib.suppress(OSError):  # A wrapper has closed the socket.
            client.open()
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """It takes seconds after large imports. But it is what flushes a file that was left open."""
    if not forking.is_writing(os.environ.get(_system.FOLDER_VARIABLE, "")):
        gc.freeze()


class _Client:
    def __init__(self) -> None:
        self.invitation = _invitation()
        self._open_in = self._closed_in = 0  # Pids, since the program's own forks have this too.
        self._records = os.environ.get(_system.FOLDER_VARIABLE, "")
        self._command = sys.orig_argv.copy()
        self._is_busy = False
        self._arguments: list[Arguments] = []
        self._seconds = 0.0  # Of the imports since the last fork server.
        self._late_imports: list[str] = []  # Those of an earlier run.
        # `os.environ` and `sys.path` at the card's first use, until the program changes either.
        self._import_environment: object = None

    @property
    def is_open(self) -> bool:
        return self._open_in == os.getpid()

    def open(self) -> None:
        self._socket = socket.socket(fileno=self.invitation.socket)
        self._socket.set_inheritable(False)
        atexit.register(self._socket.detach)
        self._inherited, self._open_in = forking.open_files(), os.getpid()
        imports.follow(self._before_import, self._after_import)
        for name in ("argv", "orig_argv") if self.invitation.searched else ():
            words = Arguments(getattr(sys, name), self.invitation.searched, self.close)
            self._arguments.append(words)
            setattr(sys, name, words)

    def close(self) -> None:
        """From here on, runs may differ."""
        if self.is_open and not self._is_busy:
            self._offer()
            while self.is_open and self._late_imports:
                self._import_early()
                self._offer()
            self._import_environment = _environment_of_imports()
        if self._closed_in != os.getpid():
            self._open_in, self._closed_in = 0, os.getpid()
            messages.append_line(self._records, messages.CARD_USERS, self.invitation.run)

    def _import_early(self) -> None:
        names, self._late_imports, self._is_busy = self._late_imports, [], True
        for name in names:
            with contextlib.suppress(Exception):  # If the program needs it, it fails there.
                importlib.import_module(name)
        self._is_busy = False

    def _before_import(self) -> None:
        if (
            self._import_environment is not None
            and self._import_environment != _environment_of_imports()
        ):
            self._import_environment = None

    def _after_import(self, name: str, seconds: float) -> None:
        if self.is_open:
            self._seconds += seconds
            if self._seconds > _WORTH_A_FORK and not self._is_busy:
                self._offer()
        elif self._import_environment is not None and f"{name}.".startswith(_LAZY_PACKAGES):
            self._import_environment = _environment_of_imports()  # They set variables themselves.
            messages.append_line(self._records, messages.LATE_IMPORTS, name)

    def _offer(self) -> None:
        """Leave a fork server if that can be done. This also returns in each run that it starts."""
        if not self.is_open:
            return
        self._is_busy, self._seconds = True, 0
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            with contextlib.suppress(OSError):
                self._leave_server()
        finally:
            self._is_busy = False
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _leave_server(self) -> None:
        if not forking.can_fork(self._inherited, self._records):
            return
        saved = [save() for save in hooks.savers]
        restorers = [restore for restore in saved if restore]
        if len(restorers) < len(saved):
            return
        messages.send(self._socket, self._command)
        os.kill(self.invitation.launcher, signal.SIGCHLD)  # It waits for nothing but signals.
        changed, descriptors = messages.receive(self._socket)
        if not descriptors:
            return
        with _opened(descriptors[0]) as line:
            files, folder = carrying.read(changed), os.getcwd()
            if not forking.fork_for(self.invitation.launcher):
                return
            try:
                self._serve(line, files, folder, restorers)
            except BaseException:  # It must never go on with the program in an earlier run's view.
                posix._exit(1)

    def _serve(
        self,
        line: socket.socket,
        files: list[carrying.Entry],
        folder: str,
        restorers: list[Callable[[], None]],
    ) -> None:
        """Returns only in the forks."""
        messages.send(line, os.getpid())
        while True:
            request, (answer, *namespaces) = messages.receive(line)
            if forking.fork_for(self.invitation.launcher):
                break
            for descriptor in answer, *namespaces:
                os.close(descriptor)
        overlay.move_to(namespaces)
        carrying.write(files)
        os.chdir(folder)
        self._become(Resumption(*request))
        for restore in restorers:
            restore()
        with _opened(answer) as launcher:
            messages.send(launcher, os.getpid())

    def _become(self, run: Resumption) -> None:
        os.environ.update(run.variables)
        self.invitation, self._open_in = _invitation(), os.getpid()
        self._late_imports = run.late_imports
        for index, value in zip(self.invitation.searched, run.arguments, strict=True):
            self._command[index] = value
        for words in self._arguments:
            words.put(run.arguments)


def _invitation() -> Invitation:
    values: list[Any] = json.loads(os.environ[hooks.VARIABLE])
    return Invitation(*values)


def _opened(descriptor: int) -> socket.socket:
    opened = socket.socket(fileno=descriptor)
    opened.settimeout(None)  # The program may have set a default.
    return opened


def _environment_of_imports() -> object:
    return dict(os.environ), sys.path.copy()

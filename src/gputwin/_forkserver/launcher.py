"""The launcher's side: keeping the latest fork server, and starting runs from it."""

import contextlib
import json
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gputwin import _system
from gputwin._forkserver import hooks, messages
from gputwin._forkserver.messages import Invitation, Resumption

_PR_SET_CHILD_SUBREAPER = 36


class StaleEnvironment(Exception):
    """The program had copied its environment early, and a child got an earlier run's card."""


class Fork:
    """A child of the launcher that it did not start itself, with the methods of a `Popen`."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


class Start(NamedTuple):
    """How one run begins."""

    command: list[str]
    environment: Mapping[str, str]
    records: str
    namespaces: Sequence[int]  # Of its view of the files.
    changed_files: Callable[
        [], list[str] | None
    ]  # Those so far, if another view can be given them.


class _Server(NamedTuple):
    pid: int
    line: socket.socket
    start: Start  # Of the run that left it.


class Forks:
    def __init__(self, searched: list[int]) -> None:
        """`searched` are the arguments that differ between runs, counted from the end."""
        self._searched = searched
        self._ours, self._theirs = messages.pair()
        self._theirs.set_inheritable(True)
        self._server: _Server | None = None
        self._start: Start | None = None
        self._runs = 0
        self._late_imports: list[str] | None = None
        self.has_resumed = False  # The latest run.

    @property
    def may_differ_from_fresh_run(self) -> bool:
        return self.has_resumed or bool(self._searched)

    def next_run(self) -> dict[str, str]:
        """The variables for it."""
        self._runs += 1
        invitation = Invitation(self._runs, os.getpid(), self._theirs.fileno(), self._searched)
        return {hooks.VARIABLE: json.dumps(invitation)}

    def user_namespace(self) -> str | None:
        """The fork server's, if that is not the launcher's. It can only move to one inside that."""
        path = f"/proc/{self._server.pid}/ns/user" if self._server else ""
        with contextlib.suppress(OSError):
            return None if os.path.samefile(path, "/proc/self/ns/user") else path
        return None

    def expect(self, start: Start) -> None:
        self._start, self.has_resumed = start, False

    def resume(self) -> Fork | None:
        """Start the expected run. None if it has to be started afresh."""
        if not (self._server and (start := self._start)):
            return None
        earlier = self._server.start.environment
        request = Resumption(
            {name: new for name, new in start.environment.items() if earlier.get(name) != new},
            [start.command[index] for index in self._searched],
            self._late_imports or [],
        )
        with self._adopting(self._server.line, request, start.namespaces) as (pid, _):
            self._late_imports, self.has_resumed = [], bool(pid)
        if not pid:
            self._end_server()
        return Fork(pid) if pid else None

    def answer(self) -> None:
        """Take a fork server, if the program is offering one."""
        if not (self._start and select.select([self._ours], [], [], 0)[0]):
            return
        start, (command, _) = self._start, messages.receive(self._ours)
        is_wanted = _is_started_by(command, start.command)
        is_early = not messages.read_lines(start.records, messages.CARD_USERS)
        changed = start.changed_files() if is_wanted and is_early else None
        if changed is None:
            messages.send(self._ours, None)
            return
        with self._adopting(self._ours, changed, ()) as (pid, line):
            if pid:
                self._end_server()
                self._server = _Server(pid, line.dup(), start)

    def finish_run(self) -> None:
        """Raises StaleEnvironment if the run does not count."""
        assert self._start
        self._drop_messages()
        if self._late_imports is None:
            self._late_imports = messages.read_lines(self._start.records, messages.LATE_IMPORTS)
        runs = messages.read_lines(self._start.records, messages.CARD_USERS)
        if self.has_resumed and set(runs) - {str(self._runs)}:
            raise StaleEnvironment

    def close(self) -> None:
        self._end_server()
        self._ours.close()
        self._theirs.close()

    def _drop_messages(self) -> None:
        """Those of a run that was killed as it made an offer."""
        for end in self._ours, self._theirs:
            while select.select([end], [], [], 0)[0]:
                end.recv(1)

    @contextlib.contextmanager
    def _adopting(
        self, to: socket.socket, request: object, descriptors: Sequence[int]
    ) -> Iterator[tuple[int | None, socket.socket]]:
        """Ask for a fork. Gives its pid, or None if it failed, and a socket to it."""
        ours, theirs = messages.pair()
        with ours:
            _system.call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 1)
            try:
                with theirs:
                    messages.send(to, request, [theirs.fileno(), *descriptors])
                pid = self._wait_for_pid(ours)
            except OSError:
                pid = None
            finally:
                _system.call_libc("prctl", _PR_SET_CHILD_SUBREAPER, 0)
            yield pid, ours

    def _wait_for_pid(self, line: socket.socket) -> int | None:
        """A program that is killed before it has read the request leaves the socket open."""
        while not select.select([line], [], [], 1)[0]:
            if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return None
        pid: int | None = messages.receive(line)[0]
        return pid

    def _end_server(self) -> None:
        if server := self._server:
            self._server = None
            server.line.close()
            os.kill(server.pid, signal.SIGKILL)
            os.waitpid(server.pid, 0)


def _is_started_by(python: list[str], command: list[str]) -> bool:
    """Whether the command is that Python or its script, and not a shell that has become it."""
    own = python[-len(command) :]
    same_name = os.path.basename(own[0]) == os.path.basename(command[0])
    return own[1:] == command[1:] and (same_name or len(python) == len(command))

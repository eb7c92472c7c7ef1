"""What the launcher and the program say to each other, over sockets and in the records' folder."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

CARD_USERS = "card-users"  # A line from each further process that used the card, with its `run`.
LATE_IMPORTS = "late-imports"  # A line for each module that came too late for the fork server.
_LONGEST = 1 << 17
_MOST_DESCRIPTORS = 4


class Invitation(NamedTuple):
    """It stands in the environment."""

    run: int
    launcher: int  # Its pid.
    socket: int
    searched: list[int]  # The arguments that differ between runs, counted from the end.


class Resumption(NamedTuple):
    """What a fork needs to become another run."""

    variables: dict[str, str]  # Those that differ from the fork server's.
    arguments: list[str]  # The new values of the searched ones.
    late_imports: list[str]


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(to: socket.socket, value: object, descriptors: Sequence[int] = ()) -> None:
    """Raises OSError if the other side has gone, or the message is too long."""
    if len(data := json.dumps(value).encode()) >= _LONGEST:
        raise OSError("the message is too long")
    socket.send_fds(to, [data], descriptors)


def receive(source: socket.socket) -> tuple[Any, list[int]]:
    """The value is None if the other side has gone."""
    data, descriptors, _, _ = socket.recv_fds(source, _LONGEST, _MOST_DESCRIPTORS)
    return json.loads(data or "null"), descriptors


def append_line(folder: str, name: str, line: object) -> None:
    if os.path.isdir(folder):  # It is gone if this process outlived its run.
        with open(os.path.join(folder, name), "a") as file:
            file.write(f"{line}\n")


def read_lines(folder: str, name: str) -> list[str]:
    if not os.path.exists(path := os.path.join(folder, name)):
        return []
    with open(path) as file:
        return file.read().split()

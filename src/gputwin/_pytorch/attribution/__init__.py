"""Telling the journal what each block is: its module, its tensor, and what holds it."""

import os

from gputwin._system import FOLDER_VARIABLE


def apply() -> None:
    if os.environ.get(FOLDER_VARIABLE):  # Otherwise there is no journal, and no report.
        from gputwin._pytorch.attribution.observer import Observer

        Observer().connect()

"""Python imports this at start-up, since `gputwin run` puts its folder on PYTHONPATH."""

import atexit
import os
import sys


def _note_other_python() -> None:
    records = os.environ.get("GPUTWIN_RECORDS", "")
    if "torch" in sys.modules and os.path.isdir(records):
        with open(os.path.join(records, "other-pythons"), "a") as file:
            file.write(sys.executable + "\n")


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        from gputwin._pytorch import activation
    except (ImportError, SyntaxError):
        atexit.register(_note_other_python)  # Such as a tool's own. Its torch sees no GPU.
    else:
        activation.activate_on_import()

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # The user's own, which this one has shadowed.
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()

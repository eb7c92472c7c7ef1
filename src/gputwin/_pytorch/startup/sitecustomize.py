"""Python imports this at start-up, since `gputwin run` puts its folder on PYTHONPATH."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    try:
        from gputwin._pytorch import activation
    except (ImportError, SyntaxError):
        pass  # Another Python, such as a tool's own. Its torch, if it has one, sees no GPU.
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

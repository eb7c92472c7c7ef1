"""Python programs that are run whole, in a process of their own."""

import re
import subprocess
import sys

_ERROR = re.compile(r"^(?:\[rank\d+\]: )?(?:\w+\.)*(\w*(?:Error|Exception)\b.*)", re.MULTILINE)
_SECONDS = 200


def _run(arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=_SECONDS,
    )


def outcome(*arguments):
    """How a program that may fail ends."""
    done = _run(arguments)
    errors = _ERROR.findall(done.stderr) if done.returncode else []
    return {"exit_code": done.returncode, "error": errors[-1][:500] if errors else ""}


def check(*arguments):
    """The last line that a program prints. It must succeed."""
    done = _run(arguments)
    if done.returncode:
        return {"failed": (done.stdout + done.stderr)[-20000:]}
    return done.stdout.strip().splitlines()[-1]

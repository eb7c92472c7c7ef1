"""Mistakes fail as they do in PyTorch's CUDA build, from which the outcomes were recorded."""

import json
import re

import pytest
from support import fact, gputwin, output, script

from gputwin._pytorch.bridge import BRIDGE

FACTS = fact("misuse.json", str(BRIDGE.profile))

# In the first of these, PyTorch reads memory that it has not initialised. In the second, up to
# 2.11, a negative size overflows and is granted.
CASES = [
    case
    for case in FACTS["cases"]
    if case.get("raises") != "UnicodeDecodeError"
    and not ("returns" in case and case["code"].endswith("caching_allocator_alloc(-1)"))
]

# Each case needs a process in which CUDA has not started, so each gets a fork.
RUNNER = """
    import json, os, sys
    import torch

    facts = json.load(sys.stdin)

    def attempt(code):
        scope = {"torch": torch}
        exec(facts["prelude"], scope)
        # On the stand-in, even the shortest sleep lasted until something waited for it.
        *setup, last = code.replace("_sleep(1)", "_sleep(10**12)").split("; ")
        try:
            exec("\\n".join(setup), scope)
            return {"returns": repr(eval(last, scope))}
        except Exception as error:
            return {"raises": type(error).__name__, "message": str(error)}

    for case in facts["cases"]:
        if not os.fork():
            print(json.dumps([case["code"], attempt(case["code"])]), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    runner = script(tmp_path_factory.mktemp("misuse"), RUNNER)
    done = gputwin("run", "--memory", "1GiB", "--overhead", 0, runner, input=json.dumps(FACTS))
    return dict(map(json.loads, output(done).splitlines()))


def essence(message):
    """Leave out what differs from run to run, and the words that PyTorch garbles."""
    if "Index out of bounds in ConfigTokenizer" in message:
        return "Index out of bounds in ConfigTokenizer"
    message = re.sub("0x[0-9a-f]{9,}", "ADDRESS", message).replace("\x01", "1")
    return re.split("This could be because|Search for `|CUDA call was originally", message)[0]


def test_each_misuse_ends_as_on_cuda(outcomes):
    for case in CASES:
        got = outcomes[case["code"]]
        if "returns" in case:
            assert essence(got.get("returns", "")) == essence(case["returns"]), case["code"]
        else:
            assert got.get("raises") == case["raises"], (case["code"], got)
            assert essence(got["message"]).startswith(essence(case["message"])), case["code"]
    assert len(CASES) > 80

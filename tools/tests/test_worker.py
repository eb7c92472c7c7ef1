import sys

from tools.recorder.jobs import Job, isolated
from tools.recorder.target import Target


def test_a_call_that_fails_crashes_or_hangs_costs_only_its_own_result():
    sources = {
        "first": "1 + 1",
        "raises": "1 / 0",
        "crashes": "__import__('os')._exit(7)",
        "crashes_later": "({'known': n} if n < 3 else __import__('os')._exit(8) for n in range(4))",
        "hangs": "__import__('time').sleep(100)",
        "last": "print('noise') or 3",
    }
    jobs = [Job("builtins:eval", {key: [code] for key, code in sources.items()}, seconds=2)]
    jobs += isolated("os:getpid", {"one": [], "other": []})
    results = Target([sys.executable], workers=2).run(jobs)
    assert "ZeroDivisionError" in results.pop("raises")["failed"]
    assert results.pop("one") != results.pop("other")
    assert results == {
        "first": 2,
        "crashes": {"failed": "exit code 7"},
        "crashes_later": {"known": 2, "failed": "exit code 8"},
        "hangs": {"failed": "out of time"},
        "last": 3,
    }

"""Virtual GPUs for a pytest process, and failing each test for what the checks found in it."""

import contextlib
import os
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from gputwin import _system
from gputwin._checks import findings
from gputwin._checks.ignores import ignores
from gputwin._drivers.virtual.machine import Machine
from gputwin._files.scratch import scratch_folder
from gputwin._pytorch import activation
from gputwin._pytorch.environment import share_cores
from gputwin._runtime.new_records import NewRecords
from gputwin._runtime.runtime import RUNTIME
from gputwin._units import format_size, parse_size

_CAVEATS = "gputwin_caveats"


class Checks:
    def __init__(self, config: pytest.Config, options: Any) -> None:
        config.add_cleanup((cleanup := contextlib.ExitStack()).close)
        try:
            _system.require_linux()
            folder = os.environ[_system.FOLDER_VARIABLE] = cleanup.enter_context(scratch_folder())
            self._machine = Machine.from_environment(
                options.gputwin_gpu, options.gputwin_gpus, options.gputwin_memory
            )
            self._ignores = ignores(options.gputwin_ignore, str(config.rootpath))
            if "PYTEST_XDIST_WORKER" in os.environ:
                share_cores()
            activation.activate_lazily(self._machine)
        except (ValueError, _system.SetupError) as error:
            raise pytest.UsageError(f"gputwin: {error}") from None
        RUNTIME.restart_record()
        self._records = NewRecords(folder)
        self._before: dict[int, tuple[int, int]] = {}

    def pytest_report_header(self) -> str:
        return f"gputwin: {self._machine}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        _settle()
        self._judge(strict=False)  # What came up between tests is no test's fault.
        _marked(item)
        try:
            return (yield)
        finally:
            self._before = _watermarks()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        expected, cap = _marked(item)
        try:
            yield
        except BaseException:
            _settle()
            self._judge(expected, strict=False)
            raise
        for device, (most, _) in _watermarks().items():
            grown = most - self._before.get(device, (0, 0))[1]
            if cap is not None and grown > cap:
                problem = (
                    f"{format_size(grown)} on GPU {device}, over the cap of {format_size(cap)}"
                )
                pytest.fail(f"the test allocated {problem}", pytrace=False)
        _settle()
        if missing := expected - self._judge(expected):
            pytest.fail(f"expected a finding of kind {', '.join(sorted(missing))}", pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, None, None]:
        yield
        _settle()
        self._judge()

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput[_CAVEATS] = list(self._records.caveats)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._records.caveats |= dict.fromkeys(getattr(node, "workeroutput", {}).get(_CAVEATS, []))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for caveat in self._records.caveats:
            terminalreporter.write_line(f"gputwin: caveat: {caveat}")

    def _judge(self, expected: frozenset[str] = frozenset(), strict: bool = True) -> set[str]:
        """The kinds of the new findings. An unexpected error fails the test, or else warns."""
        news, errors = self._records.findings(), []
        for finding, count in news.items():
            if finding.kind in expected or any(rule.covers(finding) for rule in self._ignores):
                continue
            text = "\n".join(finding.describe(count))
            if strict and finding.severity == "error":
                errors.append(text)
            else:
                warnings.warn(pytest.PytestWarning(text), stacklevel=1)
        if errors:
            pytest.fail("\n\n".join(errors), pytrace=False)
        return {finding.kind for finding in news}


def _marked(item: pytest.Item) -> tuple[frozenset[str], int | None]:
    settings: dict[str, Any] = {}
    try:
        for marker in item.iter_markers("gputwin"):
            if marker.args or marker.kwargs.keys() - {"expect", "max_memory"}:
                raise ValueError("it takes expect= and max_memory= only")
            settings = {**marker.kwargs, **settings}
        kinds, cap = settings.get("expect", ()), settings.get("max_memory")
        kinds = kinds if isinstance(kinds, list | tuple | set) else [kinds]
        return frozenset(map(findings.known_kind, kinds)), None if cap is None else parse_size(cap)
    except ValueError as error:
        problem = f"bad gputwin marker: {error}"
    pytest.fail(problem, pytrace=False)


def _watermarks() -> dict[int, tuple[int, int]]:
    return RUNTIME.session().allocator.take_watermarks() if RUNTIME.initialized else {}


def _settle() -> None:
    """One test's work never races with the next one's."""
    if RUNTIME.initialized:
        session = RUNTIME.session()
        for device in range(session.device_count):
            session.monitor.saw_end(session.monitor.mark_device(device))

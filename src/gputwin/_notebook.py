"""`%load_ext gputwin`: virtual GPUs in IPython, with findings under the cell that caused them."""

import atexit
import contextlib
import os
import sys
from typing import Any

from gputwin import _system
from gputwin._checks.findings import Location
from gputwin._checks.ignores import Ignore, ignores
from gputwin._drivers.virtual.machine import Machine
from gputwin._files.scratch import scratch_folder
from gputwin._pytorch import activation
from gputwin._runtime.new_records import NewRecords
from gputwin._runtime.runtime import RUNTIME
from gputwin._system import FOLDER_VARIABLE


def load(shell: Any) -> None:
    if any(isinstance(callback, _Reporter) for callback in shell.events.callbacks["post_run_cell"]):
        return  # `%reload_ext`: the GPUs cannot be taken away, so there is nothing to load again.
    _system.require_linux()
    rules = ignores([], os.getcwd())
    if "torch" in sys.modules:
        activation.activate(None, None, None, None)
    else:
        activation.activate_lazily(Machine.from_environment())
    cleanup, pid = contextlib.ExitStack(), os.getpid()
    atexit.register(lambda: cleanup.close() if os.getpid() == pid else None)
    folder = os.environ[FOLDER_VARIABLE] = cleanup.enter_context(scratch_folder())
    RUNTIME.restart_record()
    shell.events.register("post_run_cell", _Reporter(shell, NewRecords(folder), rules))


class _Reporter:
    def __init__(self, shell: Any, records: NewRecords, ignores: list[Ignore]) -> None:
        self._shell, self._records, self._ignores = shell, records, ignores
        self._caveats_shown = 0

    def __call__(self, result: object) -> None:
        if RUNTIME.initialized:
            RUNTIME.session().monitor.drain()
        for finding, count in self._records.findings().items():
            if not any(rule.covers(finding) for rule in self._ignores):
                named = finding._replace(locations=tuple(map(self._name_cell, finding.locations)))
                print("gputwin:", "\n".join(named.describe(count)), file=sys.stderr, flush=True)
        for caveat in list(self._records.caveats)[self._caveats_shown :]:
            print(f"gputwin: caveat: {caveat}", file=sys.stderr, flush=True)
        self._caveats_shown = len(self._records.caveats)

    def _name_cell(self, place: Location) -> Location:
        """As IPython's tracebacks do: `Cell In[3]`."""
        name_of = getattr(self._shell.compile, "format_code_name", None)  # IPython 7 lacks it.
        name = name_of and name_of(place.file)
        return place._replace(file=" ".join(name)) if name else place

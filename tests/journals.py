"""The journals of many small programs that share a process, each on a GPU of its own."""

import sys

from support import call, script

from gputwin._analysis.explanation import Explainer
from gputwin._analysis.journal import read_journal, read_stacks
from gputwin._analysis.playback import Playback
from gputwin._runtime.labels import read_labels
from gputwin._runtime.record_reader import read_records
from gputwin._system import FOLDER_VARIABLE


def explained(folder, definitions, calls, exit_code=0):
    """An explainer for each name in `calls`, whose values are statements."""
    lines = [f"import gc, gputwin; gputwin.activate(gpus={len(calls)})", definitions]
    lines += [
        f"torch.cuda.set_device({n}); {c}; gc.collect()" for n, c in enumerate(calls.values())
    ]
    # Workspaces of the usual sizes would be much of a small model's peak.
    workspaces = {"CUBLAS_WORKSPACE_CONFIG": ":16:8", "CUBLASLT_WORKSPACE_SIZE": 128}
    variables = {FOLDER_VARIABLE: folder, **workspaces}
    done = call(sys.executable, script(folder, "\n".join(lines)), env=variables)
    assert done.returncode == exit_code, done.stderr
    (record,) = read_records(str(folder))
    assert not [text for text, *_ in record.caveats if "parameters" in text]
    tables = read_stacks(f"{record.prefix}.stacks"), read_labels(f"{record.prefix}.labels")
    return {
        list(calls)[int(device.journal.rpartition(".")[2])]: Explainer(Playback(trace))
        for device in record.devices
        for trace in read_journal(device.journal, *tables, device.settings)
    }

"""The shared workloads, with the operator that made each allocation."""

import torch

from probes import memory
from probes.history import History
from tools.recorder.oracle import driver


def _start():
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN cannot run on the stand-in.
    torch.cuda.init()


def model(name):
    _start()
    marks, events = History(with_operators=True).watch(lambda: memory.model_marks(name))
    return {
        "marks": marks,
        "events": events,
        "device_reads": driver.reads(),
        "final_stats": torch.cuda.memory_stats(),
    }


def operator(setup, expression):
    _start()
    before = driver.reads()
    call = memory.call_events(setup, expression, with_operators=True)
    reads = {} if "error" in call else {"device_reads": driver.reads() - before}
    return {"setup": setup, "expression": expression} | call | reads

"""Makes a trace's calls through `torch.cuda`, and keeps all that can be observed."""

import contextlib

import torch
from torch import cuda

from tools.recorder.oracle import driver

COLUMNS = [
    "allocated_bytes",
    "reserved_bytes",
    "active_bytes",
    "inactive_split_bytes",
    "requested_bytes",
]
_CHECKPOINT_EVERY = 500
_MOST_MESSAGES = 8
_SEGMENT_KEYS = (
    "total_size",
    "allocated_size",
    "active_size",
    "requested_size",
    "segment_type",
    "is_expandable",
)


class Player:
    """An op is the name of one of the methods that begin with `_op_`, then its arguments."""

    def __init__(self, side_streams):
        cuda.init()
        self.streams = [cuda.default_stream(), *(cuda.Stream() for _ in range(side_streams))]
        self.tensors, self.pools, self.graphs = {}, {}, {}
        self.ops, self.results, self.after = [], [], []
        self.checkpoints, self.oom_messages = {}, {}
        self._entered = contextlib.ExitStack()  # Pools and captures are never nested.

    def play(self, name, *arguments):
        index = len(self.ops)
        if index and (index % _CHECKPOINT_EVERY == 0 or name.startswith("reset_")):
            self.checkpoints[str(index - 1)] = cuda.memory_stats()
        result = getattr(self, f"_op_{name}")(*arguments)
        stats = cuda.memory_stats_as_nested_dict()
        self.ops.append([name, *arguments])
        self.results.append(result)
        self.after.append([stats[column]["all"]["current"] for column in COLUMNS])
        return result

    def observations(self):
        segments = map(self._describe, cuda.memory_snapshot())
        return {
            "columns": COLUMNS,
            "ops": self.ops,
            "results": self.results,
            "after": self.after,
            "oom_messages": self.oom_messages,
            "checkpoints": self.checkpoints,
            "final_stats": cuda.memory_stats(),
            "final_snapshot": sorted(segments, key=lambda each: (each["segment"], each["offset"])),
        }

    def _describe(self, segment):
        number, offset = driver.locate(segment["address"])
        base = segment["address"] - offset
        return {
            "segment": number,
            "offset": offset,
            "stream": [stream.cuda_stream for stream in self.streams].index(segment["stream"]),
            "pool": list(segment["segment_pool_id"]),
            **{key: segment[key] for key in _SEGMENT_KEYS},
            "blocks": [
                [block["address"] - base, block["size"], block["requested_size"], block["state"]]
                for block in segment["blocks"]
            ],
        }

    def _op_alloc(self, name, size, stream):
        try:
            with cuda.stream(self.streams[stream]):
                self.tensors[name] = torch.empty(size, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError as error:
            if len(self.oom_messages) < _MOST_MESSAGES:
                self.oom_messages[str(len(self.ops))] = str(error)
            return "oom"
        return driver.locate(self.tensors[name].data_ptr())

    def _op_free(self, name):
        del self.tensors[name]

    def _op_record_stream(self, name, stream):
        self.tensors[name].record_stream(self.streams[stream])

    def _op_busy(self, stream):
        with cuda.stream(self.streams[stream]):
            cuda._sleep(1)  # On the stand-in, no kernel ends until something waits for it.

    def _op_sync(self, stream):
        self.streams[stream].synchronize()

    def _op_empty_cache(self):
        cuda.empty_cache()

    def _op_reset_peak(self):
        cuda.reset_peak_memory_stats()

    def _op_reset_accumulated(self):
        cuda.reset_accumulated_memory_stats()

    def _op_set_fraction(self, fraction):
        cuda.set_per_process_memory_fraction(fraction)

    def _op_pool_new(self, name, use_on_oom, no_split):
        self.pools[name] = cuda.MemPool(use_on_oom=use_on_oom, no_split=no_split)
        return list(self.pools[name].id)

    def _op_pool_begin(self, name):
        self._entered.enter_context(cuda.use_mem_pool(self.pools[name]))

    def _op_pool_end(self, name):
        self._entered.close()

    def _op_pool_release(self, name):
        del self.pools[name]

    def _op_capture_begin(self, name, stream, other):
        self._entered.enter_context(cuda.stream(self.streams[stream]))
        self.graphs[name] = cuda.CUDAGraph()
        self.graphs[name].capture_begin(pool=None if other is None else self.graphs[other].pool())

    def _op_capture_end(self, name):
        self.graphs[name].capture_end()
        self._entered.close()
        return list(self.graphs[name].pool())

    def _op_graph_release(self, name):
        del self.graphs[name]

"""The allocator against recordings of PyTorch's own (see tests/data/README.md)."""

import pytest
from behaviours import BEHAVIOURS
from support import DATA, recorded

from gputwin._drivers.virtual.memory import DeviceMemory
from gputwin._runtime.graphs import Graph, new_pool_id
from gputwin.cuda import OutOfMemoryError
from gputwin.cuda.memory import _flatten

TRACES = sorted(path.name.split(".")[0] for path in (DATA / "traces").glob("*.json.gz"))
# Only the short traces were recorded with every release.
CASES = [(name, r) for name in TRACES for r in (BEHAVIOURS if "_short_" in name else ["2.14"])]
FOREVER = 10**13


class Player:
    def __init__(self, session, side_streams):
        self.session, self.allocator = session, session.allocator
        side = [session.streams.from_pool(0, 0) for _ in range(side_streams)]
        self.streams = [session.stream(0, 0), *side]
        self.addresses, self.pools = {}, {}

    def alloc(self, name, size, stream):
        self.addresses[name] = self.allocator.allocate(0, size, self.streams[stream].handle)
        return self.addresses[name]

    def free(self, name):
        self.allocator.free_checked(self.addresses.pop(name))

    def record_stream(self, name, stream):
        self.allocator.record_stream(self.addresses[name], 0, self.streams[stream].handle)

    def busy(self, stream):
        self.streams[stream].sleep(FOREVER)

    def sync(self, stream):
        self.streams[stream].synchronize()

    def empty_cache(self):
        self.allocator.empty_cache()

    def reset_peak(self):
        self.allocator.reset_peaks(0)

    def reset_accumulated(self):
        self.allocator.reset_accumulated(0)

    def set_fraction(self, fraction):
        self.allocator.set_fraction(0, fraction)

    def pool_new(self, name, use_on_oom, no_split):
        self.pools[name] = new_pool_id()
        self.allocator.create_pool(0, self.pools[name], use_on_oom, no_split)

    def pool_begin(self, name):
        self.allocator.begin_pool(0, self.pools[name], lambda stream: True)

    def pool_end(self, name):
        self.allocator.end_pool(0, self.pools[name])
        self.allocator.release_pool(0, self.pools[name])

    def pool_release(self, name):
        self.allocator.release_pool(0, self.pools.pop(name), empty=True)

    def capture_begin(self, name, stream, other):
        self.session.set_stream(self.streams[stream])
        self.pools["graph", name] = graph = Graph()
        graph.begin(None if other is None else self.pools["graph", other].pool(), "global")

    def capture_end(self, name):
        with pytest.warns(UserWarning, match="is empty"):
            self.pools["graph", name].end()
        self.session.set_stream(self.streams[0])

    def graph_release(self, name):
        del self.pools["graph", name]


def outline(segment, stream):
    blocks = [
        block if isinstance(block, list) else list(block.values()) for block in segment["blocks"]
    ]
    return (
        stream,
        [segment[key] for key in ("total_size", "allocated_size", "active_size", "requested_size")],
        segment["segment_type"],
        segment["is_expandable"],
        [(block[1], block[3]) for block in blocks],
    )


def hand_out_descending_addresses(monkeypatch):
    reserve, lowest = DeviceMemory.reserve, {}

    def reserve_below(memory, size):
        memory._cursor = lowest[memory] = lowest.get(memory, memory.addresses.stop) - size
        return reserve(memory, size)

    monkeypatch.setattr(DeviceMemory, "reserve", reserve_below)


def comparable(stats, behaviour):
    """PyTorch carries out deferred frees in the order of a hash table, and these sums show it."""
    if not behaviour.pools_act_as_captures:
        return stats
    return {k: v for k, v in stats.items() if "inactive_split" not in k or k.endswith("current")}


@pytest.mark.parametrize(("name", "release"), CASES)
def test_every_placement_statistic_and_message_is_pytorchs(
    name, release, make_current, monkeypatch
):
    trace, behaviour = recorded(f"traces/{name}.json.gz", release), BEHAVIOURS[release]
    if trace.get("descending"):
        hand_out_descending_addresses(monkeypatch)
    runtime = make_current(trace["capacity"], conf=trace["conf"])
    runtime.use_allocator_behaviour(behaviour)
    session = runtime.session()
    player, bases = Player(session, trace["side_streams"]), {}
    complete = trace["checkpoints"] | {str(len(trace["ops"]) - 1): trace["final_stats"]}
    steps = zip(trace["ops"], trace["results"], trace["after"], strict=True)
    for index, (op, result, after) in enumerate(steps):
        action = getattr(player, op[0])
        if result == "oom":
            with pytest.raises(OutOfMemoryError) as failure:
                action(*op[1:])
            assert str(failure.value) == trace["oom_messages"].get(str(index), str(failure.value))
        elif (address := action(*op[1:])) and result:
            segment, offset = result
            assert bases.setdefault(segment, address - offset) == address - offset, (index, op)
        stats = session.allocator.stats(0)
        assert [stats[name]["all"]["current"] for name in trace["columns"]] == after, (index, op)
        if str(index) in complete:
            ours, theirs = dict(_flatten(stats)), complete[str(index)]
            assert comparable(ours, behaviour) == comparable(theirs, behaviour), (index, op)

    numbers = {stream.handle: number for number, stream in enumerate(player.streams)}
    ours = [outline(s, numbers[s["stream"]]) for s in session.allocator.segments()]
    assert sorted(ours) == sorted(outline(s, s["stream"]) for s in trace["final_snapshot"])

"""Whatever the calls and the settings, the allocator's books balance and no byte is shared."""

import ctypes
import itertools
import random

import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import assert_books_balance

from gputwin._runtime.graphs import new_pool_id
from gputwin.cuda import OutOfMemoryError

MIB = 2**20
SETTINGS = [
    "",
    "max_split_size_mb:20,max_non_split_rounding_mb:32",
    "roundup_power2_divisions:[1:4,8:2,>:8]",
    "garbage_collection_threshold:0.4,per_process_memory_fraction:0.8",
    "large_segment_size_mb:32",
    "throw_on_cudamalloc_oom:True",
    "expandable_segments:True",
    "expandable_segments:True,garbage_collection_threshold:0.5,per_process_memory_fraction:0.9",
    "expandable_segments:True,max_split_size_mb:24",
]
sizes = strategies.one_of(
    *(strategies.integers(n, 4 * n) for n in (1, 1000, 2**19, 5 * MIB, 20 * MIB))
)
streams, picks = strategies.integers(0, 2), strategies.integers(0, 1000)


class Allocations(RuleBasedStateMachine):
    def __init__(self, session):
        super().__init__()
        self.session, self.allocator = session, session.allocator
        self.streams = [session.stream(0, 0), *(session.streams.from_pool(0, 0) for _ in range(2))]
        self.live, self.marks, self.pool = {}, itertools.cycle(range(1, 256)), None

    def pick(self, number):
        return list(self.live)[number % len(self.live)]

    @rule(sizes=strategies.lists(sizes, min_size=1, max_size=4), stream=streams)
    def allocate(self, sizes, stream):
        for size in sizes:
            try:
                address = self.allocator.allocate(0, size, self.streams[stream].handle)
            except OutOfMemoryError:
                return
            self.live[address] = size, next(self.marks)
            for end in address, address + size - 1:
                ctypes.memset(end, self.live[address][1], 1)

    @precondition(lambda self: self.live)
    @rule(number=picks, user=strategies.none() | streams)
    def free(self, number, user):
        address = self.pick(number)
        if user is not None:
            self.allocator.record_stream(address, 0, self.streams[user].handle)
        self.allocator.free_checked(address)
        del self.live[address]

    @rule(stream=streams, busy=strategies.booleans())
    def change_backlog(self, stream, busy):
        self.streams[stream].sleep(10**13) if busy else self.streams[stream].synchronize()

    @rule()
    def empty_cache(self):
        self.allocator.empty_cache()

    @rule(use_on_oom=strategies.booleans(), no_split=strategies.booleans())
    def enter_or_leave_pool(self, use_on_oom, no_split):
        if self.pool:
            self.allocator.end_pool(0, self.pool)
            for empty in False, True:
                self.allocator.release_pool(0, self.pool, empty)
            self.pool = None
        else:
            self.pool = new_pool_id()
            self.allocator.create_pool(0, self.pool, use_on_oom, no_split)
            self.allocator.begin_pool(0, self.pool, lambda stream: True)

    @invariant()
    def books_balance_and_contents_last(self):
        stats, segments = self.allocator.stats(0), self.allocator.segments()
        assert_books_balance(segments, stats)
        free, total = self.session.driver.mem_info(0)
        assert total - free == stats["reserved_bytes"]["all"]["current"]
        blocks = [
            b for segment in segments for b in segment["blocks"] if b["state"] == "active_allocated"
        ]
        assert {b["address"]: b["requested_size"] for b in blocks} == {
            a: n for a, (n, _) in self.live.items()
        }
        for address, (size, mark) in self.live.items():
            assert (
                ctypes.string_at(address, 1)[0]
                == ctypes.string_at(address + size - 1, 1)[0]
                == mark
            )

    def teardown(self):
        if self.pool:
            self.enter_or_leave_pool(False, False)
        for address in self.live:
            self.allocator.free_checked(address)
        self.allocator.empty_cache()
        assert self.allocator.segments() == []


@pytest.mark.parametrize("conf", SETTINGS)
def test_invariants_hold(conf, make_runtime):
    chosen = settings(
        max_examples=25, stateful_step_count=40, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(
        lambda: Allocations(make_runtime("256MiB", conf=conf).session()), settings=chosen
    )


@pytest.mark.parametrize("conf", ["", "expandable_segments:True"])
def test_each_of_thousands_of_holes_is_refilled_in_order_of_size_and_age(conf, make_runtime):
    allocator, chance = make_runtime(conf=conf).session().allocator, random.Random(0)
    holes = []
    for _ in range(3000):  # Each is between live blocks, and together they take 4 KiB.
        size = 512 * chance.randint(1, 6)
        _, hole, _ = (allocator.allocate(0, part, 0) for part in (512, size, 3584 - size))
        holes.append((size, hole))
    for _, address in chance.sample(holes, len(holes)):
        allocator.free_checked(address)
    for size, address in sorted(holes, key=lambda hole: hole[0]):
        assert allocator.allocate(0, size, 0) == address

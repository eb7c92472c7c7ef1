"""Judging a line whose memory keeps growing. It is a leak only if nothing usable holds it."""

import gc
from collections.abc import Callable
from itertools import compress

from gputwin._checks.findings import Location
from gputwin._checks.garbage import is_garbage
from gputwin._runtime.allocator.blocks import Block
from gputwin._runtime.allocator.caching import CachingAllocator
from gputwin._runtime.allocator.growth import RISES, Growth
from gputwin._runtime.allocator.ownership import Allocation
from gputwin._runtime.allocator.stacks import Stack, caller_of_backward
from gputwin._runtime.reporter import Reporter
from gputwin._units import format_size

_ENOUGH = RISES - 4
_MOST_LINES = 3
_CAUSES = {
    "graphs": (
        "autograd graphs that no backward pass uses",
        "keep loss.item() or tensor.detach() across steps, or compute under torch.no_grad()",
    ),
    "garbage": (
        "garbage in reference cycles",
        "break the cycle, or use a weakref: the collector does not see GPU memory",
    ),
}


class Leaks:
    def __init__(self, allocator: CachingAllocator, reporter: Reporter) -> None:
        # The block that an object of each type lets the program reach, or 0.
        self.holders: dict[type, Callable[[object], int]] = {Allocation: lambda o: o.address}  # type: ignore[attr-defined]
        # Further blocks that some holders lead to.
        self.reach: Callable[[list[object]], list[int]] = lambda holders: []
        # How often the most used leaf occurs in the autograd graphs of some holders.
        self.count_reuse: Callable[[list[object]], int] = lambda holders: 0
        self._allocator = allocator
        self._reporter = reporter
        self._growth = allocator.history.growth = Growth()
        allocator.on_growth = self._inspect

    def _inspect(self) -> None:
        if caller_of_backward():  # Its gradients in the making would look like a leak.
            return
        stacks, self._growth.due = self._growth.due, []
        blocks: dict[Stack, list[Block]] = {stack: [] for stack in stacks}
        for block in self._allocator.blocks():
            if block.stack in blocks:
                blocks[block.stack].append(block)
        blocks = {stack: own for stack, own in blocks.items() if len(own) >= _ENOUGH}
        if not blocks:
            return
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._judge(blocks)
        finally:
            if collecting:
                gc.enable()

    def _judge(self, blocks: dict[Stack, list[Block]]) -> None:
        objects = self._all_holders()
        addresses = [self.holders[type(o)](o) for o in objects]
        visible = {*addresses, *self.reach(objects)}
        hidden = {s: [b for b in own if b.address not in visible] for s, own in blocks.items()}
        # One foreach operator makes many hidden blocks too, but all in a row.
        hidden = {
            s: own for s, own in hidden.items() if min(len(own), s.interleaved_rises) >= _ENOUGH
        }
        # A deep model has as many hidden blocks, but uses each of its weights once.
        if hidden and self.count_reuse(objects) >= _ENOUGH:
            count = self._report("graphs", hidden)
            # A backward pass frees its own temporaries, whether or not it uses these graphs.
            forward = [own for stack, own in hidden.items() if not _is_in_backward(stack)]
            suspects = [block.address for own in forward for block in own]
            self._growth.suspect(suspects, count, list(hidden))
            return
        # One block from the middle of the largest line stands for all.
        stack = max(blocks, key=lambda stack: _size(blocks[stack]))
        chosen = blocks[stack][len(blocks[stack]) // 2].address
        group = [o for o, address in zip(objects, addresses, strict=True) if address == chosen]
        del objects
        if group and is_garbage(group) and self._are_only_holders(group, chosen):
            self._report("garbage", {stack: blocks[stack]})

    def _all_holders(self) -> list[object]:
        objects = gc.get_objects()  # There may be millions, so no Python code runs for each.
        return list(compress(objects, map(self.holders.__contains__, map(type, objects))))

    def _are_only_holders(self, garbage: list[object], address: int) -> bool:
        """Meanwhile, another thread may have made a parameter of the tensor, and dropped that."""
        known = set(map(id, garbage))
        others = [o for o in self._all_holders() if id(o) not in known]
        return address not in [self.holders[type(o)](o) for o in others]

    def _report(self, cause: str, blocks: dict[Stack, list[Block]]) -> memoryview:
        by_line: dict[Location, int] = {}
        for stack, own in blocks.items():
            place = self._reporter.place(stack, "")
            by_line[place] = by_line.get(place, 0) + _size(own)
        lines = sorted(by_line.items(), key=lambda item: -item[1])[:_MOST_LINES]
        holder, fix = _CAUSES[cause]
        steps = max(map(len, blocks.values()))
        return self._reporter.report(
            "memory-growth",
            f"memory grew to {format_size(sum(by_line.values()))} over {steps} steps, held "
            f"only by {holder}",
            fix,
            *(place._replace(role=f"{format_size(size)} from") for place, size in lines),
        )


def _is_in_backward(stack: Stack) -> bool:
    return any(name == "_engine_run_backward" for _, _, name in stack.frames())


def _size(blocks: list[Block]) -> int:
    return sum(block.size for block in blocks)

"""Reading PyTorch's memory snapshots, of any 2.x version.

A snapshot has the final segments and the latest events. What existed before the first event is
found by undoing the events.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any

from gputwin._analysis import pickles
from gputwin._analysis.pickles import BadSnapshot
from gputwin._analysis.ranges import Extent, Extents, joined
from gputwin._analysis.trace import Trace, parse_settings
from gputwin._runtime.allocator import events
from gputwin._runtime.allocator.events import Row
from gputwin._runtime.allocator.settings import SMALL_LIMIT
from gputwin._runtime.allocator.stacks import Frame

_ACTIONS = {names[0]: action for action, names in events.NAMES.items() if len(names) == 1}
_ACTIONS["free"] = events.FREE
_FREES = "free_requested", "free_completed", "free"
STEPS_PER_EVENT, SPARE_STEPS = 200, 2_000_000
_MOST_DEVICES = 256
_MOST_FRAMES = 10_000
_LONGEST_SETTINGS = 4096
_ENTRY_BYTES, _FRAME_BYTES = 16, 2  # The least that they take in a pickle of a real snapshot.
_SPARE_BYTES = 4096
_LARGEST_SEGMENT = 1 << 42
_NO_HISTORY = (
    "has no history to replay: call torch.cuda.memory._record_memory_history() before the work"
)


def read(path: str, caveats: list[str], advance: Callable[[int, int], None]) -> dict[int, Trace]:
    """The trace of each device that has one. `advance` gets the events done, and their total."""
    snapshot, size = pickles.load(path)
    if isinstance(snapshot, list) and all(isinstance(s, dict) and "blocks" in s for s in snapshot):
        raise BadSnapshot(_NO_HISTORY)
    if not isinstance(snapshot, dict) or "segments" not in snapshot:
        raise BadSnapshot(
            f"is not a memory snapshot: it holds a {type(snapshot).__name__} with no segments"
        )
    try:
        traces = _Reader(size, caveats).traces(snapshot, advance)
    except BadSnapshot:
        raise
    except KeyError as error:
        raise BadSnapshot(f"is a malformed snapshot: an entry has no {error}") from None
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise BadSnapshot(f"is a malformed snapshot: {error}") from None
    if not traces:
        raise BadSnapshot(_NO_HISTORY)
    return traces


def _number(
    entry: dict[str, Any], key: str, default: int | None = None, below: int = 1 << 64
) -> int:
    value = entry[key] if default is None else entry.get(key, default)
    if type(value) is not int or not 0 <= value < below:
        raise ValueError(f"'{key}' is not a whole number in its range")
    return value


def _pool(entry: dict[str, Any], key: str) -> int:
    first, second = entry.get(key) or (0, 0)
    if type(first) is not int or type(second) is not int:
        raise ValueError(f"'{key}' is not a pair of numbers")
    return events.pack_pool((first, second))


class _Reader:
    def __init__(self, size: int, caveats: list[str]) -> None:
        self._caveats = caveats
        self._budget = size + _SPARE_BYTES  # A pickle can refer to one entry again and again.
        self._stacks: list[list[Frame]] = [[]]
        self._frames: dict[int, Frame] = {}
        self._by_list: dict[int, int] = {}
        self._by_frames: dict[tuple[int, ...], int] = {(): 0}
        self._by_content: dict[tuple[Frame, ...], int] = {}

    def traces(
        self, snapshot: dict[str, Any], advance: Callable[[int, int], None]
    ) -> dict[int, Trace]:
        histories = self._items(snapshot.get("device_traces") or [])
        if len(histories) > _MOST_DEVICES:
            raise ValueError(f"it has {len(histories)} devices")
        segments: dict[int, list[dict[str, Any]]] = {}
        for segment in self._items(snapshot["segments"]):
            segments.setdefault(_number(segment, "device", 0), []).append(segment)
        settings, traces = self._settings(snapshot), {}
        done, total = 0, sum(len(self._items(history)) for history in histories)
        for device, history in enumerate(histories):
            rows: list[Row] = []
            for first in range(0, len(history), 50_000):
                rows += self._rows(history[first : first + 50_000])
                advance(done + first, total)
            done += len(history)
            if rows:
                state = list(self._state_before(rows, segments.get(device, [])))
                self._recover_stacks(state, history)
                paged = any(row[0] == events.SEGMENT_MAP for row in (*state, *rows))
                text = settings or ("expandable_segments:True" if paged else "")
                traces[device] = Trace(
                    state + rows,
                    len(state),
                    self._stacks,
                    text,
                    warm=bool(state),
                    settings_known=settings is not None or paged,
                    most_steps=STEPS_PER_EVENT * len(rows) + SPARE_STEPS * len(history) // total,
                )
        return traces

    def _items(self, value: object, bytes_each: int = _ENTRY_BYTES) -> list[Any]:
        if not isinstance(value, list | tuple):
            raise TypeError(f"a {type(value).__name__} stands where a list belongs")
        self._budget -= bytes_each * len(value)
        if self._budget < 0:
            raise BadSnapshot(
                "repeats its own parts: the limit is one event, segment or block for each "
                f"{_ENTRY_BYTES} bytes, and one frame for each {_FRAME_BYTES}"
            )
        return value  # type: ignore[return-value]

    def _settings(self, snapshot: dict[str, Any]) -> str | None:
        """None if the snapshot does not say, or says what cannot be read."""
        if not (recorded := snapshot.get("allocator_settings")):
            return None
        text = recorded.get("PYTORCH_CUDA_ALLOC_CONF") or recorded.get("PYTORCH_ALLOC_CONF") or ""
        if len(text) > _LONGEST_SETTINGS:
            raise BadSnapshot(
                f"has allocator settings of more than {_LONGEST_SETTINGS:,} characters, the limit"
            )
        try:
            parse_settings(text)
        except ValueError as error:
            self._caveats.append(f"The recorded allocator settings are passed over: {error}")
            return None
        return str(text)

    def _rows(self, history: list[dict[str, Any]]) -> Iterator[Row]:
        for entry in history:
            if not (action := _ACTIONS.get(entry["action"], 0)):
                continue
            failed, on_segment = action == events.OOM, events.SEGMENT_ALLOC <= action < events.OOM
            address = _number(entry, "device_free", 0) if failed else _number(entry, "addr")
            size = _number(entry, "size", below=1 << 62 if failed else _LARGEST_SEGMENT)
            stack = (
                0
                if events.FREE_REQUESTED <= action <= events.FREE
                else self._stack(entry.get("frames"))
            )
            pool = _pool(entry, "pool_id") if on_segment else 0
            moment = entry.get("time_us")
            moment = moment if type(moment) is int and 0 < moment < 1 << 62 else 0
            yield action, address, size, pool, _number(entry, "stream", 0), stack, moment

    def _stack(self, frames: list[dict[str, Any]] | None) -> int:
        """Events share their frames' dictionaries, so most stacks are known by identity."""
        if not frames:
            return 0
        if id(frames) not in self._by_list:
            if len(frames) > _MOST_FRAMES:
                raise BadSnapshot(f"has a stack of more than {_MOST_FRAMES:,} frames, the limit")
            identities = tuple(map(id, self._items(frames, _FRAME_BYTES)))
            if identities not in self._by_frames:
                content = tuple(map(self._frame, frames))
                if content not in self._by_content:
                    self._by_content[content] = len(self._stacks)
                    self._stacks.append(list(content))
                self._by_frames[identities] = self._by_content[content]
            self._by_list[id(frames)] = self._by_frames[identities]
        return self._by_list[id(frames)]

    def _frame(self, frame: dict[str, Any]) -> Frame:
        if id(frame) not in self._frames:
            self._frames[id(frame)] = _frame(frame)
        return self._frames[id(frame)]

    def _recover_stacks(self, state: list[Row], history: list[dict[str, Any]]) -> None:
        """Give blocks that were there at the start the stacks that their frees carry."""
        missing = {
            address: index
            for index, (action, address, _, _, _, stack, _) in enumerate(state)
            if action == events.ALLOC and not stack
        }
        if not missing or not self._frees_repeat_stacks(history):
            return
        for entry in history:
            if entry["action"] in _FREES and entry["addr"] in missing:
                index = missing.pop(entry["addr"])
                state[index] = (*state[index][:5], self._stack(entry.get("frames")), 0)

    def _frees_repeat_stacks(self, history: list[dict[str, Any]]) -> bool:
        """With context="alloc", a free has its allocation's stack. With "all", it has its own."""
        stacks, repeated = {}, False
        for entry in history:
            if entry["action"] == "alloc":
                stacks[entry["addr"]] = self._stack(entry.get("frames"))
            elif entry["action"] in _FREES and (stack := stacks.pop(entry["addr"], 0)):
                if self._stack(entry.get("frames")) != stack:
                    return False
                repeated = True
        return repeated

    def _state_before(self, rows: list[Row], segments: list[dict[str, Any]]) -> Iterator[Row]:
        extents, blocks, pending = Extents(), {}, set()
        for segment in segments:
            address, stream = _number(segment, "address"), _number(segment, "stream", 0)
            size = _number(segment, "total_size", below=_LARGEST_SEGMENT)
            pool = _pool(segment, "segment_pool_id")
            extents.add(Extent(address, size, stream, pool, bool(segment.get("is_expandable"))))
            for block in self._items(segment["blocks"]):
                size = _number(block, "size", below=_LARGEST_SEGMENT)
                if block["state"] != "inactive":
                    old = (block.get("history") or [{}])[0]  # Before 2.1, this had the details.
                    requested = _number(
                        block, "requested_size", _number(old, "real_size", size), _LARGEST_SEGMENT
                    )
                    stack = self._stack(block.get("frames") or old.get("frames"))
                    blocks[address] = requested or size, size, stream, stack
                    if block["state"] != "active_allocated":
                        pending.add(address)
                address += size

        for index in reversed(range(len(rows))):
            action, address, size, pool, stream, *rest = rows[index]
            if action == events.ALLOC:
                blocks.pop(address, None)
                pending.discard(address)
            elif action == events.FREE_COMPLETED:
                blocks[address] = size, 0, stream, 0
                pending.add(address)
            elif action in (events.FREE_REQUESTED, events.FREE):
                blocks.setdefault(address, (size, 0, stream, 0))
                pending.discard(address)
            elif action in (events.SEGMENT_ALLOC, events.SEGMENT_MAP):
                if not pool and (extent := extents.at(address)):  # Older events name no pool.
                    rows[index] = action, address, size, extent.pool, stream, rest[0], rest[1]
                extents.remove(address, size)
            elif action != events.OOM:
                extents.add(Extent(address, size, stream, pool, action == events.SEGMENT_UNMAP))

        _widen_unsplit(blocks, rows)
        for extent in joined(extents):
            made = events.SEGMENT_MAP if extent.expandable else events.SEGMENT_ALLOC
            yield made, extent.address, extent.size, extent.pool, extent.stream, 0, 0
        # From the top down, so that each block's size can be told from its neighbour's address.
        for address, details in sorted(blocks.items(), reverse=True):
            yield events.ALLOC, address, *details, 0
            if address in pending:
                yield events.FREE_REQUESTED, address, *details[:3], 0, 0


def _widen_unsplit(blocks: dict[int, tuple[int, int, int, int]], rows: list[Row]) -> None:
    """An event gives only the size asked for. Where the next block begins shows the whole."""
    starts, unsized = sorted(blocks), {start for start, block in blocks.items() if not block[1]}
    for action, address, *_ in rows:
        if action in (events.FREE_COMPLETED, events.FREE):
            unsized.discard(address)
        elif action == events.ALLOC and (index := bisect.bisect_left(starts, address)):
            start = starts[index - 1]
            requested, _, stream, stack = blocks[start]
            if start in unsized and 0 <= address - start - requested <= SMALL_LIMIT < requested:
                blocks[start] = requested, address - start, stream, stack
                unsized.remove(start)


def _frame(frame: dict[str, Any]) -> Frame:
    file, line, name = frame["filename"], frame["line"], frame["name"]
    if type(file) is not str or type(name) is not str or type(line) is not int:
        raise TypeError("a frame is not a file, a line and a name")
    return file[-500:], line if 0 <= line < 1 << 32 else 0, name[:200]

"""Files that nest or expand far beyond their size are refused, and real ones load unchanged."""

import gzip
import pickle

import pytest
from analysis.recordings import MIB, record
from support import gputwin

from gputwin._analysis import pickles

BASE, HUGE = 1 << 44, 1 << 41
FRAME = {"filename": "train.py", "line": 1, "name": "train"}


def as_key(opcodes):
    return b"\x80\x04}" + opcodes + b"K\x01s."


def event(action, address=BASE, size=512, **more):
    return {"action": action, "addr": address, "size": size, **more}


def dumped(*histories, **more):
    return pickle.dumps({"segments": [], "device_traces": list(histories), **more})


def remapping():
    actions = "segment_map", "alloc", "free_completed", "segment_unmap"
    return dumped([event(action, size=HUGE) for _ in range(100) for action in actions])


def shared_blocks():
    blocks = [{"size": 512, "state": "inactive"} for _ in range(1000)]
    segments = [
        {"address": BASE + n * MIB, "total_size": MIB, "blocks": blocks} for n in range(999)
    ]
    return dumped([event("alloc")], segments=segments)


DEEP, REPEATS = "nests tuples more than 16 deep", "repeats its own parts"
REFUSED = {
    "deep key": (DEEP, lambda: as_key(b")" + b"\x85" * 10**6)),
    "doubling key": (DEEP, lambda: as_key(b")" + b"2\x86" * 60)),
    "doubling through the memo": (DEEP, lambda: as_key(b")" + b"q\x00h\x00\x86" * 60)),
    "deep with marks": (DEEP, lambda: as_key(b"(" * 10**5 + b"t" * 10**5)),
    "deep frozenset": (DEEP, lambda: as_key(b"(" * 10**5 + b"\x91" * 10**5)),
    "deep member of a set": (DEEP, lambda: b"\x80\x04\x8f()" + b"\x85" * 10**6 + b"\x90."),
    "broad key": ("a container as a key", lambda: as_key(b"(" * 8 + b"N" + (b"2" * 99 + b"t") * 8)),
    "huge integer": ("more than 64 bits", lambda: dumped([event("alloc", size=1 << 10**6)])),
    "colliding keys": ("more than 64 bits", lambda: pickle.dumps({(2**61 - 1) << 20: 0})),
    "decimal integer": ("more than 64 bits", lambda: b"\x80\x02L" + b"9" * 10**6 + b"L\n."),
    "deep list": (
        "malformed",
        lambda: dumped()[:-1] + b"\x8c\x08segments" + b"(" * 10**6 + b"l" * 10**6 + b"s.",
    ),
    "huge memo": ("needs more memory", lambda: b"\x80\x02}r\xff\xff\xff\x7f."),
    "persistent id": ("damaged", lambda: b"\x80\x02NQ."),
    "one event many times": (REPEATS, lambda: dumped([event("alloc")] * 10**6)),
    "one history for all": (REPEATS, lambda: dumped(*[[event("alloc") for _ in range(999)]] * 256)),
    "shared blocks": (REPEATS, shared_blocks),
    "long stack": ("10,000 frames", lambda: dumped([event("alloc", frames=[FRAME] * 10**5)])),
    "long settings": (
        "4,096 characters",
        lambda: dumped(allocator_settings={"PYTORCH_ALLOC_CONF": " " * MIB}),
    ),
    "huge mappings": ("too many pages", remapping),
    "gzip bomb": ("200 times its size", lambda: gzip.compress(bytes(MIB)) * 4000),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_that_nests_or_expands_gets_one_line_that_names_the_limit(kind, tmp_path):
    cause, make = REFUSED[kind]
    (tmp_path / "file").write_bytes(make())
    done = gputwin("replay", "file", cwd=tmp_path)
    assert done.returncode == 2 and cause in done.stderr and done.stderr.count("\n") == 1


def loaded(folder, data):
    (folder / "file").write_bytes(data)
    return pickles.load(str(folder / "file"))[0]


def as_lists(value):
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return list(map(as_lists, value)) if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_snapshot_loads_whole_in_every_protocol(protocol, make_runtime, tmp_path):
    snapshot = record(make_runtime("8GiB").session())
    strings = ["\x85é\n." * n for n in (0, 51, 52, 10**5)]
    snapshot["notes"] = [*strings, ("shape", (2, 3, 4)), -1, 2**64 - 1, -(2**63), 0.5, None, True]
    assert as_lists(loaded(tmp_path, pickle.dumps(snapshot, protocol))) == as_lists(snapshot)


def test_equal_long_strings_become_one_so_that_they_are_never_compared(tmp_path):
    first, second = loaded(tmp_path, pickle.dumps(["x" * n for n in (1000, 1000)]))
    assert first is second


def test_a_pickle_that_is_cut_anywhere_is_called_truncated(tmp_path):
    whole = dumped([event("alloc", frames=[FRAME], pool_id=(0, 1), text="x" * 300, time=0.5)])
    for length in range(2, len(whole)):
        with pytest.raises(pickles.BadSnapshot, match="is truncated"):
            loaded(tmp_path, whole[:length])

"""`PYTORCH_CUDA_ALLOC_CONF`: its syntax, its errors, and the sizes that follow from it."""

import os
import re
from typing import Final

from gputwin._runtime.allocator.behaviour import DEFAULT_BEHAVIOUR, Behaviour
from gputwin._units import round_up

MIB: Final = 1 << 20  # Repeated here so that it compiles to a constant.


MIN_BLOCK: Final = 512
SMALL_LIMIT: Final = MIB  # Requests up to here come from the small pool,
SMALL_SEGMENT: Final = 2 * MIB  # in segments of this size.
SHARED_LIMIT: Final = 10 * MIB  # From here on, a request gets a segment of its own,
SEGMENT_STEP: Final = 2 * MIB  # rounded up to this.
UNLIMITED: Final = 1 << 61
_OCTAVES: Final = 16  # Divisions are set for each power of two from 1 MiB to 64 GiB.

# These change how fast a real allocator works, and none of its figures.
_IDLE_FLAGS: Final = (
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "pinned_use_background_threads",
    "pinned_free_catch_all",
)


class Tokens:
    def __init__(self, text: str) -> None:
        self.words: list[str] = re.findall(r"[,:\[\]]|[^,:\[\]]+", "".join(text.split()))
        self.position = 0

    def more(self) -> bool:
        return self.position < len(self.words)

    def peek(self) -> str:
        if not self.more():
            raise RuntimeError(
                "Index out of bounds in ConfigTokenizer: the allocator settings end too early"
            )
        return self.words[self.position]

    def take(self) -> str:
        word = self.peek()
        self.position += 1
        return word

    def expect(self, wanted: str) -> None:
        word = self.take()
        if word != wanted:
            raise RuntimeError(
                f"Expected '{wanted}' at index {self.position - 1} in ConfigTokenizer "
                f"but got '{word}'"
            )

    def flag(self) -> bool:
        word = self.take()
        if word not in ("True", "False"):
            raise ValueError(
                f"Expected 'True' or 'False' at index {self.position - 1} in ConfigTokenizer "
                f"but got '{word}'"
            )
        return word == "True"

    def word_or_list(self) -> str:
        words = [self.take()]
        while words[0] == "[" and words[-1] != "]":
            words.append(self.take())
        return "".join(words)

    # C++ reads a number's prefix and ignores the rest, and its error is the function's name.

    def integer(self) -> int:
        return int(self._prefix(r"[-+]?[0-9]+", "stoull")) % (1 << 64)

    def real(self) -> float:
        return float(self._prefix(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", "stod"))

    def _prefix(self, pattern: str, function: str) -> str:
        word = self.take()
        match = re.match(pattern, word)
        if match is None:
            raise ValueError(f"{function}: '{word}' in the allocator settings is not a number")
        return match[0]


class Settings:
    def __init__(self, behaviour: Behaviour = DEFAULT_BEHAVIOUR) -> None:
        self.behaviour = behaviour
        self.text = ""
        self.max_split_size = UNLIMITED
        self.max_non_split_rounding = 20 * MIB
        self.large_segment_size = 20 * MIB
        self.divisions = [0] * _OCTAVES
        self.rounds_by_division = False
        self.gc_threshold = 0.0
        self.expandable = False
        self.fraction = 1.0
        self.throw_on_oom = False
        self.pinned_max_round = UNLIMITED
        self.pinned_max_cached = UNLIMITED
        self.register_threads = 1
        self.flags: dict[str, bool] = {}  # Those that only a snapshot shows.
        self.unmodelled: list[str] = []

    def read_environment(self) -> None:
        text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
        self.update(text, "CUDA")

    def update(self, text: str, owner: str = "Accelerator") -> None:
        """Apply settings. As in PyTorch, three of them lapse unless repeated; the rest persist."""
        self.text = text
        self.max_split_size = UNLIMITED
        self.gc_threshold = 0.0
        self.divisions = [0] * _OCTAVES
        tokens = Tokens(text)
        given: list[str] = []
        while tokens.more():
            given.append(tokens.take())
            self._apply(given[-1], tokens, owner)
            if tokens.more():
                separator = tokens.peek()
                if separator == ":":  # PyTorch reads on, and takes what follows for a key.
                    tokens.take()
                else:
                    tokens.expect(",")
        self.rounds_by_division = max(self.divisions) > 1
        if "large_segment_size_mb" in given and "max_non_split_rounding_mb" not in given:
            self.max_non_split_rounding = self.large_segment_size
        self._require_segment_size("max_split_size_mb", self.max_split_size)
        self._require_segment_size("max_non_split_rounding_mb", self.max_non_split_rounding)

    def block_size(self, request: int) -> int:
        if self.rounds_by_division and request > MIN_BLOCK:
            power = request.bit_length() - 1
            divisions = self.divisions[min(max(power - 20, 0), _OCTAVES - 1)]
            if divisions > 1 and request > MIN_BLOCK * divisions:
                return round_up(request, (1 << power) // divisions)
        return (request + (MIN_BLOCK - 1)) & -MIN_BLOCK

    def segment_size(self, block_size: int) -> int:
        if block_size <= SMALL_LIMIT:
            return SMALL_SEGMENT
        if block_size < SHARED_LIMIT:
            return self.large_segment_size
        return round_up(block_size, SEGMENT_STEP)

    def _apply(self, key: str, tokens: Tokens, owner: str) -> None:
        if key not in _KEYS or key in self.behaviour.missing_settings:
            raise ValueError(f"Unrecognized key '{key}' in {owner} allocator config.")
        tokens.expect(":")
        if key == "max_split_size_mb":
            self.max_split_size = _megabytes(tokens)
        elif key == "max_non_split_rounding_mb":
            self.max_non_split_rounding = _megabytes(tokens)
        elif key == "large_segment_size_mb":
            size = _megabytes(tokens)
            _require(size > SHARED_LIMIT, f"CachingAllocator option {key} must be > 10 MB")
            self.large_segment_size = size
        elif key == "garbage_collection_threshold":
            share = tokens.real()
            _require(0 < share < 1, "garbage_collect_threshold is invalid, set it in (0.0, 1.0)")
            self.gc_threshold = share
        elif key == "per_process_memory_fraction":
            share = tokens.real()
            _require(0 <= share <= 1, f"{key} is invalid, set it in [0.0, 1.0]")
            self.fraction = share
        elif key == "roundup_power2_divisions":
            self._read_divisions(tokens)
        elif key == "expandable_segments":
            self.expandable = tokens.flag()
        elif key == "throw_on_cudamalloc_oom":
            self.throw_on_oom = tokens.flag()
        elif key == "pinned_max_round_threshold_mb":
            self.pinned_max_round = _megabytes(tokens)
        elif key == "pinned_max_cached_size_mb":
            self.pinned_max_cached = _megabytes(tokens)
        elif key == "pinned_num_register_threads":
            threads = tokens.integer()
            _require(_is_power_of_2(threads), "Number of register threads has to be power of 2")
            self.register_threads = threads
        elif key.startswith("expandable_segments_reserve"):
            self.unmodelled.append(f"{key}:{tokens.word_or_list()}")
        elif key == "pinned_reserve_segment_size_mb":
            self.unmodelled.append(f"{key}:{tokens.integer()}")
        elif key == "backend":
            backend = tokens.take()
            known = backend in ("native", "cudaMallocAsync")
            _require(known, "Unknown allocator backend, options are native and cudaMallocAsync")
            if backend != "native":
                self.unmodelled.append(f"{key}:{backend}")
        else:
            self.flags[key] = tokens.flag()
            if self.flags[key] and key not in _IDLE_FLAGS:
                self.unmodelled.append(f"{key}:True")

    def _read_divisions(self, tokens: Tokens) -> None:
        complaint = "For roundups, the divisions has to be power of 2 "
        if tokens.peek() != "[":
            divisions = tokens.integer()
            _require(_is_power_of_2(divisions), complaint)
            self.divisions = [divisions] * _OCTAVES
            return
        tokens.take()
        after = 0
        while tokens.peek() != "]":
            if tokens.peek() == ">":
                tokens.take()
                first, last = after, _OCTAVES - 1
            else:
                megabytes = tokens.integer()
                _require(
                    _is_power_of_2(megabytes), "For roundups, the intervals have to be power of 2 "
                )
                last = min(megabytes.bit_length() - 1, _OCTAVES - 1)
                first = last if after else 0  # The first entry covers all smaller sizes too.
            tokens.expect(":")
            divisions = tokens.integer()
            _require(
                not divisions or _is_power_of_2(divisions), complaint + "or 0 to disable roundup "
            )
            for octave in range(first, last + 1):
                self.divisions[octave] = divisions
            after = last + 1
            if tokens.peek() != "]":
                tokens.expect(",")
        tokens.take()

    def _require_segment_size(self, key: str, size: int) -> None:
        least = self.large_segment_size
        _require(
            size >= least, f"CachingAllocator option {key} too small, must be >= {least // MIB}"
        )


_KEYS: Final = (
    *_IDLE_FLAGS,
    "backend",
    "expandable_segments",
    "expandable_segments_reserve",
    "expandable_segments_reserve_by_class",
    "garbage_collection_threshold",
    "graph_capture_record_stream_reuse",
    "large_segment_size_mb",
    "max_non_split_rounding_mb",
    "max_split_size_mb",
    "per_process_memory_fraction",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "roundup_power2_divisions",
    "throw_on_cudamalloc_oom",
)


def shown(size: int) -> int:
    """A limit as statistics and snapshots give it."""
    return -1 if size == UNLIMITED else size


def _megabytes(tokens: Tokens) -> int:
    return min(tokens.integer() * MIB, UNLIMITED)


def _is_power_of_2(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def _require(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)

"""What a kernel has to do, in terms that hold for every card. `costs` gives its time on one.

Fields are numbers, strings or booleans, since kernels are stored as JSON. Sizes are in bytes. A
dtype is as torch names it, or "tf32" where that is allowed, or "float8" or "float4" for any such.
"""

import dataclasses
import typing
from typing import Any

from gputwin._units import ceil_div

_ITEM_SIZES = {
    "float64": 8,
    "float32": 4,
    "tf32": 4,
    "float16": 2,
    "bfloat16": 2,
    "int8": 1,
    "float8": 1,
    "float4": 0.5,
}


def item_size(dtype: str) -> float:
    return _ITEM_SIZES[dtype]


@dataclasses.dataclass(frozen=True, slots=True)
class MemoryBound:
    """One pass over some tensors. Its kind tells how much work an element takes besides."""

    read: int
    written: int
    kind: str = "vectorized"  # `constants.tsv` has a row "cycles.KIND" for each.
    elements: int = 0
    in_turn: int = 0  # How many of them one thread does, where there are too few threads.

    @property
    def name(self) -> str:
        return "Memcpy DtoD (Device -> Device)" if self.kind == "copy" else f"{self.kind}_kernel"


@dataclasses.dataclass(frozen=True, slots=True)
class RowWise:
    """Each row has a block of threads to itself, which may have to read it several times."""

    read: int
    written: int
    kind: str  # `constants.tsv` has the rows "cycles.KIND" and "row_cycles.KIND".
    rows: int
    length: int
    passes: int = 1

    @property
    def name(self) -> str:
        return f"{self.kind}_kernel"


@dataclasses.dataclass(frozen=True, slots=True)
class MultiTensor:
    """The launches of `multi_tensor_apply` for one foreach operator or fused optimizer."""

    read: int
    written: int
    tensors: int  # In one list.
    lists: int
    chunks: int  # Each has a block of threads to itself.
    largest_chunk: int  # What is read and written for it.

    @property
    def name(self) -> str:
        return "multi_tensor_apply_kernel"

    @property
    def launches(self) -> int:
        """A launch's table holds 320 chunks, and fewer tensors the more lists there are."""
        most_tensors = (110, 64, 48, 36, 30)[min(self.lists, 5) - 1]
        return max(ceil_div(self.tensors, most_tensors), ceil_div(self.chunks, 320))


@dataclasses.dataclass(frozen=True, slots=True)
class Product:
    """`batch` products of an m by k and a k by n matrix."""

    batch: int
    m: int
    n: int
    k: int
    dtype: str
    alignment: int = 16  # The largest power of two up to 16 that divides each row's address.
    weight_bits: int = 0  # The second matrix is stored with so few, and unpacked by the kernel.

    @property
    def name(self) -> str:
        return f"{'gemv' if min(self.m, self.n) == 1 else 'gemm'}_{self.dtype}"

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k


@dataclasses.dataclass(frozen=True, slots=True)
class Convolution:
    """In the terms of the forward pass, whichever the direction."""

    direction: str  # "forward", or the backward pass for the "data" or for the "filter".
    batch: int
    in_channels: int
    out_channels: int
    groups: int
    in_positions: int  # The height times the width.
    out_positions: int
    taps: int  # The filter's height times its width.
    dtype: str
    channels_last: bool = False
    cudnn: bool = True

    @property
    def name(self) -> str:
        direction = {"forward": "fprop", "data": "dgrad", "filter": "wgrad"}[self.direction]
        return f"{'depthwise_' * self.is_depthwise}conv_{direction}_{self.dtype}"

    @property
    def is_depthwise(self) -> bool:
        return 1 < self.groups == self.in_channels

    @property
    def flops(self) -> int:
        outputs = self.batch * self.out_positions * self.out_channels
        return 2 * outputs * self.taps * self.in_channels // self.groups


@dataclasses.dataclass(frozen=True, slots=True)
class Attention:
    """The fused kernels. Math attention is a series of ordinary operators."""

    # "flash", "efficient" or "cudnn". With "_or_cudnn", PyTorch prefers cuDNN on Hopper and B200.
    backend: str
    backward: bool
    batch: int
    heads: int
    key_heads: int
    length: int
    key_length: int
    features: int  # Of one head.
    dtype: str
    causal: bool = False
    window: int = 0  # If it is not 0, a query sees at most so many keys.
    bias: int = 0  # The size of the mask.
    dropout: bool = False
    lengths_known: bool = True  # Otherwise they are values on the device, and these are guesses.

    @property
    def name(self) -> str:
        backend = self.backend.removesuffix("_or_cudnn")
        return f"{backend}_attention_{'bwd' if self.backward else 'fwd'}_{self.dtype}"


@dataclasses.dataclass(frozen=True, slots=True)
class Recurrence:
    """The part of a recurrent layer that goes step by step: a product and the cell's gates."""

    steps: int
    batch: int
    inputs: int  # The width of the hidden state,
    outputs: int  # and that of all gates together.
    dtype: str
    persistent: bool  # One kernel keeps the weights on the chip over all steps.

    @property
    def name(self) -> str:
        return f"rnn_{'persistent' if self.persistent else 'steps'}_{self.dtype}"


@dataclasses.dataclass(frozen=True, slots=True)
class Factorization:
    """A routine of cuSOLVER or cuFFT."""

    routine: str
    flops: int
    dtype: str
    size: int
    steps: int  # That have to follow one another, such as a matrix's columns.

    @property
    def name(self) -> str:
        return f"{self.routine}_{self.dtype}"


@dataclasses.dataclass(frozen=True, slots=True)
class Compiled:
    """A Triton kernel, which may be Inductor's."""

    name: str
    read: int
    written: int
    programs: int
    flops: int = 0  # Of its `tl.dot`.
    dtype: str = "float16"
    loops_known: bool = True  # Otherwise some loop's length depends on values, and is a guess.


@dataclasses.dataclass(frozen=True, slots=True)
class HostCopy:
    size: int
    upload: bool
    pinned: bool

    @property
    def name(self) -> str:
        host = "Pinned" if self.pinned else "Pageable"
        if self.upload:
            return f"Memcpy HtoD ({host} -> Device)"
        return f"Memcpy DtoH (Device -> {host})"


@dataclasses.dataclass(frozen=True, slots=True)
class PeerCopy:
    size: int

    @property
    def name(self) -> str:
        return "Memcpy PtoP (Device -> Device)"


@dataclasses.dataclass(frozen=True, slots=True)
class Collective:
    operation: str  # Such as "all_reduce", "all_gather" or "send".
    size: int  # Of the larger of one rank's input and output, as nccl-tests counts it.
    ranks: int
    ranks_per_node: int

    @property
    def pattern(self) -> str:
        """As NCCL names its kernels. It builds scatter, gather and all-to-all from sends."""
        word = self.operation.replace("_", "").lower()
        known = "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce"
        matches = (name for name in known if word.startswith(name.lower()))
        return "AllReduce" if word == "barrier" else next(matches, "SendRecv")

    @property
    def name(self) -> str:
        return f"ncclDevKernel_{self.pattern}"


@dataclasses.dataclass(frozen=True, slots=True)
class Sleep:
    cycles: int

    @property
    def name(self) -> str:
        return "spin_kernel"


Kernel = (
    MemoryBound
    | RowWise
    | MultiTensor
    | Product
    | Convolution
    | Attention
    | Recurrence
    | Factorization
    | Compiled
    | HostCopy
    | PeerCopy
    | Collective
    | Sleep
)
_KINDS = {kind.__name__: kind for kind in typing.get_args(Kernel)}


def to_json(kernel: Kernel) -> list[Any]:
    return [type(kernel).__name__, *(getattr(kernel, name) for name in kernel.__slots__)]


def from_json(fields: list[Any]) -> Kernel:
    kernel: Kernel = _KINDS[fields[0]](*fields[1:])
    return kernel

"""The C functions of bitsandbytes' CUDA library, as `csrc/pythonInterface.cpp` declares them.

Each gets a `Call` and then the C arguments, with pointers and streams as integers. Those that take
no stream launch on the default one, whichever is current.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gputwin import _mappings
from gputwin._pytorch.errors import caveat, unsupported, users_place
from gputwin._pytorch.integrations.bitsandbytes import optimizers, quantization
from gputwin._pytorch.integrations.bitsandbytes.call import Call
from gputwin._pytorch.integrations.bitsandbytes.optimizers import QuantizedState, Step
from gputwin._pytorch.integrations.bitsandbytes.quantization import FP4, NF4, Array, NestedAbsmax
from gputwin._pytorch.unobserved import unobserved
from gputwin._runtime.record import BYTES
from gputwin._runtime.runtime import RUNTIME
from gputwin._timing.kernels import Product
from gputwin._units import ceil_div

_TESTED = "0.50"
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_DEFAULT_STREAM = 0


class Library:
    """It stands for the `ctypes.CDLL`, which has the CPU library's functions too."""

    def __init__(self, on_cpu: object) -> None:
        self._on_cpu = on_cpu
        for name, function in _functions():
            setattr(self, name, _exported(name, function))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._on_cpu, name, None) or unsupported(f"bitsandbytes' {name}")


def _functions() -> Iterator[tuple[str, Callable[..., object]]]:
    bind = functools.partial
    for suffix, dtype in _DTYPES.items():
        yield f"cquantize_blockwise_{suffix}", bind(_quantize, dtype, None)
        yield f"cdequantize_blockwise_{suffix}", bind(_dequantize, dtype, None)
        for kind, levels in ("nf4", NF4), ("fp4", FP4):
            yield f"cquantize_blockwise_{suffix}_{kind}", bind(_quantize, dtype, levels)
            yield f"cdequantize_blockwise_{suffix}_{kind}", bind(_dequantize, dtype, levels)
        yield f"cgemm_4bit_{suffix}", bind(_gemm_4bit, dtype)
        yield f"cgemm_4bit_inference_naive_{suffix}", bind(_gemv_4bit, dtype)
        for kind in optimizers.STATES:
            yield f"c{kind}_8bit_blockwise_grad_{suffix}", bind(_update_8bit, kind, dtype)
            if kind in ("adam", "ademamix", "lion"):
                yield f"c{kind}32bit_grad_{suffix}", bind(_update_32bit, kind, dtype)
            elif suffix != "bf16":
                yield f"c{kind}32bit_grad_{suffix[2:]}", bind(_update_32bit, kind, dtype)
    yield "cint8_vector_quant", _quantize_rows
    yield "cdequant_mm_int32_fp16", _dequantize_product
    yield "get_context", _get_context
    yield "cigemmlt_32", _igemmlt
    yield "cigemm", _igemm
    yield "cbatched_igemm", _batched_igemm
    yield "cget_managed_ptr", _allocate_managed
    yield "cprefetch", _prefetch
    yield "cfill_fp32", bind(_fill, "float32")
    yield "cfill_uint8", bind(_fill, "uint8")
    yield "c_mul_fp32", _multiply


def _exported(name: str, function: Callable[..., object]) -> Callable[..., object]:
    count = len(inspect.signature(function).parameters) - 1

    def exported(*given: Any) -> object:
        version = _checked_version()
        if len(given) != count:
            raise NotImplementedError(
                f"gputwin does not support bitsandbytes {version}, whose {name} takes "
                f"{len(given)} arguments where that of {_TESTED} takes {count}"
            )
        if kinds := vars(exported).get("argtypes"):  # These round floats and wrap integers.
            given = tuple(k(getattr(v, "value", v)) for k, v in zip(kinds, given, strict=True))
        values = (getattr(value, "value", value) for value in given)
        with unobserved():
            call = Call(name, sys._getframe(1).f_locals.values())
            return function(call, *(0 if value is None else value for value in values))

    return exported


@functools.cache
def _checked_version() -> str:
    version = str(sys.modules["bitsandbytes"].__version__)
    if not version.startswith(f"{_TESTED}."):
        caveat(
            f"bitsandbytes {version} ran with the kernels of {_TESTED}. Its tensors are its own, "
            "but its results may differ, and memory that its kernels allocate is not counted"
        )
    return version


# Quantization. `levels` is None for 8 bits, where `code` points to them.


def _quantize(
    dtype: str, levels: Array | None, call: Call,
    code: int, values: int, absmax: int, out: int, blocksize: int, n: int,
) -> None:  # fmt: skip
    call.launch(
        _DEFAULT_STREAM,
        quantization.quantize_8bit if levels is None else quantization.quantize_4bit,
        call.reads(values, dtype, n),
        call.reads(code, "float32", 256) if levels is None else levels,
        blocksize,
        call.writes(absmax, "float32", ceil_div(n, blocksize)),
        call.writes(out, "uint8", n if levels is None else ceil_div(n, 2)),
    )


def _dequantize(
    dtype: str, levels: Array | None, call: Call,
    code: int, codes: int, absmax: int, out: int, blocksize: int, n: int, stream: int,
) -> None:  # fmt: skip
    call.launch(
        stream,
        quantization.dequantize_8bit if levels is None else quantization.dequantize_4bit,
        call.reads(codes, "uint8", n if levels is None else ceil_div(n, 2)),
        call.reads(code, "float32", 256) if levels is None else levels,
        blocksize,
        call.reads(absmax, "float32", ceil_div(n, blocksize)),
        call.writes(out, dtype, n),
    )


def _quantize_rows(
    call: Call,
    values: int, out: int, absmax: int, threshold: float, rows: int, columns: int, stream: int,
) -> None:  # fmt: skip
    inputs = call.reads(values, "float16", rows, columns)
    if threshold and not call.has_real_inputs():
        caveat(
            f"At {users_place()}, LLM.int8 found no outliers among skipped values. A real run's "
            "peak can be higher, by the columns with outliers and one more copy of a layer's output"
        )
    outputs = call.writes(absmax, "float32", rows), call.writes(out, "int8", rows, columns)
    call.launch(stream, quantization.quantize_rows, inputs, threshold, *outputs)


# Matrix products


def _gemm_4bit(
    dtype: str, call: Call,
    inputs: int, weight: int, absmax: int, absmax_codes: int, absmax_levels: int, absmax_mean: int,
    out: int, bias: int, m: int, n: int, k: int, blocksize: int, quant_type: int, stream: int,
) -> None:  # fmt: skip
    blocks = ceil_div(n * k, blocksize)
    scales: Array | NestedAbsmax
    if absmax_codes:
        scales = NestedAbsmax(
            call.reads(absmax_codes, "uint8", blocks),
            call.reads(absmax_levels, "float32", 256),
            call.reads(absmax, "float32", ceil_div(blocks, quantization.NESTED_BLOCKSIZE)),
            call.reads(absmax_mean, "float32", 1),
        )
    else:
        scales = call.reads(absmax, "float32", blocks)
    call.launch(
        stream,
        quantization.linear_4bit,
        call.reads(inputs, dtype, m, k),
        call.reads(weight, "uint8", ceil_div(n * k, 2)),
        FP4 if quant_type == 1 else NF4,
        blocksize,
        scales,
        call.reads(bias, dtype, n) if bias else None,
        call.writes(out, dtype, m, n),
        work=Product(1, m, n, k, dtype, weight_bits=4),
    )


def _gemv_4bit(
    dtype: str, call: Call,
    m: int, n: int, k: int, vector: int, weight: int, absmax: int, code: int, out: int,
    lda: int, ldb: int, ldc: int, blocksize: int, stream: int,
) -> None:  # fmt: skip
    call.launch(
        stream,
        quantization.linear_4bit,
        call.reads(vector, dtype, 1, k),
        call.reads(weight, "uint8", ceil_div(m * k, 2)),
        call.reads(code, "float32", 16),
        blocksize,
        call.reads(absmax, "float32", ceil_div(m * k, blocksize)),
        None,
        call.writes(out, dtype, 1, m),
        work=Product(1, 1, m, k, dtype, weight_bits=4),
    )


def _get_context(call: Call) -> int:
    """A cuBLAS handle, which nothing here looks at."""
    return 1


def _igemmlt(
    call: Call,
    context: int, m: int, n: int, k: int, weight: int, inputs: int, out: int, row_scale: int,
    lda: int, ldb: int, ldc: int, stream: int,
) -> int:  # fmt: skip
    """`m` is the inner dimension. Returns cuBLASLt's status."""
    factors = call.reads(inputs, "int8", n, m), call.reads(weight, "int8", k, m).T
    result, work = call.writes(out, "int32", n, k), Product(1, n, k, m, "int8")
    call.launch(stream, quantization.matmul_int8, *factors, result, work=work)
    return 0


def _igemm(
    call: Call,
    context: int, transpose_a: bool, transpose_b: bool, m: int, n: int, k: int,
    a: int, b: int, c: int, lda: int, ldb: int, ldc: int,
) -> None:  # fmt: skip
    arguments = context, transpose_a, transpose_b, m, n, k, a, b, c, lda, ldb, ldc
    _batched_igemm(call, *arguments, 0, 0, 0, 1)


def _batched_igemm(
    call: Call,
    context: int, transpose_a: bool, transpose_b: bool, m: int, n: int, k: int,
    a: int, b: int, c: int, lda: int, ldb: int, ldc: int,
    stride_a: int, stride_b: int, stride_c: int, batches: int,
) -> None:  # fmt: skip
    """As `cublasGemmStridedBatchedEx`, whose matrices are column-major."""

    def matrices(
        use: Callable[..., Array], address: int, dtype: str, shape: tuple[int, int],
        transposed: bool, leading: int, stride: int,
    ) -> Array:  # fmt: skip
        sizes = batches, *shape
        steps = (stride, leading, 1) if transposed else (stride, 1, leading)
        flat = use(address, dtype, 1 + int(np.dot(np.subtract(sizes, 1), steps)))
        return np.lib.stride_tricks.as_strided(flat, sizes, [s * flat.itemsize for s in steps])

    call.launch(
        _DEFAULT_STREAM,
        quantization.matmul_int8,
        matrices(call.reads, a, "int8", (m, k), transpose_a, lda, stride_a),
        matrices(call.reads, b, "int8", (k, n), transpose_b, ldb, stride_b),
        matrices(call.writes, c, "int32", (m, n), False, ldc, stride_c),
        work=Product(batches, m, n, k, "int8"),
    )


def _dequantize_product(
    call: Call,
    product: int, row_absmax: int, column_absmax: int, out: int, bias: int,
    rows: int, columns: int, stream: int,
) -> None:  # fmt: skip
    call.launch(
        stream,
        quantization.dequantize_product,
        call.reads(product, "int32", rows, columns),
        call.reads(row_absmax, "float32", rows),
        call.reads(column_absmax, "float32", columns),
        call.reads(bias, "float16", columns) if bias else None,
        call.writes(out, "float16", rows, columns),
    )


# Optimizers


def _update_32bit(
    kind: str, dtype: str, call: Call,
    gradient: int, parameters: int, state1: int, state2: int, unorm: int, max_unorm: float,
    parameter_norm: float, beta1: float, beta2: float, beta3: float, alpha: float, eps: float,
    weight_decay: float, step: int, lr: float, gradient_scale: float, skip_zeros: bool, n: int,
) -> None:  # fmt: skip
    if max_unorm > 0 and kind in ("lion", "ademamix"):
        unsupported(f"max_unorm in bitsandbytes' {kind} optimizer")()
    states: list[Array] = []
    for address, count in zip((state1, state2), optimizers.STATES[kind], strict=True):
        states.extend(call.updates(address, "float32", count, n) if count else ())
    settings = beta1, beta2, beta3, alpha, eps, step, lr, weight_decay, gradient_scale, skip_zeros
    call.launch(
        _DEFAULT_STREAM,
        optimizers.update_32bit,
        Step(kind, *settings),
        call.updates(parameters, dtype, n),
        call.reads(gradient, dtype, n),
        states,
        call.writes(unorm, "float32", 1) if max_unorm > 0 else None,
        max_unorm * parameter_norm,
    )


def _update_8bit(
    kind: str, dtype: str, call: Call,
    parameters: int, gradient: int, state1: int, state2: int, beta1: float, beta2: float,
    beta3: float, alpha: float, eps: float, step: int, lr: float, levels1: int, levels2: int,
    absmax1: int, absmax2: int, weight_decay: float, gradient_scale: float, skip_zeros: bool,
    n: int,
) -> None:  # fmt: skip
    pointers = (state1, levels1, absmax1), (state2, levels2, absmax2)
    states: list[QuantizedState] = []
    for (state, code, absmax), count in zip(pointers, optimizers.STATES[kind], strict=True):
        if count:
            codes, levels = call.updates(state, "uint8", count, n), call.reads(code, "float32", 256)
            scales = call.updates(absmax, "float32", count, ceil_div(n, optimizers.BLOCKSIZE))
            states += [QuantizedState(codes[i], levels, scales[i]) for i in range(count)]
    settings = beta1, beta2, beta3, alpha, eps, step, lr, weight_decay, gradient_scale, skip_zeros
    arrays = call.updates(parameters, dtype, n), call.reads(gradient, dtype, n)
    call.launch(_DEFAULT_STREAM, optimizers.update_8bit, Step(kind, *settings), *arrays, states)


# Managed memory, which PyTorch takes for a CPU tensor's


def _allocate_managed(call: Call, size: int) -> int:
    """As `cudaMallocManaged`, whose pages the driver evicts whenever `cudaMalloc` needs the room.

    So they never make a job run out of memory. bitsandbytes never frees them.
    """
    RUNTIME.record.caveat(
        f"At {users_place()}, a paged optimizer put its state in managed memory, which the peak "
        "leaves out. A GPU with too little headroom for it pages it to the host, which is slow. "
        "It takes, over all GPUs",
        BYTES,
        size,
    )
    return _mappings.Window(None, 0, size).address


def _prefetch(call: Call, address: int, size: int, device: int) -> None:
    """It only moves pages, and the host has them all."""


def _fill(dtype: str, call: Call, out: int, unused: int, value: float, n: int) -> None:
    call.launch(_DEFAULT_STREAM, call.writes(out, dtype, n).fill, value)


def _multiply(call: Call, out: int, factor: int, unused: float, n: int) -> None:
    product = call.updates(out, "float32", n)
    call.launch(_DEFAULT_STREAM, np.multiply, product, call.reads(factor, "float32", n), product)

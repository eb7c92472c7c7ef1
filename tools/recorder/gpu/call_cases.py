"""Calls at real sizes, each a setup and an expression, drawn from a fixed seed."""

import random
from collections.abc import Callable, Iterator
from itertools import product

from probes.operators import cases

Case = tuple[str, str]
Pick = Callable  # Chooses one of a list.

_ON_MATRICES = (
    *("x + x", "x * w", "x.double()", "x.t().contiguous()", "F.gelu(x)", "F.silu(x)", "x.relu()"),
    *("x.pow(2)", "x.sum()", "x.sum(0)", "x.mean(-1)", "x.softmax(-1)", "F.cross_entropy(x, i)"),
    *("F.layer_norm(x, w.shape, w, w)", "F.rms_norm(x, w.shape, w)", "F.dropout(x, 0.1)"),
    *("F.embedding(i, x)", "x[i]", "torch.cat([x, x], 1)", "x.cumsum(1)", "x.topk(8)", "x.sort()"),
    *("x.argmax(1)", "torch.zeros_like(x).index_add_(0, i, x)", "torch.randn_like(x)"),
)
_ON_IMAGES = (
    "F.batch_norm(x, None, None, w, w, True)",
    "F.batch_norm(x, w.detach(), w.detach(), w, w)",
    "F.group_norm(x, 32)",
    "F.instance_norm(x)",
    "F.max_pool2d(x, 3, 2, 1)",
    "F.avg_pool2d(x, 2)",
    "F.adaptive_avg_pool2d(x, 1)",
    "F.interpolate(x, scale_factor=2)",
    "F.interpolate(x, scale_factor=2, mode='bilinear')",
)


def convolutions() -> list[Case]:
    pick = random.Random(0).choice
    return _shuffled([_some_convolution(pick) for _ in range(1500)])


def kernels() -> list[Case]:
    pick = random.Random(0).choice
    drawn = [
        *(_some_linear(pick) for _ in range(600)),
        *(_some_batched_product(pick) for _ in range(100)),
        *(_some_attention(pick) for _ in range(360)),
    ]
    return _shuffled([*drawn, *_recurrent(), *_memory_bound(), *_optimizers(), *_transfers()])


def _shuffled(found: list[Case]) -> list[Case]:
    """So that a recording which is cut short is a fair sample."""
    found = list(dict.fromkeys(found))
    random.Random(1).shuffle(found)
    return found


def _real(*shape: int, **options: object) -> str:
    arguments = [*map(str, shape), *(f"{name}={value}" for name, value in options.items())]
    return f"real({', '.join(arguments)})"


def _some_convolution(pick: Pick) -> Case:
    width = pick([16, 24, 32, 64, 96, 128, 192, 256, 320, 512, 1024])
    side = pick([n for n in (7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 256) if n * width <= 16384])
    batch = pick([n for n in (1, 2, 4, 8, 16, 32, 64, 128) if n * width * side**2 <= 1 << 26])
    kind = pick(["plain"] * 6 + ["stem", "depthwise", "grouped", "transposed", "1d", "3d"])
    out, size, groups = pick([width // 2, width, width, 2 * width]), (side, side), 1
    kernel, stride = pick([1, 3, 3]), pick([1, 1, 2])
    if kind == "stem":
        width, out, kernel = 3, pick([32, 64, 96]), pick([3, 7])
        size = (pick([32, 224, 256]),) * 2
    elif kind in ("depthwise", "grouped"):
        out, kernel, groups = width, pick([3, 5, 7]), width if kind == "depthwise" else 8
    elif kind == "transposed":
        out, kernel, stride = width // 2, pick([2, 4]), 2
    elif kind == "1d":
        size, kernel = (side**2,), pick([1, 3, 7])
    elif kind == "3d":
        batch, size, kernel = max(1, batch // 8), (8, side, side), 3
    options = {
        "dtype": pick(["fp32", "fp32", "fp16", "bf16"]),
        "channels_last": kind != "1d" and pick([False, True]),
    }
    channels = (width, out) if kind == "transposed" else (out, width // groups)
    x, w = _real(batch, width, *size, **options), _real(*channels, *[kernel] * len(size), **options)
    name = f"conv{'_transpose' if kind == 'transposed' else ''}{len(size)}d"
    call = f"F.{name}(x, w, stride={stride}, padding={(kernel - 1) // 2}, groups={groups})"
    return f"x = {x}; w = {w}", call


def _some_linear(pick: Pick) -> Case:
    dtype, tf32 = pick([("bf16", False)] * 3 + [("fp16", False), ("fp32", False), ("fp32", True)])
    rows = pick([1, 8, 64, 200, 512, 2048, 4096, 8192, 12288])
    out, into = (pick([64, 256, 768, 1000, 2048, 3072, 4096, 11008]) for _ in range(2))
    x, w, b = (_real(*shape, dtype=dtype) for shape in [(rows, into), (out, into), (out,)])
    setup = f"torch.backends.cuda.matmul.allow_tf32 = {tf32}; x = {x}; w = {w}; b = {b}"
    return setup, pick(["F.linear(x, w)", "F.linear(x, w, b)"])


def _some_batched_product(pick: Pick) -> Case:
    shape = pick([8, 32, 96]), pick([49, 128, 197, 512, 1024]), pick([32, 64, 128])
    tensor = _real(*shape, dtype=pick(["bf16", "fp32"]))
    return f"q = {tensor}; k = {tensor}", "q @ k.mT"


def _some_attention(pick: Pick) -> Case:
    backend = pick(["FLASH", "EFFICIENT", "CUDNN"])
    dtype = pick(["bf16", "fp32"]) if backend == "EFFICIENT" else "bf16"
    length = pick([128, 197, 512, 1024, 2048, 4096])
    batch = pick([1, 2, 8] if length > 1024 else [1, 8, 32])
    tensor = _real(batch, length, pick([8, 12, 32]), pick([64, 128]), dtype=dtype, grad=False)
    options = f"is_causal={pick([True, False])}, dropout_p={pick([0, 0, 0.1])}"
    return (
        f"q, k, v = ({tensor}.transpose(1, 2).requires_grad_() for _ in range(3))",
        f"attend('{backend}_ATTENTION', q, k, v, {options})",
    )


def _recurrent() -> Iterator[Case]:
    kinds = product(["LSTM", "GRU", "RNN"], [128, 1024], [1, 3], [False, True], ["fp32", "fp16"])
    for (kind, width, layers, both_ways, dtype), shape in product(kinds, [(35, 20), (200, 64)]):
        options = f"bidirectional={both_ways}, device='cuda', dtype={dtype}"
        module = f"nn.{kind}({width}, {width}, {layers}, {options})"
        yield f"m = {module}; x = {_real(*shape, width, dtype=dtype)}", "m(x)"


def _memory_bound() -> Iterator[Case]:
    matrices = (64, 256), (2048, 768), (8192, 1024), (16384, 4096), (4096, 32000)
    for (rows, width), dtype in product(matrices, ["fp32", "bf16"]):
        x, w = _real(rows, width, dtype=dtype), _real(width, dtype=dtype)
        indices = f"torch.randint({min(rows, width)}, ({rows},), device='cuda')"
        yield from cases([f"x = {x}; w = {w}; i = {indices}"], *_ON_MATRICES)
    images = (8, 64, 32, 32), (64, 64, 112, 112), (64, 512, 14, 14)
    for shape, dtype, channels_last in product(images, ["fp32", "fp16"], [False, True]):
        x = _real(*shape, dtype=dtype, channels_last=channels_last)
        yield from cases([f"x = {x}; w = {_real(shape[1])}"], *_ON_IMAGES)


def _optimizers() -> Iterator[Case]:
    for (count, size), flag in product([(200, 4096), (100, 1 << 20)], ["foreach", "fused"]):
        yield f"o = stepped('AdamW', [({size},)] * {count}, {flag}=True); o.step()", "o.step()"


def _transfers() -> Iterator[Case]:
    for size, pinned in product([1 << 10, 1 << 20, 1 << 26], [False, True]):
        setup = f"host = torch.zeros({size}, pin_memory={pinned}); device = host.cuda()"
        yield from cases([setup], "device.copy_(host)", "host.copy_(device)")

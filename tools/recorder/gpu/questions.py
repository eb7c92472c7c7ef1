"""Lines of source whose values depend on a GPU's kernels. `answers.py` evaluates them."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

_FLOATS = "fp32", "fp16", "bf16", "fp64"
_FILLS = (
    "uniform_(-2, 3)",
    "normal_(1, 0.02)",
    "exponential_()",
    "exponential_(2.5)",
    "log_normal_()",
    "cauchy_()",
    "geometric_(0.2)",
    "random_()",
    "random_(3, 17)",
)
_WITH_TIES = (
    "x.argsort()",
    "x.argsort(descending=True)",
    "x.topk(6).indices",
    "x.topk(6, sorted=False).indices",
    "x.argmax(), x.argmin(), x.max(0).indices, x.median(0).indices",
    "x.kthvalue(3).indices, x.mode().indices",
)
_DIVISIONS = "a // b", "a % b", "torch.fmod(a, b)", "torch.div(a, b, rounding_mode='trunc')"
_IN_HALF_PRECISION = (
    *("x.sum()", "x.mean()", "x.cumsum(0)", "x.var()", "x.norm()", "x.softmax(0)"),
    *("x.log_softmax(0)", "x * 0.1", "x + 0.1", "x / 3", "x @ x", "F.gelu(x)"),
    *("F.layer_norm(x, [4096])", "F.rms_norm(x, [4096])", "torch.addcmul(x, x, x, value=0.1)"),
    *("x.lerp(x * 2, 0.1)", "x * torch.tensor(70000.0)"),
    "zeros(1, dtype=x.dtype).index_add_(0, zeros(4096).long(), x * 0 + 1)",
)


def _lines(name: str) -> list[str]:
    return (Path(__file__).parent / name).read_text().splitlines()


def random_numbers() -> Iterator[str]:
    for size in 1, 9, 1000, 1_000_003, 5_000_000:
        for function, dtype in product(("rand", "randn"), _FLOATS):
            yield f"torch.{function}({size}, dtype={dtype}, device=cuda)"
        yield f"torch.randint(50257, ({size},), device=cuda)"
        yield f"torch.randperm({size}, device=cuda)"
        yield f"F.dropout(zeros({size}) + 1, 0.1)"
        yield f"zeros({size}).bernoulli_(0.3)"
    for dtype, shape in product(_FLOATS, ("8, 768", "7, 33", "7, 34", "64, 128, 768")):
        yield f"F.dropout(zeros({shape}, dtype={dtype}) + 1, 0.25)"
    yield from (f"zeros(1000).{fill}" for fill in _FILLS)
    yield from _lines("random_numbers.txt")


def corner_cases() -> Iterator[str]:
    extremes = "[nan, inf, -inf, 3e9, -3e9, 1e19, 300.7, -1.5, -200.0]"
    for source, target in product(_FLOATS, ("int64", "int32", "int16", "int8", "uint8")):
        yield f"on_gpu({extremes}, dtype={source}).to(torch.{target})"
    for size, call in product((8, 33, 200, 3000, 5000, 100_000), _WITH_TIES):
        yield f"x = torch.randint(3, ({size},)).float().cuda(); {call}"
    for dtype, call in product(("int64", "int32", "uint8"), _DIVISIONS):
        yield f"a = on_gpu([7, 0, 100], dtype=torch.{dtype}); b = a * 0; {call}"
    for dtype, call in product(("fp16", "bf16"), _IN_HALF_PRECISION):
        yield f"x = randn(4096).to({dtype}); {call}"
    yield from _lines("corner_cases.txt")


def assertions() -> list[str]:
    """Each of these may end the CUDA context."""
    return _lines("assertions.txt")

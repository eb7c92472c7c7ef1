"""What Triton's kernels compute, held to PyTorch on the CPU."""

import math

import pytest
import torch

triton = pytest.importorskip("triton", reason="the CPU wheel has no Triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice as d  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

NARROW = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@triton.jit
def apply(x, out, function: tl.constexpr, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    results = function(tl.load(x + at))
    for n in tl.static_range(len(results)):
        tl.store(out + n * N * tl.num_programs(0) + at, results[n])


def applied(function, x, count=1, dtype=None):
    out = torch.empty(count, len(x), dtype=dtype or x.dtype, device="cuda")
    block = min(len(x), 1024)
    apply[(len(x) // block,)](x.cuda(), out, function, block)
    return out.cpu()


def assert_same(got, want):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=0, equal_nan=True)


@triton.jit
def same(x):
    return (x,)


def every_value(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(1 << 8 * dtype.itemsize).to(bits).view(dtype)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_narrow_floats_are_read_exactly_and_rounded_to_the_nearest_even(dtype):
    values = every_value(dtype)
    assert_same(applied(same, values, dtype=torch.float32)[0], values.float())
    exact = values.float().nan_to_num(0, 0, 0).sort().values
    halfway = exact / 2 + exact.roll(1) / 2
    x = torch.cat([exact, halfway, halfway.nextafter(exact), halfway.nextafter(exact.roll(1))])
    assert_same(applied(same, x, dtype=dtype)[0], x.to(dtype))


@pytest.mark.parametrize(
    ("dtype", "most"), list(zip(NARROW, [math.inf, math.inf, 448, 57344], strict=True)), ids=str
)
def test_float8_saturates_where_wider_floats_overflow(dtype, most):
    x = torch.tensor([3.4e38, -math.inf, math.nan, 0.0] * 256)
    assert_same(applied(same, x, dtype=dtype)[0, :4], torch.tensor([most, -most, math.nan, 0]))


@triton.jit
def arithmetic(x):
    return (x + x * x) - x, x + 3, tl.abs(-x), tl.where(x > 1, x, -x)


@pytest.mark.parametrize("dtype", [*NARROW[:2], torch.float64, torch.int8, torch.int64], ids=str)
def test_arithmetic_rounds_or_wraps_after_each_operation(dtype):
    x = (torch.randn(1024) * 40).to(dtype)
    want = (x + x * x) - x, x + 3, x.abs(), torch.where(x > 1, x, -x)
    assert_same(applied(arithmetic, x, 4), torch.stack(want))


@triton.jit
def on_integers(x):
    u, f = x.to(tl.uint32), x.to(tl.float32) * 1e30
    bits = d.clz(x), d.popc(x), d.brev(x), tl.umulhi(u, u)
    return (x // 3, x % 3, u // 3, x >> 1, u >> 1, f.to(tl.int32), x // (x - 7)) + bits  # noqa: RUF005


def test_integers_divide_shift_and_convert_as_on_a_gpu():
    got = applied(on_integers, torch.tensor([-7, 7], dtype=torch.int32), 11, torch.int64)
    assert got.T.tolist() == [
        [-2, -1, 1431655763, -4, 2147483644, -(2**31), 0, 0, 30, -1610612737, 2**32 - 14],
        [2, 1, 2, 3, 3, 2**31 - 1, -1, 29, 3, -536870912, 0],
    ]


@triton.jit
def special(x):
    common = d.rsqrt(x), d.expm1(x), d.tanh(x), d.log1p(x), d.pow(x, x), d.atan2(x, 1 - x)
    rare = d.erfinv(x), d.erfcx(x), d.normcdf(x), d.normcdfinv(x), d.lgamma(x), d.sinpi(x)
    return common + rare + (d.cyl_bessel_i1(x), d.cospi(x), tl.exp(x), tl.erf(x), tl.sigmoid(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_libdevice_and_math_functions(dtype):
    given = torch.linspace(1e-6, 1 - 1e-6, 1024, dtype=dtype)
    x, s = given.double(), torch.special
    want = [x.rsqrt(), x.expm1(), x.tanh(), x.log1p(), x**x, x.atan2((1 - given).double())]
    want += [x.erfinv(), s.erfcx(x), s.ndtr(x), s.ndtri(x), x.lgamma(), (x * math.pi).sin()]
    want += [s.i1(x), (x * math.pi).cos(), x.exp(), x.erf(), x.sigmoid()]
    tolerance = 1e-6 if dtype == torch.float32 else 1e-12
    got = applied(special, given, len(want)).double()
    torch.testing.assert_close(got, torch.stack(want), rtol=tolerance, atol=tolerance)


@triton.jit
def powers(x):
    return tl.exp(x), tl.exp2(x)


def test_exponentials_are_accurate_over_the_whole_range():
    x = torch.linspace(-170, 170, 1 << 14)
    x[:3] = torch.tensor([-math.inf, math.inf, math.nan])
    want = torch.stack([x.double().exp(), x.double().exp2()]).float()
    torch.testing.assert_close(applied(powers, x, 2), want, rtol=2e-7, atol=2e-45, equal_nan=True)


def test_every_function_of_libdevice_has_a_translation_that_compiles():
    import inspect
    import re

    from triton.language.extra.cuda import libdevice

    from gputwin import _compiler
    from gputwin._triton import elementwise, kernel
    from gputwin._triton.libdevice import template

    pattern = r'\(((?:\s*core\.dtype\("\w+"\),?)+)\s*\):\s*\(\s*"(__nv_\w+)"'
    forms, lines = re.findall(pattern, inspect.getsource(libdevice)), []
    for types, symbol in forms:
        elements = [
            f"{kind[0].replace('u', 'i')}{n}" for kind, n in re.findall(r'"([a-z]+)(\d+)', types)
        ]
        text = elementwise.fill(template(symbol, len(elements)), elements, elements)
        lines.append(f"sum += {text};")
    head = '#include "runtime.h"\ndouble all(float f32, double f64, int32_t i32, int64_t i64)'
    source = f"{head} {{ double sum = 0; {' '.join(lines)} return sum; }}"
    _compiler.shared_library("tests", source, [*kernel._FLAGS, "-Werror"], "this test")
    assert len(forms) > 250


@triton.jit
def directed(x):
    return d.div_rd(1.0, x), d.div_ru(1.0, x), d.float2int_ru(x / 2), x.to(tl.float16, "rtz")


def test_directed_rounding():
    down, up, whole, half = applied(directed, torch.tensor([3.0, 2051.0]), 4).tolist()
    assert down[0] < 1 / 3 < up[0] == torch.tensor(down[0]).nextafter(torch.tensor(1.0))
    assert (whole, half) == ([2, 1026], [3, 2050])


@triton.jit
def whole_blocks(x):
    m, twice = tl.reshape(x, (4, 8)), x * 2
    even, odd = tl.split(tl.reshape(x, (16, 2)))
    return (
        tl.ravel(m - tl.max(m, 1)[:, None] + tl.sum(m, 0)[None, :] + tl.argmin(x, 0)),
        tl.ravel(tl.cumsum(m, 0, reverse=True) + tl.cumsum(m, 1)),
        tl.ravel(tl.permute(tl.reshape(x, (2, 4, 4)), (1, 2, 0))),
        tl.sort(x),
        twice + tl.gather(twice, x % 32, 0),
        tl.interleave(odd, even),
        tl.gather(x, x % 32, 0),
        tl.histogram(x % 32, 32),
    )


def test_reductions_scans_and_rearrangements():
    x = torch.randperm(99, dtype=torch.int32)[:32]
    m = x.view(4, 8)
    want = [
        m - m.amax(1, True) + m.sum(0) + x.argmin(),
        m.flip(0).cumsum(0).flip(0) + m.cumsum(1),
        x.view(2, 4, 4).permute(1, 2, 0),
        x.sort().values,
        2 * (x + x[x % 32]),
        x.view(16, 2).flip(1),
        x[x % 32],
        (x % 32).bincount(minlength=32),
    ]
    assert applied(whole_blocks, x, 8).tolist() == [each.flatten().tolist() for each in want]


@triton.jit
def symmetric(x):
    half = tl.reshape(x, (4, 4)) * 0.5
    return (tl.ravel(half + tl.trans(half)),)


def test_a_value_meets_its_own_transpose():
    x = torch.randn(4, 4)
    assert_same(applied(symmetric, x.flatten()).view(4, 4), x * 0.5 + x.T * 0.5)


@triton.jit
def product(a, b, c, K, precision: tl.constexpr):
    i, k = tl.arange(0, 32), tl.arange(0, 32)
    total = tl.zeros((32, 32), c.dtype.element_ty)
    a, b = a + i[:, None] * K + k[None, :], b + i[:, None] * K + k[None, :]
    for _ in range(0, K, 32):
        total = tl.dot(tl.load(a), tl.load(b).T, total, precision, out_dtype=total.dtype)
        a, b = a + 32, b + 32
    tl.store(c + i[:, None] * 32 + i[None, :], total)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(dtype, "ieee") for dtype in (*NARROW[1:3], torch.int8, torch.float32)]
    + [(torch.float32, "tf32")],
    ids=str,
)
def test_dot_multiplies_exactly_or_in_tf32(dtype, precision):
    a, b = (torch.randn(2, 32, 96) * 20).to(dtype)
    c = torch.empty(32, 32, dtype=torch.int32 if dtype == torch.int8 else None, device="cuda")
    product[(1,)](a.cuda(), b.cuda(), c, 96, precision)
    if precision == "tf32":
        a, b = ((x.view(torch.int32) & ~0x1FFF).view(dtype) for x in (a, b))
    torch.testing.assert_close(c.cpu().double(), a.double() @ b.double().T, rtol=0, atol=0.01)


@triton.jit
def atomics(x, sums, halves, most, lock, order):
    at = tl.program_id(0) * 16 + tl.arange(0, 16)
    value = tl.load(x + at)
    tl.atomic_add(sums + at % 4, value, mask=at < 60)
    tl.atomic_add(halves + at % 2, tl.full((16,), 0.5, tl.float16))
    tl.atomic_max(most + at % 2, value)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(order, tl.load(order) + 1)
    tl.atomic_xchg(lock, 0)


def test_atomics_count_every_element_and_a_lock_admits_each_program():
    x = -torch.rand(64, device="cuda")
    sums, most = torch.zeros(4, device="cuda"), torch.full((2,), -9.0, device="cuda")
    halves, (lock, order) = sums.half(), torch.zeros(2, 4, dtype=torch.int32, device="cuda")
    atomics[(4,)](x, sums, halves, most, lock, order)
    torch.testing.assert_close([sums, most], [x[:60].view(-1, 4).sum(0), x.view(-1, 2).amax(0)])
    assert (halves.tolist(), lock[0], order[0]) == ([16, 16, 0, 0], 0, 4)


@triton.jit(noinline=True)
def halve(out, n):
    if n % 2:
        return 3 * n + 1
    tl.store(out, tl.load(out) + 1)
    return n // 2


@triton.jit
def control_flow(out, start):
    if tl.program_id(0) > 0:
        return
    n, a, b = start, tl.arange(0, 2), tl.full((2,), 10, tl.int32)
    while n != 1:
        n, a, b = halve(out, n), b, a
    for step in range(5, 0, -2):
        a += step
    tl.store(out + 2 + tl.arange(0, 2), a)


def test_loops_branches_and_calls():
    out = torch.zeros(4, dtype=torch.int32, device="cuda")
    control_flow[(3,)](out, 3)  # 3, 10, 5, 16, 8, 4, 2, 1: seven swaps and five halvings.
    assert out.tolist() == [5, 0, 19, 19]


@triton.jit
def by_descriptor(source, pair):
    target = tl.make_tensor_descriptor(pair[0], [20, 16], [16, 1], [16, 16])
    target.store([16, 0], source.load([8, 0]) * pair[1])


def test_tensor_descriptors_pad_and_clip():
    x, out = torch.randn(10, 16, device="cuda"), torch.ones(20, 16, device="cuda")
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
    by_descriptor[(1,)](TensorDescriptor.from_tensor(x, [16, 16]), (out, 2.0))
    assert_same(out, torch.cat([x.new_ones(16, 16), x[8:] * 2, x.new_zeros(2, 16)]))


@triton.jit
def philox(x):
    return tl.randint4x(0, x)


def test_random_numbers_are_philoxs():
    """The first test vector of Random123, for ten rounds with a counter and a key of zero."""
    got = applied(philox, torch.zeros(2, dtype=torch.int32), 4)[:, 0]
    assert [n % 2**32 for n in got.tolist()] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@triton.jit
def assembly(x):
    return (tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], x.dtype, True, 1),)


@triton.jit
def lane(x):
    return (tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r,r", [x], x.dtype, True, 1),)


def test_inline_assembly_is_computed_or_refused_by_name():
    x = torch.randn(16)
    torch.testing.assert_close(applied(assembly, x)[0], x.tanh())
    with pytest.raises(NotImplementedError, match="apply, which uses the inline assembly 'mov"):
        applied(lane, x.int())

"""Calls on tensors whose strides a CUDA kernel may not take, so that it copies them."""

from probes.operators import cases


def _layouts(*shape, transposed=True):
    """Setups of `x` with one shape: contiguous, channels last, and with the ends swapped."""
    last = {4: "channels_last", 5: "channels_last_3d"}.get(len(shape))
    swapped = (shape[-1], *shape[1:-1], shape[0])
    yield f"x = real{shape}"
    if last:
        yield f"x = real{shape}.detach().contiguous(memory_format=torch.{last}).requires_grad_()"
    if transposed:
        yield f"x = real{swapped}.detach().transpose(0, {len(shape) - 1}).requires_grad_()"


def _each(setups, *expressions):
    setups = list(setups)
    return [case for expression in expressions for case in cases(setups, expression)]


_PIECES = (
    "xs = [real(30, 50, grad=False), real(64, 70, grad=False)]; out = real(4, 1520, grad=False)"
)
_TRANSPOSED_PIECES = "xs = [real(30, 50, grad=False), real(70, 64, grad=False).T]"

LAYOUTS = [
    *_each(
        _layouts(4, 6, 10, 14),
        "F.adaptive_avg_pool2d(x, (3, 5))",
        "F.adaptive_max_pool2d(x, (3, 5))",
        "F.unfold(x, 3)",
        "F.group_norm(x.detach(), 2).view(-1)",
        "F.interpolate(x, (15, 17), mode='nearest')",
        "F.interpolate(x, (15, 17), mode='nearest-exact')",
        "F.interpolate(x, (15, 17), mode='bilinear')",
        "F.interpolate(x, (15, 17), mode='bicubic')",
        "F.interpolate(x, (15, 17), mode='bilinear', antialias=True)",
        "F.interpolate(x, (15, 17), mode='bicubic', antialias=True)",
        "F.max_unpool2d(x, ints(*x.shape), 2)",
    ),
    *_each(
        ["x = real(4, 6, 10, 14)"],
        "F.nll_loss(x, ints(4, 10, 14), reduction='none')",
        "F.nll_loss(x, ints(4, 10, 14))",
    ),
    *_each(
        _layouts(4, 6, 10, 14),
        "x.cummax(1)",
        "x.logcumsumexp(1)",
        "x.kthvalue(2)",
        "x.argmax()",
        "x.detach().aminmax()",
        "x[:, ints(3)]",
        "x[:, ints(3), :, ints(3)]",
        "x[ints(3)]",
        "x[ints(3, 1), ints(5)]",
        "x[..., ints(3)]",
        "torch.bucketize(x, real(5))",
        "torch.normal(x.detach(), x.detach())",
        "torch.normal(1.0, x.detach())",
        "torch.ldexp(x, x)",
        "x.scatter_reduce(1, ints(4, 3, 10, 14), real(4, 3, 10, 14), 'mean')",
        "x.index_reduce(1, ints(3), real(4, 3, 10, 14), 'mean')",
        "F.pixel_shuffle(x[:, :4], 2)",
        "F.fold(x.flatten(2)[:, :4], (11, 15), 2)",
        "F.layer_norm(x, (14,))",
    ),
    *_each(
        _layouts(2, 6, 8, 10, 14),
        "F.adaptive_avg_pool3d(x, 3)",
        "F.adaptive_max_pool3d(x, 3)",
        "F.avg_pool3d(x, 2)",
        "F.max_pool3d(x, 2)",
        "F.pad(x, [1] * 6, 'reflect')",
        "F.max_unpool3d(x, ints(*x.shape), 2)",
        "F.interpolate(x, 9, mode='nearest')",
        "F.interpolate(x, 9, mode='nearest-exact')",
        "F.interpolate(x, 9, mode='trilinear')",
    ),
    *_each(
        _layouts(4, 6, 10),
        "F.interpolate(x, 15)",
        "F.interpolate(x, 15, mode='linear')",
        "F.adaptive_max_pool1d(x, 3)",
        "torch.addbmm(real(6, 7), x, real(4, 10, 7))",
    ),
    *_each(
        _layouts(4, 6, 10, 14, transposed=False),
        "F.dropout(x).mT.contiguous()",
        "F.dropout(x).sum()",
        "F.adaptive_avg_pool2d(x, (3, 5)).sum()",
        "F.adaptive_avg_pool2d(x[0], (3, 5))",
        "F.pad(x, [1] * 4, 'reflect').sum()",
        "F.interpolate(x[:, :3], (15, 17))",
        "F.interpolate(x[:, :3], (15, 17), mode='bilinear')",
        "F.interpolate(x, (15, 17)).sum()",
        "F.unfold(x, 2, stride=3)",
    ),
    *_each(
        _layouts(2, 6, 8, 10, 14, transposed=False),
        "F.max_pool3d(x, 2).sum()",
        "F.avg_pool3d(x, 2).sum()",
        "F.adaptive_avg_pool3d(x, 3).sum()",
        "F.adaptive_max_pool3d(x, 3).sum()",
        "F.adaptive_max_pool3d(x[0], 3)",
    ),
    *_each([_TRANSPOSED_PIECES, _PIECES], "torch._chunk_cat(xs, 0, 4)"),
    *_each([_PIECES], "torch._chunk_cat(xs, 0, 4, out=out)"),
]

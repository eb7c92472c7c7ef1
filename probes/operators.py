"""Single calls, each a setup and an expression, to be run in `scope.new_scope()`."""


def cases(setups, *expressions):
    return [(setup, expression) for setup in setups for expression in expressions]


OPERATORS = [
    *cases(
        [
            f"x, y, w, b = real(8, 512, 1024, dtype={t}), real(8, 512, 1024, dtype={t}), "
            f"real(1024, dtype={t}), real(1024, dtype={t})"
            for t in ("fp32", "bf16")
        ],
        "x + y",
        "x + b",
        "x * y",
        "x / y",
        "x * 2",
        "x ** 2",
        "x.rsqrt()",
        "x.exp()",
        "x.tanh()",
        "x.sigmoid()",
        "F.relu(x)",
        "F.gelu(x)",
        "F.silu(x)",
        "x.clamp(0, 1)",
        "torch.where(x > 0, x, y)",
        "x.masked_fill(y > 0, 0)",
        "x.half()",
        "F.dropout(x, 0.1)",
        "F.layer_norm(x, (1024,), w, b)",
        "F.layer_norm(x.transpose(0, 1), (1024,), w, b)",
        "F.rms_norm(x, (1024,), w)",
        "F.normalize(x, dim=-1)",
        "x.softmax(-1)",
        "x.softmax(1)",
        "x.transpose(1, 2).softmax(-1)",
        "x.softmax(-1, dtype=fp32)",
        "x.log_softmax(-1)",
        "x.logsumexp(-1)",
        "x.sum()",
        "x.sum(-1)",
        "x.sum((0, 1))",
        "x.sum(dtype=fp32)",
        "x.mean()",
        "x.mean(-1)",
        "x.var(-1)",
        "x.norm()",
        "x.max()",
        "x.max(-1)",
        "x.argmax(-1)",
        "x.cumsum(-1)",
        "x.flatten().cumsum(0)",
        "x.sort(-1)",
        "x.flatten().sort()",
        "x.topk(8)",
        "x.flatten().topk(8)",
        "torch.cat([x, y], -1)",
        "torch.stack([x, y])",
        "x.transpose(1, 2).contiguous()",
        "x[:, :100]",
        "x.tril()",
        "F.pad(x, (1, 1))",
        "x.repeat(2, 1, 1)",
        "F.mse_loss(x, y)",
        "F.l1_loss(x, y)",
        "F.binary_cross_entropy_with_logits(x, y.detach())",
        "x.transpose(1, 2).cpu()",
    ),
    *cases(
        [
            f"x, w, b = real(8, 512, 1024, dtype={t}), real(3072, 1024, dtype={t}), "
            f"real(3072, dtype={t})"
            for t in ("fp32", "bf16")
        ],
        "F.linear(x, w)",
        "F.linear(x, w, b)",
        "F.linear(x[0], w, b)",
        "F.linear(x.transpose(0, 1), w, b)",
        "x @ x.transpose(1, 2)",
        "x[0, :, ::2] @ w[:512]",
        "w @ x[0, 0]",
        "torch.einsum('bik,bjk->ij', x, x)",
    ),
    *cases(
        [f"x, t = real(4096, 8192, dtype={t}), ints(4096)" for t in ("fp32", "bf16")],
        "F.cross_entropy(x, t)",
        "F.cross_entropy(x, t, reduction='none')",
        "F.cross_entropy(x, t, label_smoothing=0.1)",
        "x.gather(1, t[:, None])",
        "x.index_select(0, t)",
        "x[t]",
        "x.index_add(0, t, x)",
        "F.one_hot(t, 100)",
        "torch.multinomial(x.detach(), 1)",
    ),
    *cases(
        [
            f"w, ids = real(32000, 512, dtype={t}), ints({n})"
            for t in ("fp32", "bf16")
            for n in (512, 3072, 3073, 65536)
        ],
        "F.embedding(ids, w)",
    ),
    *cases(
        [
            f"q, k, v = (real({shape}, dtype={t}) for _ in range(3))"
            for t in ("fp32", "bf16")
            for shape in ("4, 8, 512, 64", "1, 4, 1000, 128", "2, 8, 100, 36")
        ],
        "F.scaled_dot_product_attention(q, k, v)",
        "F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)",
        "F.scaled_dot_product_attention(q, k, v, ints(q.shape[2], q.shape[2], dtype=torch.bool))",
        "attend('EFFICIENT_ATTENTION', q, k, v)",
        "attend('MATH', q, k, v, is_causal=True)",
    ),
    *cases(
        ["q, k, v = (real(1, 8, n, 64, dtype=bf16, grad=False) for n in (1, 4096, 4096))"],
        "F.scaled_dot_product_attention(q, k, v)",
    ),
    *cases(
        ["x, w, b = real(16, 64, 56, 56), real(64), real(64)"],
        "F.group_norm(x, 8, w, b)",
        "F.max_pool2d(x, 2)",
        "F.avg_pool2d(x, 2)",
        "F.adaptive_avg_pool2d(x, 1)",
        "F.interpolate(x, scale_factor=2)",
        "F.interpolate(x, scale_factor=2, mode='bilinear')",
        "torch.native_batch_norm(x, w, b, None, None, True, 0.1, 1e-5)",
    ),
    *cases(
        [""], "torch.randperm(100000, device='cuda')", "torch.ones(1000, 1000).t().to('cuda', fp16)"
    ),
    *cases(
        [
            f"o = stepped({spec}){again}"
            for again in ("", "; o.step()")
            for spec in (
                "'SGD', momentum=0.9, weight_decay=0.1",
                "'Adam'",
                "'Adam', weight_decay=0.1",
                "'Adam', foreach=False",
                "'AdamW'",
                "'AdamW', fused=True",
                "'AdamW', capturable=True",
                "'RMSprop'",
                "'Adagrad'",
            )
        ],
        "o.step()",
    ),
]

# cuDNN's workspaces, which only a real GPU can show.
CONVOLUTIONS = [
    ("32, 3, 224, 224", "64, 3, 7, 7", "stride=2, padding=3"),
    ("32, 64, 56, 56", "64, 64, 3, 3", "padding=1"),
    ("32, 256, 56, 56", "64, 256, 1, 1", "stride=1"),
    ("8, 512, 7, 7", "512, 512, 3, 3", "padding=1"),
    ("32, 96, 56, 56", "96, 1, 7, 7", "padding=3, groups=96"),
]
CUDNN_OPERATORS = [
    *(
        (
            f"x, w = (real(*s, dtype={t}).to(memory_format=torch.{layout}) "
            f"for s in [({x}), ({w})])",
            f"F.conv2d(x, w, {options})",
        )
        for x, w, options in CONVOLUTIONS
        for t in ("fp32", "fp16", "bf16")
        for layout in ("contiguous_format", "channels_last")
    ),
    ("x, w = real(8, 80, 3000), real(384, 80, 3)", "F.conv1d(x, w)"),
    ("x, w = real(2, 16, 32, 32, 32), real(32, 16, 3, 3, 3)", "F.conv3d(x, w)"),
    ("x, w = real(16, 128, 32, 32), real(128, 64, 4, 4)", "F.conv_transpose2d(x, w, stride=2)"),
    ("x, w = real(32, 64, 56, 56), real(64)", "F.batch_norm(x, None, None, w, w, True)"),
    *cases(
        [
            f"x, m = real(50, 32, 256), torch.nn.{kind}(256, 512, 2).cuda()"
            for kind in ("LSTM", "GRU")
        ],
        "m(x)",
    ),
    ("q = real(4, 8, 512, 64, dtype=bf16)", "attend('CUDNN_ATTENTION', q, q, q, is_causal=True)"),
]

"""Small models whose memory does not depend on the values in their tensors.

Each of `MODELS` takes a function, which it calls with a label wherever memory is to be read.
"""

import contextlib
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        p = self.dropout if self.training else 0.0
        q, k, v = (
            t.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for t in self.qkv(self.norm1(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), p)
        return x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), p)


class GatedBlock(nn.Module):
    """RMS norm, grouped-query attention, gated feed-forward, no biases."""

    def __init__(self, width, heads, dropout):
        super().__init__()
        linear = partial(nn.Linear, bias=False)
        self.size = width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q = linear(width, width)
        self.k = linear(width, width // 4)
        self.v = linear(width, width // 4)
        self.out = linear(width, width)
        self.gate = linear(width, 3 * width)
        self.up = linear(width, 3 * width)
        self.down = linear(3 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (
            f(h).unflatten(-1, (-1, self.size)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )
        x = x + self.out(
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            .transpose(1, 2)
            .flatten(2)
        )
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Decoder(nn.Module):
    def __init__(self, block=Block, recompute=False, vocabulary=8192, width=512, layers=4, heads=8):
        super().__init__()
        self.recompute = recompute
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(block(width, heads, 0.1) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recompute else block(x)
        return self.head(self.norm(x))


def mlp():
    return nn.Sequential(
        nn.Linear(784, 2048),
        nn.ReLU(),
        nn.Dropout(0.1),
        nn.Linear(2048, 2048),
        nn.ReLU(),
        nn.Linear(2048, 10),
    )


def encoder():
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    return nn.Sequential(
        nn.Embedding(8192, 512), nn.TransformerEncoder(layer, 3), nn.Linear(512, 8192)
    )


def convnet():
    def stage(a, b):
        return [
            nn.Conv2d(a, b, 3, padding=1, bias=False),
            nn.BatchNorm2d(b),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2),
        ]

    return nn.Sequential(
        *stage(3, 32), *stage(32, 64), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


def vectors():
    return torch.randn(512, 784, device="cuda"), torch.randint(10, (512,), device="cuda")


def images():
    return torch.randn(8, 3, 64, 64, device="cuda"), torch.randint(10, (8,), device="cuda")


def tokens(batch=8, length=512):
    return [torch.randint(8192, (batch, length), device="cuda") for _ in range(2)]


def train(
    mark,
    build,
    data,
    optimizer=torch.optim.AdamW,
    autocast=None,
    dtype=None,
    clip=False,
    context=contextlib.nullcontext,
    **options,
):
    model = build().to("cuda", dtype)
    mark("model")
    optimizer = optimizer(model.parameters(), lr=1e-3, **options)
    scaler = torch.amp.GradScaler(enabled=autocast is torch.float16)
    with context():
        for step in range(3):
            x, y = data()
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
            mark(f"forward{step}")
            scaler.scale(loss).backward()
            mark(f"backward{step}")
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            mark(f"step{step}")
            optimizer.zero_grad()
            mark(f"zero_grad{step}")


def infer(mark, build, data, dtype):
    model = build().to("cuda", dtype).eval()
    mark("model")
    with torch.inference_mode():
        for step in range(2):
            model(data()[0]).argmax(-1)
            mark(f"forward{step}")


MODELS = {
    "mlp_sgd": partial(train, build=mlp, data=vectors, optimizer=torch.optim.SGD, momentum=0.9),
    "mlp_adam": partial(train, build=mlp, data=vectors, optimizer=torch.optim.Adam),
    "mlp_adam_loop": partial(
        train, build=mlp, data=vectors, optimizer=torch.optim.Adam, foreach=False
    ),
    "decoder_fp32": partial(train, build=Decoder, data=tokens),
    "decoder_fp32_short": partial(train, build=Decoder, data=partial(tokens, 4, 100), clip=True),
    "decoder_fp32_math_attention": partial(
        train, build=Decoder, data=tokens, context=partial(sdpa_kernel, SDPBackend.MATH)
    ),
    "decoder_autocast_bf16_fused": partial(
        train, build=Decoder, data=tokens, autocast=torch.bfloat16, fused=True
    ),
    "decoder_autocast_fp16_scaler": partial(
        train, build=Decoder, data=tokens, autocast=torch.float16
    ),
    "decoder_checkpointed": partial(
        train, build=partial(Decoder, recompute=True), data=tokens, autocast=torch.bfloat16
    ),
    "decoder_inference_fp16": partial(infer, build=Decoder, data=tokens, dtype=torch.float16),
    "gated_bf16": partial(
        train, build=partial(Decoder, GatedBlock), data=tokens, dtype=torch.bfloat16, clip=True
    ),
    "nn_encoder_fp32": partial(train, build=encoder, data=tokens),
    "nn_encoder_inference": partial(infer, build=encoder, data=tokens, dtype=torch.float16),
    "convnet": partial(train, build=convnet, data=images, optimizer=torch.optim.SGD, momentum=0.9),
    "convnet_autocast": partial(train, build=convnet, data=images, autocast=torch.float16),
    "convnet_without_cudnn": partial(
        train,
        build=convnet,
        data=images,
        optimizer=torch.optim.SGD,
        momentum=0.9,
        context=partial(torch.backends.cudnn.flags, enabled=False),
    ),
}

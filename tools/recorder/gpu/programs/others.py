"""Models that need nothing but torch."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from tools.recorder.gpu.programs.training import ADAMW, trainer


def recurrent(kind, width, layers, batch, length, bidirectional=False, **options):
    parts = [
        nn.Embedding(30000, width),
        kind(width, width, layers, bidirectional=bidirectional),
        nn.Linear(width * (1 + bidirectional), 30000),
    ]
    embed, rnn, head = model = nn.ModuleList(parts).cuda()
    ids = torch.randint(30000, (length, batch), device="cuda")
    return trainer(
        model,
        lambda: F.cross_entropy(head(rnn(embed(ids))[0]).flatten(0, 1), ids.flatten()),
        **options,
    )


def linear_layers(*widths):
    return nn.Sequential(
        *[layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())][:-1]
    )


def perceptron(batch, *widths, graphed=False, compile=None):
    model = linear_layers(*widths).cuda()
    x, y = (
        torch.randn(batch, widths[0]).pin_memory(),
        torch.randint(widths[-1], (batch,), device="cuda"),
    )
    forward = torch.compile(model, mode=compile) if compile else model
    step = trainer(
        model,
        lambda: F.cross_entropy(forward(x.cuda(non_blocking=True)), y),
        partial(ADAMW, capturable=graphed),
    )
    if not graphed:
        return step
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
    return lambda keep=(step, model): graph.replay()


def recommender(tables, rows, batch):
    with torch.device("cuda"):
        bags = nn.ModuleList(nn.EmbeddingBag(rows, 64, mode="sum") for _ in range(tables))
        top, ids = (
            linear_layers(64 * tables, 1024, 512, 1),
            torch.randint(rows, (tables, batch, 10)),
        )
        clicked = torch.rand(batch, 1)

    def loss():
        return F.binary_cross_entropy_with_logits(
            top(torch.cat([bag(i) for bag, i in zip(bags, ids, strict=True)], 1)), clicked
        )

    return trainer(nn.ModuleList([bags, top]), loss, partial(torch.optim.Adagrad, lr=1e-3))


def graph_network(nodes, edges, width):
    with torch.device("cuda"):
        layers = nn.ModuleList(nn.Linear(2 * width, width) for _ in range(3))
        features, (source, target) = torch.randn(nodes, width), torch.randint(nodes, (2, edges))

    def loss():
        x = features
        for layer in layers:
            x = layer(
                torch.cat([x, torch.zeros_like(x).index_add_(0, target, x[source]) / 10], 1)
            ).relu()
        return x.square().mean()

    return trainer(layers, loss)


PROGRAMS = {
    "lstm_fp32": partial(recurrent, nn.LSTM, 1024, 2, 64, 70, clip=True),
    "perceptron_tiny": partial(perceptron, 64, 784, 256, 256, 10),
    "perceptron_graphed": partial(perceptron, 64, 784, 256, 256, 10, graphed=True),
    "recommender": partial(recommender, 16, 500_000, 16384),
    "graph_network": partial(graph_network, 200_000, 2_000_000, 128),
    "compiled_perceptron_graphs": partial(
        perceptron, 4096, 1024, 4096, 4096, 10, compile="reduce-overhead"
    ),
}

"""The names that a case's source text may use."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel


def real(*shape, dtype=torch.float32, grad=True, channels_last=False):
    layout = torch.contiguous_format
    if channels_last:
        layout = torch.channels_last if len(shape) == 4 else torch.channels_last_3d
    values = torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout).uniform_()
    return values.requires_grad_(grad)


def ints(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device="cuda")


def attend(backend, *args, **options):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(*args, **options)


def stepped(name, shapes=((1024, 1024), (1024,), (4096, 300)), **options):
    """An optimizer whose parameters have gradients."""
    parameters = [real(*shape) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.rand_like(parameter)
    return getattr(torch.optim, name)(parameters, lr=1e-3, **options)


def new_scope():
    helpers = {function.__name__: function for function in (real, ints, attend, stepped)}
    dtypes = {
        "fp16": torch.float16,
        "bf16": torch.bfloat16,
        "fp32": torch.float32,
        "fp64": torch.float64,
    }
    return {"torch": torch, "F": F, "nn": torch.nn} | helpers | dtypes


def evaluate(line, scope):
    """The value of a line of statements and a last expression, joined by `; `."""
    statements, _, expression = line.rpartition("; ")
    exec(statements, scope)
    return eval(expression, scope)

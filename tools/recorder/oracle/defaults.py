"""What PyTorch chooses by the card's compute capability."""

import torch
from torch.backends import cuda as backends
from torch.nn.attention import SDPBackend

from probes.history import History, signed_sizes
from probes.scope import new_scope

_PRODUCTS = (
    "x @ x",
    "F.linear(x, x, x[0])",
    "(x @ x).sum().backward()",
    "with torch.cuda.stream(torch.cuda.Stream()): F.linear(x, x, x[0])",
    "with torch.cuda.stream(torch.cuda.Stream()): x @ x",
    "torch.cuda.current_blas_handle()",
    "torch._C._cuda_clearCublasWorkspaces()",
)
_LARGEST_TENSOR = 1024


def blas_workspaces():
    """The bytes of workspaces that each of a few steps allocates and frees."""
    scope = new_scope()
    exec("x = real(8, 8)", scope)
    history, found = History(), {}
    for step in _PRODUCTS:
        _, events = history.watch(lambda step=step: exec(step, scope))
        sizes = [size for size in signed_sizes(events) if abs(size) > _LARGEST_TENSOR]
        found[step] = " ".join(map(str, sorted(sizes, key=abs)))
    return found


def attention_order():
    """PyTorch sets the order at its first choice."""
    attention({})
    return " ".join(SDPBackend(each).name for each in torch._C._get_sdp_priority_order())


def attention(case):
    """The initials of the fused backends that can serve a call, then of the one that is chosen."""
    torch._C._set_deterministic_algorithms(case.get("deterministic", False))
    arguments = _attention_arguments(**{k: v for k, v in case.items() if k != "deterministic"})
    call = backends.SDPAParams(*arguments)
    checks = {
        "F": backends.can_use_flash_attention,
        "E": backends.can_use_efficient_attention,
        "C": backends.can_use_cudnn_attention,
    }
    usable = "".join(initial for initial, check in checks.items() if check(call))
    chosen = torch._fused_sdp_choice(*arguments[:-1], enable_gqa=arguments[-1])
    return f"{usable}>{SDPBackend(chosen).name[0]}"


def _attention_arguments(
    dtype="float16",
    batch=(2, 2, 2),
    heads=(8, 8, 8),
    lengths=(128, 128),
    sizes=(64, 64),
    grad=False,
    mask=None,
    mask_grad=False,
    dropout=0.0,
    causal=False,
    gqa=False,
    strided=False,
):
    """`lengths` are the query's and the key's, and `sizes` the key's and the value's."""

    def tensor(shape, needs_grad):
        values = torch.empty(shape, dtype=getattr(torch, dtype), device="cuda")
        return (values.mT.contiguous().mT if strided else values).requires_grad_(needs_grad)

    shapes = zip(batch, heads, (*lengths, lengths[1]), (sizes[0], *sizes), strict=True)
    inputs = [tensor(shape[batch[0] is None :], grad) for shape in shapes]
    return *inputs, None if mask is None else tensor(mask, mask_grad), dropout, causal, gqa

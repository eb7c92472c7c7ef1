"""The value or the error that a line of source gives, after `manual_seed(0)`."""

import hashlib
import math
import warnings

import torch
import torch.nn.functional as F

from probes.scope import evaluate, new_scope

_MOST_VALUES = 48


def answer(line):
    torch.cuda.init()
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = False, True
    raised = "in the call"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            value = evaluate(line, new_scope() | _NAMES)
            raised = "later"
            torch.cuda.synchronize()
            offset = torch.cuda.default_generators[0].get_offset()
            result = {"value": _describe(value), "offset": offset}
        except Exception as error:
            result = {"error": describe_error(error), "raised": raised}
    if caught:
        result["warnings"] = sorted({str(each.message)[:100] for each in caught})
    return result


def describe_error(error):
    return [type(error).__name__, str(error).partition("\n")[0][:240]]


def losses(model, make_batch, steps=8, autocast=None):
    """Those of a short training."""
    model, found = model.cuda(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        batch = make_batch()
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            out = model(batch)
        out = (out[0] if isinstance(out, tuple) else out).float().flatten(0, -2)
        loss = F.cross_entropy(out, torch.randint(out.shape[1], out.shape[:1], device="cuda"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.detach())
    return torch.stack(found)


# `randn` draws on the CPU, so that its values do not depend on the GPU's generator.
_NAMES = {
    "cuda": "cuda",
    "nan": math.nan,
    "inf": math.inf,
    "losses": losses,
    "on_gpu": lambda *args, **options: torch.tensor(*args, **options).cuda(),
    "randn": lambda *shape: torch.randn(*shape).cuda(),
    "zeros": lambda *shape, **options: torch.zeros(*shape, device="cuda", **options),
}


def _describe(value):
    if isinstance(value, list | tuple):
        return [_describe(each) for each in value]
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    return value if isinstance(value, int | str | None) else repr(value)


def _describe_tensor(tensor):
    flat = tensor.detach().cpu().contiguous().flatten()
    digest = hashlib.sha1(flat.clone().view(torch.uint8).numpy()).hexdigest()[:12]
    if len(flat) > _MOST_VALUES:
        flat = flat[torch.arange(_MOST_VALUES) * (len(flat) - 1) // (_MOST_VALUES - 1)]
    if flat.is_complex():
        flat = torch.view_as_real(flat.to(torch.complex128)).flatten()
    values = (flat.double() if flat.is_floating_point() else flat).tolist()
    return {
        "dtype": str(tensor.dtype),
        "shape": list(tensor.shape),
        "stride": list(tensor.stride()),
        "sha1": digest,
        "values": [each if math.isfinite(each) else str(each) for each in values],
    }

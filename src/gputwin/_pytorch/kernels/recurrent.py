"""cuDNN's recurrent layers, and the fused cells that PyTorch uses without it."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE, caveat
from gputwin._pytorch.kernels.attention_math import seed_number
from gputwin._pytorch.rules import check, kernel, require, widen

_LAYERS = "rnn_relu", "rnn_tanh", "lstm", "gru"  # By cuDNN's mode.

widen("_cudnn_rnn", "_cudnn_rnn_backward", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
widen("_thnn_fused_lstm_cell_backward_impl", "_thnn_fused_gru_cell_backward")


class _Network(NamedTuple):
    mode: int
    hidden_size: int
    projection_size: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list[int]
    dropout_state: Tensor | None

    def run(
        self, x: Tensor, weights: list[Tensor], states: list[Tensor], seed: int
    ) -> list[Tensor]:
        """Layer by layer, since the CPU's own dropout would draw from the CPU's generator."""
        ways, each = 1 + self.bidirectional, len(weights) // self.layers
        biased = each // ways >= 4
        generator = torch.Generator("cpu").manual_seed(seed)
        finals = []
        for layer in range(self.layers):
            if layer and self.train and self.dropout:
                keep = 1 - self.dropout
                mask = x.new_empty(x.shape).bernoulli_(keep, generator=generator)
                x = x * (mask / keep if keep else mask)
            own = [state[layer * ways : (layer + 1) * ways] for state in states]
            state = own if len(own) == 2 else own[0]
            rest = (
                weights[layer * each : (layer + 1) * each],
                biased,
                1,
                0.0,
                self.train,
                self.bidirectional,
            )
            step = getattr(torch._VF, _LAYERS[self.mode])
            if self.batch_sizes:
                x, *final = step(x, torch.tensor(self.batch_sizes, device="cpu"), state, *rest)
            else:
                x, *final = step(x, state, *rest, self.batch_first)
            finals.append(final)
        return [x, *map(torch.cat, zip(*finals, strict=True))]


def under_autocast(x: Tensor, weights: list[Tensor], stride: int, buffer: None, *rest: Any) -> Any:
    """cuDNN's layers run in float16 whichever type autocast was given (so too in torch 2.14)."""

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.bfloat16)
        return value.half() if eligible else value

    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
    ):
        if (
            weights[0].dtype in (torch.float32, torch.bfloat16)
            and len({w.device for w in weights}) == 1
        ):
            flat = torch.cat([weight.half().flatten() for weight in weights])
            parts = flat.split([weight.numel() for weight in weights])
            weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
        return torch._cudnn_rnn(cast(x), weights, stride, buffer, *map(cast, rest))


@check("_cudnn_rnn")
def _start_cudnn(x: Tensor, weights: list[Tensor], *rest: object) -> None:
    caveat("cuDNN workspaces are not counted", "recurrent call")
    if len({weight.untyped_storage().data_ptr() for weight in weights}) > 1:
        warnings.warn(
            "RNN module weights are not part of single contiguous chunk of memory. This means they "
            "need to be compacted at every call, possibly greatly increasing memory usage. To "
            "compact weights again call flatten_parameters().",
            stacklevel=2,
        )


@kernel("_cudnn_rnn")
def _forward(
    x: Tensor,
    weights: list[Tensor],
    stride: int,
    buffer: None,
    hx: Tensor,
    cx: Tensor | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    network = _Network(*options)
    seed = x.new_zeros(1, dtype=torch.int64)
    if network.train and network.dropout and network.layers > 1:
        seed.random_(generator=BRIDGE.native.host_generator())
    output, hy, *cy = network.run(x, weights, [hx] if cx is None else [hx, cx], seed_number(seed))
    if network.batch_first and not network.batch_sizes:  # cuDNN works with time outermost.
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    return output, hy, cy[0] if cy else x.new_empty(0), seed.view(torch.uint8), x.new_empty(0)


@kernel("_cudnn_rnn_backward")
def _backward(
    x: Tensor,
    weights: list[Tensor],
    stride: int,
    buffer: Tensor,
    hx: Tensor,
    cx: Tensor | None,
    output: Tensor,
    *rest: Any,
) -> tuple[Any, ...]:
    grads, network, (reserve, wanted) = rest[:3], _Network(*rest[3:-2]), rest[-2:]
    require(network.train, "cudnn RNN backward can only be called in training mode")
    with _autograd():
        states = [hx] if cx is None else [hx, cx]
        x, *leaves = (tensor.clone().requires_grad_() for tensor in (x, *states, *weights))
        states, weights = leaves[: len(states)], leaves[len(states) :]
        results = network.run(x, weights, states, seed_number(reserve.view(torch.int64)))
        seeds = [
            torch.zeros_like(r) if g is None else g for r, g in zip(results, grads, strict=False)
        ]
        grad_x, *others = torch.autograd.grad(results, [x, *leaves], seeds)
    # On the CPU, the two biases of a layer may get the very same gradient tensor.
    grad_weights = [grad.clone() for grad in others[len(states) :]] if wanted[3] else []
    return grad_x, others[0], None if cx is None else others[1], grad_weights


@contextlib.contextmanager
def _autograd() -> Iterator[None]:
    """Differentiate inside a kernel, unseen by the program's hooks on saved tensors."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


@kernel("_cudnn_rnn_flatten_weight", on_device=True)
def _flatten(weights: list[Tensor], stride: int, *options: object) -> Tensor:
    """Make the weights views of one buffer. cuDNN leaves room for biases even if there are none."""
    sizes = [weight.numel() for weight in weights]
    absent = 0 if stride >= 4 else sum(2 * len(weight) for weight in weights[::stride])
    buffer = weights[0].new_zeros(sum(sizes) + absent)
    for weight, place in zip(weights, buffer[: sum(sizes)].split(sizes), strict=True):
        weight.set_(place.view_as(weight).copy_(weight))
    return buffer


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@kernel("_thnn_fused_lstm_cell")
def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cy = f.sigmoid_() * cx + i.sigmoid_() * g.tanh_()
    return o.sigmoid_() * cy.tanh(), cy, gates


@kernel("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    gates: Tensor,
    biased: bool,
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    i, f, g, o = gates.chunk(4, 1)
    grad_h, squashed = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    grad_c = _biased(grad_h * o * (1 - squashed.square()), grad_cy)
    parts = g * i * (1 - i), cx * f * (1 - f), i * (1 - g.square())
    grad = torch.cat([*(grad_c * part for part in parts), grad_h * squashed * o * (1 - o)], 1)
    return grad, grad_c * f, grad.sum(0) if biased else None


@kernel("_thnn_fused_gru_cell")
def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


@kernel("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(grad: Tensor, saved: Tensor, biased: bool) -> tuple[Tensor | None, ...]:
    r, z, n, hx, hidden_n = saved.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n.square())
    shared = [grad_n * hidden_n * r * (1 - r), grad * (hx - n) * z * (1 - z)]
    gates = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return *gates, grad * z, *(part.sum(0) if biased else None for part in gates)

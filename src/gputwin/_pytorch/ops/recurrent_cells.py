"""The fused cells that PyTorch's recurrent layers use without cuDNN."""

import torch
from torch import Tensor

from gputwin._pytorch.ops.rules import Family, Scratch

family = Family()

family.widen("_thnn_fused_lstm_cell", "_thnn_fused_lstm_cell_backward_impl")
family.widen("_thnn_fused_gru_cell", "_thnn_fused_gru_cell_backward")
family.cost_of_one_pass("strided", "_thnn_fused_lstm_cell*", "_thnn_fused_gru_cell*")


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@family.kernel("_thnn_fused_lstm_cell")
def _lstm_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    cx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(input_gates, input_bias) + _biased(hidden_gates, hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cy = f.sigmoid_() * cx + i.sigmoid_() * g.tanh_()
    return o.sigmoid_() * cy.tanh(), cy, gates


@family.kernel("_thnn_fused_lstm_cell_backward_impl", rename={"gates": "workspace"})
def _lstm_cell_backward(
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    cx: Tensor,
    cy: Tensor,
    gates: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    if grad_hy is None and grad_cy is None:
        return None, None, None
    i, f, g, o = gates.chunk(4, 1)
    grad_h, squashed = torch.zeros_like(cy) if grad_hy is None else grad_hy, cy.tanh()
    grad_c = _biased(grad_h * o * (1 - squashed.square()), grad_cy)
    parts = g * i * (1 - i), cx * f * (1 - f), i * (1 - g.square())
    grad = torch.cat([*(grad_c * part for part in parts), grad_h * squashed * o * (1 - o)], 1)
    return grad, grad_c * f, grad.sum(0) if has_bias else None


@family.kernel("_thnn_fused_gru_cell")
def _gru_cell(
    input_gates: Tensor,
    hidden_gates: Tensor,
    hx: Tensor,
    input_bias: Tensor | None,
    hidden_bias: Tensor | None,
) -> tuple[Tensor, Tensor]:
    input_r, input_z, input_n = _biased(input_gates, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(hidden_gates, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hx - n), torch.cat([r, z, n, hx, hidden_n], 1)


@family.kernel("_thnn_fused_gru_cell_backward", rename={"grad": "grad_hy"})
def _gru_cell_backward(
    grad: Tensor, workspace: Tensor, has_bias: bool
) -> tuple[Tensor | None, ...]:
    r, z, n, hx, hidden_n = workspace.chunk(5, 1)
    grad_n = grad * (1 - z) * (1 - n.square())
    shared = [grad_n * hidden_n * r * (1 - r), grad * (hx - n) * z * (1 - z)]
    gates = torch.cat([*shared, grad_n], 1), torch.cat([*shared, grad_n * r], 1)
    return *gates, grad * z, *(part.sum(0) if has_bias else None for part in gates)


@family.scratch("_thnn_fused_lstm_cell", "_thnn_fused_gru_cell")
def _cell(scratch: Scratch) -> None:
    scratch.alloc_results(-1)  # The gates, which are kept for the backward pass.

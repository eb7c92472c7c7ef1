"""The memory of cuDNN's recurrent layers, as PyTorch's `cudnn/RNN.cpp` allocates it."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gputwin._cudnn.process import UnavailableError
from gputwin._cudnn.questions import Recurrent, Spaces
from gputwin._pytorch.errors import caveat
from gputwin._pytorch.ops import cudnn_library
from gputwin._pytorch.ops.rules import Family, Scratch, Target
from gputwin._pytorch.ops.rules.dtypes import dtype_name

family = Family()

LSTM = 2  # cuDNN's mode. The plain layers come before it, and the GRU after.


def describe(x: Tensor, dtype: torch.dtype, options: Mapping[str, Any]) -> Recurrent:
    """`options` has the operator's arguments by name."""
    if batch_sizes := tuple(options["batch_sizes"]):
        steps, batch = len(batch_sizes), batch_sizes[0]
    else:
        steps, batch = x.shape[1::-1] if options["batch_first"] else x.shape[:2]
    return Recurrent(
        mode=options["mode"],
        dtype=dtype_name(dtype),
        input_size=x.shape[-1],
        hidden_size=options["hidden_size"],
        proj_size=options["proj_size"],
        layers=options["num_layers"],
        bidirectional=options["bidirectional"],
        dropout=options["dropout"] if options["train"] else 0.0,
        training=options["train"],
        steps=steps,
        batch=batch,
        batch_sizes=batch_sizes,
    )


def is_persistent(target: Target, layer: Recurrent) -> bool:
    """As `get_algo` for the forward pass: one kernel then keeps the weights over all steps."""
    if layer.proj_size or layer.batch_sizes or layer.dtype == "float64":
        return False
    if layer.hidden_size <= (384 if layer.mode < LSTM else 192):
        return True
    simple = layer.layers == 1 and not layer.bidirectional and layer.hidden_size <= 1024
    aligned = layer.hidden_size % 128 == layer.input_size % 128 == 0
    return layer.dtype == "float16" and simple and aligned and _suits_card(target, layer)


def _suits_card(target: Target, layer: Recurrent) -> bool:
    """As `use_persist_device_heuristics`."""
    (major, minor), batch = target.card.capability, layer.batch
    if (major, minor) == (7, 0):
        most = 128 if layer.steps >= 40 else 96 if layer.steps >= 20 else 32 * (layer.steps >= 10)
        return batch <= most and (batch == 8 or (batch % 16 == 0 and batch not in (80, 112)))
    if major < 8 or minor == 6 or target.card.multiprocessors < 98 or layer.mode > LSTM:
        return False
    is_quick = layer.mode == LSTM or batch < 96 or layer.hidden_size < 896
    return batch % 8 == 0 and batch <= 128 and is_quick


@functools.lru_cache(256)
def spaces(target: Target, layer: Recurrent) -> tuple[Spaces, str]:
    """If cuDNN gives no answer, they are empty, and the text says why."""
    try:
        return cudnn_library.library(target).spaces(layer), ""
    except UnavailableError as error:
        return Spaces(0, 0), str(error)


class _Notes(NamedTuple):
    """A workspace that allocates nothing. It notes the caveats of each forward call."""

    target: Target
    layer: Recurrent

    def allocate(self) -> None:
        if reason := spaces(*self)[1]:
            cudnn_library.note_unanswered(reason, "recurrent call")
            return
        cudnn_library.note_version(self.target)
        if is_persistent(*self):
            caveat(
                "A small recurrent layer gets the workspace of cuDNN's standard algorithm, since "
                "that of its persistent one is told only on a GPU. The peak may be higher or lower"
            )


def _steps_first(tensor: Tensor | None, options: Mapping[str, Any]) -> Tensor | None:
    swapped = tensor is not None and options["batch_first"] and not options["batch_sizes"]
    return tensor.transpose(0, 1) if tensor is not None and swapped else tensor


@family.scratch("_cudnn_rnn")
def _forward(scratch: Scratch, input: Tensor, **options: Any) -> None:
    layer = describe(input, input.dtype, options)
    scratch.contiguous(_steps_first(input, options))
    scratch.alloc_results(0, 1, 2)
    scratch.alloc(spaces(scratch.target, layer)[0].workspace)
    scratch.workspace(_Notes(scratch.target, layer))
    scratch.alloc_opaque_result(3)
    if layer.dropout:
        scratch.not_counted("cuDNN's recurrent dropout, a few MiB of generators,")


@family.scratch("_cudnn_rnn_backward")
def _backward(
    scratch: Scratch,
    input: Tensor,
    output: Tensor,
    hx: Tensor,
    cx: Tensor | None,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    output_mask: list[bool],
    **options: Any,
) -> None:
    workspace = spaces(scratch.target, describe(input, input.dtype, options))[0].workspace
    for result, grad in (output, grad_output), (hx, grad_hy), (cx, grad_cy):
        if grad is None and result is not None:
            scratch.alloc(result.nbytes)  # Zeros.
    if grad_output is None:  # Those zeros have the batch first if the output has.
        grad_output = torch.empty(output.shape, dtype=output.dtype, device="meta")
    with scratch.scope():
        scratch.contiguous(_steps_first(input, options), _steps_first(grad_output, options))
        scratch.alloc_results(0)
        scratch.contiguous(grad_hy, grad_cy)
        scratch.alloc_results(1, 2)
        scratch.alloc(workspace)
    if output_mask[3]:
        scratch.contiguous(_steps_first(input, options))
        scratch.alloc_results(3)
        scratch.alloc(workspace)

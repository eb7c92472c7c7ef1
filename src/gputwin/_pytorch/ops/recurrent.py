"""cuDNN's recurrent layers."""

import warnings
from typing import Any

import torch
from torch import Tensor

from gputwin._pytorch.errors import caveat
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import recurrent_spaces, tf32
from gputwin._pytorch.ops.attention.compute import seed_number
from gputwin._pytorch.ops.recurrent_compute import Network
from gputwin._pytorch.ops.rules import Family, Operator, Target, require, timed_dtype, type_name
from gputwin._pytorch.ops.sampling.caveats import note_shifted_numbers
from gputwin._timing.kernels import Kernel, Product, Recurrence

family = Family()

_GATES = 1, 1, 4, 3  # By cuDNN's mode.
_MOST_STEPS = 65535  # For `cudnnSetRNNDataDescriptor`.
_SEED_BYTES = 8

family.widen("_cudnn_rnn", "_cudnn_rnn_backward")


@family.autocast("_cudnn_rnn")
def _autocast(operator: Operator, weight: list[Tensor], weight_buf: Any, **others: Any) -> Any:
    """As `_cudnn_rnn_cast_reflatten`, which casts to float16 whichever dtype autocast was given."""

    def cast(value: Any) -> Any:
        eligible = isinstance(value, Tensor) and value.dtype in (torch.float32, torch.bfloat16)
        return value.half() if eligible else value

    with torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCUDA)
    ):
        on_one_device = len({tensor.device for tensor in weight}) == 1
        if weight[0].dtype in (torch.float32, torch.bfloat16) and on_one_device:
            weight = _in_one_buffer([tensor.half() for tensor in weight])
        others = {name: cast(value) for name, value in others.items()}
        return operator(weight=weight, weight_buf=weight_buf, **others)


def _check_attributes(input: Tensor, weight: list[Tensor], hx: Tensor, cx: Tensor | None) -> None:
    """As `check_attributes`."""
    for kind, tensors in ("parameter", weight), ("hidden", [hx] if cx is None else [hx, cx]):
        for tensor in tensors:
            require(
                tensor.device == input.device,
                f"Input and {kind} tensors are not at the same device, found input tensor at "
                f"{input.device} and {kind} tensor at {tensor.device}",
            )
            if tensor.dtype != input.dtype:
                raise RuntimeError(
                    f"Input and {kind} tensors are not the same dtype, found input tensor with "
                    f"{type_name(input)} and {kind} tensor with {type_name(tensor)}"
                )


family.mixed_devices("_cudnn_rnn", check=_check_attributes)


@family.check("_cudnn_rnn")
def _check_call(
    input: Tensor, weight: list[Tensor], hx: Tensor, cx: Tensor | None, **options: Any
) -> None:
    _check_attributes(input, weight, hx, cx)
    layer = recurrent_spaces.describe(input, input.dtype, options)
    is_lstm = layer.mode == recurrent_spaces.LSTM
    require(is_lstm or cx is None, "rnn: illegal defined cx for non-LSTM RNN")
    require(hx.is_contiguous(), "rnn: hx is not contiguous")
    require(cx is None or cx.is_contiguous(), "rnn: cx is not contiguous")
    require(
        layer.steps <= _MOST_STEPS,
        "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a "
        "non-contiguous input.",
    )
    if cx is not None:
        size = [layer.layers * (1 + layer.bidirectional), layer.batch, layer.hidden_size]
        require(list(cx.shape) == size, f"Expected cell size {size}, got {list(cx.shape)}")


@family.check("_cudnn_rnn")
def _warn_of_scattered_weights(weight: list[Tensor]) -> None:
    if len({tensor.untyped_storage().data_ptr() for tensor in weight}) > 1:
        caveat("The copy of an RNN's scattered weights is not counted, so the peak may be too low")
        warnings.warn(
            "RNN module weights are not part of single contiguous chunk of memory. This means they "
            "need to be compacted at every call, possibly greatly increasing memory usage. To "
            "compact weights again call flatten_parameters().",
            stacklevel=3,
        )


@family.draws("_cudnn_rnn")
def _increment(train: bool, dropout: float, num_layers: int) -> int:
    """On a GPU, only the first call after seeding draws: cuDNN then keeps a state of its own."""
    return 4 if train and dropout and num_layers > 1 else 0


@family.kernel("_cudnn_rnn", rename={"x": "input", "weights": "weight"})
def _forward(
    target: Target, x: Tensor, weights: list[Tensor], hx: Tensor, cx: Tensor | None, **options: Any
) -> tuple[Tensor, ...]:
    """The reserve space begins with a number for the backward pass, which holds dropout's seed."""
    network = Network(**options)
    seed = x.new_zeros(1, dtype=torch.int64)
    if network.train and network.dropout and network.num_layers > 1:
        seed.random_(generator=native.host_generator())
        note_shifted_numbers("a recurrent layer's dropout")
    states = [hx] if cx is None else [hx, cx]
    (output, hy, *cy), number = network.forward(target, x, weights, states, seed_number(seed))
    if network.batch_first and not network.batch_sizes:  # cuDNN works with time outermost.
        output = output.transpose(0, 1).contiguous().transpose(0, 1)
    reserve = x.new_empty(0, dtype=torch.uint8)
    if network.train:
        layer = recurrent_spaces.describe(x, native.widened_from() or x.dtype, options)
        reserve.resize_(max(recurrent_spaces.spaces(target, layer)[0].reserve, _SEED_BYTES))
        reserve[:_SEED_BYTES] = seed.fill_(number).view(torch.uint8)
    return output, hy, cy[0] if cy else x.new_empty(0), reserve, x.new_empty(0)


@family.kernel("_cudnn_rnn_backward", rename={"x": "input", "weights": "weight"})
def _backward(
    target: Target,
    x: Tensor,
    weights: list[Tensor],
    hx: Tensor,
    cx: Tensor | None,
    output: Tensor,
    grad_output: Tensor | None,
    grad_hy: Tensor | None,
    grad_cy: Tensor | None,
    reserve: Tensor,
    output_mask: list[bool],
    **options: Any,
) -> tuple[Any, ...]:
    grads, network = (grad_output, grad_hy, grad_cy), Network(**options)
    require(network.train, "cudnn RNN backward can only be called in training mode")
    states = [hx] if cx is None else [hx, cx]
    number = seed_number(reserve[:_SEED_BYTES].view(torch.int64))
    grad_x, *others = network.gradients(target, x, weights, states, number, grads)
    # A later cast would give each gradient a storage of its own.
    dtype = native.widened_from() or x.dtype
    rounded = [grad.to(dtype) for grad in others[len(states) :]]
    grad_weights = _in_one_buffer(rounded) if output_mask[3] else []
    return grad_x, others[0], None if cx is None else others[1], grad_weights


def _in_one_buffer(tensors: list[Tensor]) -> list[Tensor]:
    parts = torch.cat([tensor.flatten() for tensor in tensors]).split([t.numel() for t in tensors])
    return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)]


@family.kernel(
    "_cudnn_rnn_flatten_weight",
    on_device=True,
    rename={"weights": "weight_arr", "stride": "weight_stride0"},
)
def _flatten(weights: list[Tensor], stride: int, **options: object) -> Tensor:
    """Make the weights views of one buffer. cuDNN leaves room for biases even if there are none."""
    sizes = [weight.numel() for weight in weights]
    absent = 0 if stride >= 4 else sum(2 * len(weight) for weight in weights[::stride])
    buffer = weights[0].new_zeros(sum(sizes) + absent)
    for weight, place in zip(weights, buffer[: sum(sizes)].split(sizes), strict=True):
        weight.set_(place.view_as(weight).copy_(weight))
    return buffer


# Time


def _layers_cost(
    target: Target, x: Tensor, options: dict[str, Any], backward: bool
) -> list[Kernel]:
    """The inputs of all steps are multiplied at once, and so are the weights' gradients."""
    layer = recurrent_spaces.describe(x, x.dtype, options)
    dtype = timed_dtype(x.dtype, target.flags.tf32_rnns and not tf32.is_overridden())
    gates, state = _GATES[layer.mode] * layer.hidden_size, layer.proj_size or layer.hidden_size
    rows, directions = x.shape[:-1].numel(), 1 + layer.bidirectional
    is_persistent = recurrent_spaces.is_persistent(target, layer)
    kernels: list[Kernel] = []
    for inputs in [layer.input_size, *[state * directions] * (layer.layers - 1)] if rows else ():
        sizes = (rows, inputs, gates) if backward else (rows, gates, inputs)
        steps = Recurrence(layer.steps, rows // layer.steps, state, gates, dtype, is_persistent)
        kernels += [Product(1, *sizes, dtype), steps] * directions
        if backward and options["output_mask"][3]:
            kernels.append(Product(directions, gates, inputs + state, rows, dtype))
    return kernels


@family.cost("_cudnn_rnn")
def _cost(target: Target, input: Tensor, **options: Any) -> list[Kernel]:
    return _layers_cost(target, input, options, backward=False)


@family.cost("_cudnn_rnn_backward")
def _backward_cost(target: Target, input: Tensor, **options: Any) -> list[Kernel]:
    return _layers_cost(target, input, options, backward=True)

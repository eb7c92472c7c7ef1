"""Convolutions: products whose first matrix is never built, or depthwise sums."""

import math

from gputwin._timing.costs.memory import slower, spread, streamed
from gputwin._timing.costs.products import Sizes, on_tensor_cores, sustained_rate, tiled
from gputwin._timing.kernels import Convolution, item_size
from gputwin._timing.speeds import Speeds
from gputwin._units import ceil_div, round_up


def convolution(kernel: Convolution, speeds: Speeds) -> float:
    if kernel.is_depthwise:
        return _depthwise(kernel, speeds)
    if not on_tensor_cores(kernel.dtype, speeds):
        return _without_tensor_cores(kernel, speeds)
    seconds = _on_tensor_cores(kernel, speeds)
    if kernel.channels_last:
        return seconds
    # Tensor cores need the channels last, so cuDNN transposes each tensor. A filter of one tap
    # can instead be a plain product for each image.
    images, weights = _sizes(kernel)
    transposing = speeds.constants["convolution.transposing"]
    seconds += 3 * speeds.latency + transposing * streamed(2 * (images + weights), speeds)
    if kernel.taps == kernel.groups == 1 and kernel.in_positions == kernel.out_positions:
        return min(seconds, _image_by_image(kernel, speeds))
    return seconds


def _sizes(kernel: Convolution) -> tuple[float, float]:
    """Of the input and the output together, and of the filter."""
    read = min(kernel.in_positions, kernel.out_positions * kernel.taps * 2)
    images = kernel.in_channels * read + kernel.out_channels * kernel.out_positions
    weights = kernel.out_channels * kernel.in_channels // kernel.groups * kernel.taps
    size = item_size(kernel.dtype)
    return kernel.batch * images * size, weights * size


def _as_product(kernel: Convolution, inputs: int, outputs: int) -> Sizes:
    """With so many channels in a group."""
    groups, positions = kernel.groups, kernel.batch * kernel.out_positions
    if kernel.direction == "forward":
        return groups, positions, outputs, inputs * kernel.taps
    if kernel.direction == "filter":
        return groups, outputs, inputs * kernel.taps, positions
    taps = ceil_div(kernel.taps * kernel.out_positions, kernel.in_positions)  # Strides skip some.
    return groups, kernel.batch * kernel.in_positions, inputs, outputs * taps


def _on_tensor_cores(kernel: Convolution, speeds: Speeds) -> float:
    constants, groups = speeds.constants, kernel.groups
    inputs, outputs = kernel.in_channels // groups, kernel.out_channels // groups
    moving = streamed(sum(_sizes(kernel)), speeds) * constants["convolution.traffic"]
    slowdown, padding = constants[f"convolution.{kernel.direction}"], 0.0
    if groups > 1 and inputs == outputs and inputs in (4, 8, 16, 32):  # These have special kernels.
        rate = sustained_rate(kernel.dtype, speeds)
        computing = (
            kernel.flops / rate * max(16 / inputs, 1) * constants["convolution.small_groups"]
        )
        return speeds.latency + slower(moving, slowdown * computing)
    if groups > 1:
        inputs, outputs = round_up(inputs, 32), round_up(outputs, 64)
        slowdown *= constants["convolution.groups"]
    elif inputs <= 4:  # An image's colours.
        slowdown *= constants["convolution.few_channels"]
        inputs, padding = 4, constants["convolution.padding"] * moving
    else:
        if inputs % 8 or outputs % 8:  # cuDNN copies the tensors, to pad their channels.
            padding = constants["convolution.padding"] * moving
        inputs, outputs = round_up(inputs, 8 if kernel.taps == 1 else 16), round_up(outputs, 32)
    computing = tiled(_as_product(kernel, inputs, outputs), kernel.dtype, speeds)
    return speeds.latency + slower(moving, slowdown * computing) + padding * kernel.channels_last


def _image_by_image(kernel: Convolution, speeds: Speeds) -> float:
    sizes = [kernel.out_positions, kernel.out_channels, kernel.in_channels]
    if kernel.direction != "forward":
        sizes.append(sizes.pop(0 if kernel.direction == "filter" else 1))
    row = int(kernel.out_positions * item_size(kernel.dtype)) | 16
    m, n, k = sizes
    computing = tiled((kernel.batch, m, n, k), kernel.dtype, speeds, row & -row)
    moving = streamed(sum(_sizes(kernel)), speeds)
    return speeds.latency + slower(moving, computing) * speeds.constants["convolution.by_image"]


def _without_tensor_cores(kernel: Convolution, speeds: Speeds) -> float:
    constants, groups = speeds.constants, kernel.groups
    inputs, outputs = kernel.in_channels // groups, kernel.out_channels // groups
    sizes = _as_product(kernel, inputs, round_up(outputs, 32))
    computing = tiled(sizes, kernel.dtype, speeds, may_split=kernel.direction == "filter")
    computing *= constants["convolution.float32"]
    images, weights = _sizes(kernel)
    seconds = speeds.latency + slower(streamed(images + weights, speeds), computing)
    if kernel.taps != 9 or kernel.in_positions > 2 * kernel.out_positions or not kernel.cudnn:
        return seconds
    return min(seconds, _winograd(kernel, speeds, 2), _winograd(kernel, speeds, 4))


def _winograd(kernel: Convolution, speeds: Speeds, side: int) -> float:
    """For a filter of 3 by 3, a square of outputs takes fewer products between transformed tensors.

    With squares of 2 by 2, one kernel transforms the images as it goes.
    """
    constants, groups, points = speeds.constants, kernel.groups, (side + 2) ** 2
    squares = kernel.batch * math.ceil(math.sqrt(kernel.out_positions) / side) ** 2
    inputs, outputs = kernel.in_channels // groups, kernel.out_channels // groups
    sizes = (
        (outputs, inputs, squares) if kernel.direction == "filter" else (squares, outputs, inputs)
    )
    computing = tiled((groups * points, *sizes), kernel.dtype, speeds)
    computing *= constants[f"convolution.winograd_{side}"]
    images, weights = _sizes(kernel)
    moved = weights * points / 9 * constants["convolution.winograd_weights"]
    moved += images * (constants["convolution.winograd_images"] if side == 4 else 1)
    return side * speeds.latency + streamed(moved, speeds) + computing


def _depthwise(kernel: Convolution, speeds: Speeds) -> float:
    """Each output takes some cycles, and some more for each tap."""
    constants = speeds.constants
    kind = "native" if not kernel.cudnn else "nhwc" if kernel.channels_last else "nchw"
    if kind != "native" and kernel.taps > 49:
        kind = "large"
    positions = kernel.in_positions if kernel.direction == "data" else kernel.out_positions
    cycles = constants[f"depthwise.{kind}"] + constants[f"depthwise.{kind}_tap"] * kernel.taps
    if kernel.direction != "forward":
        cycles *= constants[f"depthwise.{kernel.direction}"]
    working = spread(kernel.batch * kernel.out_channels * positions * cycles, speeds)
    return speeds.latency + slower(streamed(sum(_sizes(kernel)), speeds), working)

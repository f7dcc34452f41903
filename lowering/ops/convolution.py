"""Convolution in two and three dimensions."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.passes.convolution_folding import get_pads
from mnnjax.lowering.algorithms.convolution import convolve
from mnnjax.lowering.algorithms.formulas import add, clip
from mnnjax.lowering.algorithms.windows import Window, check_window_sizes
from mnnjax.lowering.integers import ceil_div, compute_dilated_size
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, op


def make_convolution_window(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    mode: s.PadMode,
) -> Window:
    """Return a convolution's geometry. `pads` lists the leading amounts, then the trailing ones."""
    check_window_sizes(kernel, strides, dilations)
    padding_low, outputs = [], []
    for axis, (size, k, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True)):
        pad, span = pads[axis], compute_dilated_size(k, dilation)
        if mode == s.PadMode.SAME:
            count = ceil_div(size, stride)
            total = (count - 1) * stride + span - size
            cropped = span < stride and total < 0
            pad = -(-total // 2) if cropped else total // 2  # toward zero
        else:
            added = 0 if mode == s.PadMode.VALID else pad + pads[len(sizes) + axis]
            count = (size + added - span) // stride + 1
        padding_low.append(pad)
        outputs.append(count)
    return Window(tuple(kernel), tuple(strides), tuple(dilations), tuple(padding_low), tuple(outputs))


def make_window_2d(common: s.ConvCommon, sizes: Sequence[int], kernel: Sequence[int] | None = None) -> Window:
    strides, dilations = (common.stride_y, common.stride_x), (common.dilate_y, common.dilate_x)
    kernel = kernel or (common.kernel_y, common.kernel_x)
    return make_convolution_window(sizes, kernel, strides, dilations, get_pads(common), common.pad_mode)


def clamp_same_padding(call: Call, window: Window) -> Window:
    """Clamp negative SAME padding to 0 in TensorFlow models. MNN and ONNX Runtime skip leading pixels."""
    if call.params.common.pad_mode != s.PadMode.SAME or not call.is_from_tensorflow:
        return window
    return replace(window, padding_low=tuple(jax.core.max_dim(pad, 0) for pad in window.padding_low))


def as_image(x: Tensor) -> Array:
    """Return `x` as [N, H, W, C]. MNN takes missing spatial axes to have size 1."""
    data = x.channels_last
    if data.ndim > 4:
        raise GraphError(f"expected an image of rank 4, got {x}")
    return data.reshape(*data.shape[:-1], *[1] * (4 - data.ndim), data.shape[-1])


def from_image(x: Tensor, image: Array) -> Tensor:
    """The inverse of `as_image`, for a result computed from `x`."""
    return x.from_channels_last(image.reshape(*image.shape[: x.ndim - 1], image.shape[-1]))


def check_input_channels(common: s.ConvCommon | s.Conv3DCommon, channels_per_group: int, x: Tensor) -> None:
    """Raise unless `x` has the layer's channel count. `input_count` may be per group, or 0 for unknown."""
    declared = {common.input_count, channels_per_group * max(common.group, 1)}
    channel_count = x.shape[x.channel_axis]
    if channel_count not in declared and (common.input_count or common.group <= 1):
        raise GraphError(f"expected {max(declared)} input channels, got {channel_count} in input {x}")


def move_taps_first(weight: Array, dtype: np.dtype) -> Array:
    """Return one filter per channel as [taps, channels]."""
    return weight.reshape(weight.shape[0], -1).T.astype(dtype)


def apply_activation(common: s.ConvCommon | s.Conv3DCommon, x: Array) -> Array:
    return clip(x, 0, 6 if common.relu6 else None) if common.relu or common.relu6 else x


def add_bias_and_activate(call: Call, result: Array, bias: Tensor | None = None) -> Array:
    """Return the channels-last `result` with the op's bias and activation."""
    stored = call.node.weights.get("bias")
    keeps_type = bias is None and stored and stored.size == result.shape[-1] and stored.dtype == result.dtype
    if keeps_type and call.interpreter.shapes_only and not isinstance(result, np.ndarray):
        return result  # tracing the bias and the activation would double the time of inference
    vector, common = call.optional_weight("bias") if bias is None else bias.dense, call.params.common
    if vector is not None:
        result = add(result, vector.reshape(-1)[: result.shape[-1]].reshape(*[1] * (result.ndim - 1), -1))
    return apply_activation(common, result)


@op("Convolution", "ConvolutionDepthwise", params=s.Convolution2D, batch_rule=batch_rules.first_axis)
def convolution(
    call: Call[s.Convolution2D], x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    image, common = as_image(x), call.params.common
    if weight is None:
        depth = 1 if call.node.op == "ConvolutionDepthwise" else image.shape[-1] // max(common.group, 1)
        shape = (common.output_count, depth, common.kernel_y, common.kernel_x)
        kernel = call.get_lazy_weight("weight", shape)
        check_input_channels(common, kernel.shape[1], x)
    elif common.output_count:
        kernel = weight.dense.reshape(common.output_count, -1, common.kernel_y, common.kernel_x)
    else:
        kernel = weight.dense.reshape(weight.shape + (1,) * (4 - weight.ndim))
    window = clamp_same_padding(call, make_window_2d(common, image.shape[1:3], kernel.shape[2:]))
    return from_image(x, add_bias_and_activate(call, convolve(call, image, kernel, window), bias))


@op("Convolution3D", params=s.Convolution3D, batch_rule=batch_rules.first_axis)
def convolution_3d(call: Call[s.Convolution3D], x: Tensor) -> Tensor:
    common, volume, weight = call.params.common, x.channels_last, call.get_lazy_weight("weight")
    check_input_channels(common, weight.shape[1], x)
    ones, pads = (1, 1, 1), common.pads or (0, 0, 0)
    steps = (weight.shape[2:], common.strides or ones, common.dilates or ones)
    pads = pads * 2 if len(pads) == 3 else pads
    window = clamp_same_padding(
        call, make_convolution_window(volume.shape[1:-1], *steps, pads, common.pad_mode)
    )
    return x.from_channels_last(add_bias_and_activate(call, convolve(call, volume, weight, window)))

"""Per-channel scaling and the normalization layers."""

import math
import operator

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.formulas import divide, silu
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.algorithms.reductions import normalize, reduce_sum
from mnnjax.lowering.algorithms.windows import pad_or_crop
from mnnjax.lowering.interpreter import (
    Array,
    Call,
    Tensor,
    align_operands,
    as_float,
    batch_rules,
    elementwise_op,
    namespace,
)
from mnnjax.lowering.ops.statistics import mean_and_variance
from mnnjax.lowering.ops.unary import along_channels

_UNROLLED_TAPS = 16
_AFFINE_STEPS = (("gamma", operator.mul), ("beta", operator.add))


def scale_channels(x: Tensor, scale: Array | None, bias: Array | None, declared_count: int = 0) -> Tensor:
    """`x * scale + bias`, with one value of each per channel."""
    data = x.data if scale is None else x.data * along_channels(x, scale, declared_count)
    return x.like(data if bias is None else data + along_channels(x, bias, declared_count))


@elementwise_op("Scale", params=s.Scale, batch_rule=batch_rules.any_axis)
def scale(call: Call[s.Scale], x: Tensor) -> Tensor:
    call.flops = 2 * x.size
    if call.interpreter.shapes_only and not call.node.weights:  # a weightless file
        return x
    return scale_channels(x, call.weight("scale"), call.optional_weight("bias"), call.params.channels)


def _get_normalized_axes(call: Call[s.LayerNorm], x: Tensor) -> list[int]:
    """Of a list that ends at the last axis, MNN reads only the length."""
    if s.Layout.NC4HW4 in (x.layout, call.node.layout):
        return [1]
    listed = call.params.axis or ()
    trailing = not listed or listed[-1] in (-1, x.ndim - 1)
    return [x.axis(axis) for axis in (range(-len(listed), 0) if trailing else listed)]


@elementwise_op("LayerNorm", params=s.LayerNorm, batch_rule=batch_rules.layer_norm)
def layer_norm(call: Call[s.LayerNorm], x: Tensor, residual: Tensor | None = None) -> Tensor | list[Tensor]:
    if residual is not None:
        lead, (a, b) = align_operands(x, residual)
        x = lead.like(a + b).with_layout(x.layout)
    call.flops = 7 * x.size
    params = call.params
    affine = [(combine, call.weight(name)) for name, combine in _AFFINE_STEPS if name in call.node.weights]
    if params.group > 1:
        rows = x.reshaped((x.shape[0], params.group, math.prod(x.shape[1:]) // params.group)).dense
        result = Tensor(normalize(call, rows, (2,), params.epsilon, params.rms), x.layout)
        for combine, vector in affine:
            result = result.like(combine(result.data, vector))
        result = result.reshaped(x.shape)
    else:
        axes = _get_normalized_axes(call, x)
        physical_axes = tuple(map(x.get_physical_axis, axes))
        result = x.like(normalize(call, x.data, physical_axes, params.epsilon, params.rms))
        shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
        for combine, vector in affine:
            if vector.size != math.prod(shape):
                raise GraphError(
                    f"expected {vector.size} elements on the axes {axes}, got {math.prod(shape)} in {x}"
                )
            result = x.like(combine(result.data, Tensor(vector.reshape(shape)).get_data_in_order(x.order)))
    return result if residual is None else [x, result]


def _standardize(call: Call, x: Tensor, mean: Array, variance: Array, slope: Array | None) -> Tensor:
    """`mean` and `variance` broadcast against `x.data`."""
    factor = 1 / namespace(variance).sqrt(variance + call.params.epsilon)
    return x.like((x.data - mean) * (factor if slope is None else factor * along_channels(x, slope)))


def _broadcast_per_image(x: Tensor, values: Tensor) -> Array:
    """Return a value per channel, for each image or for all, shaped to broadcast against `x.data`."""
    channels = x.shape[x.channel_axis]
    sizes = {0: values.size // channels, x.channel_axis: channels}
    return values.reshaped([sizes.get(axis, 1) for axis in range(x.ndim)]).get_data_in_order(x.order)


@elementwise_op("BatchNorm", "InstanceNorm", params=s.BatchNorm, batch_rule=batch_rules.first_axis)
def batch_norm(call: Call[s.BatchNorm], x: Tensor, *moments: Tensor) -> Tensor:
    """The statistics are inputs, or stored, or else each image's own. Old files use either op id for both."""
    call.flops = 3 * x.size
    if moments:
        mean, variance = (_broadcast_per_image(x, moment) for moment in moments)
    elif call.node.op == "BatchNorm" or "variance" in call.node.weights:
        mean, variance = (along_channels(x, call.weight(name)) for name in ("mean", "variance"))
    else:
        mean, variance = (moment.data for moment in mean_and_variance(call, x, x.spatial_axes))
    result = _standardize(call, x, mean, variance, call.optional_weight("slope"))
    return scale_channels(result, None, call.optional_weight("bias"))


@elementwise_op("GroupNorm", params=s.GroupNorm, batch_rule=batch_rules.first_axis)
def group_norm(call: Call[s.GroupNorm], x: Tensor, shift: Tensor | None = None) -> Tensor:
    """`shift`, a value per image and channel, is added first."""
    xp, groups, channels = call.xp, call.params.group, x.shape[x.channel_axis]
    if groups < 1 or channels % groups:
        raise GraphError(f"the channels of {x} don't divide into {groups} groups")
    call.flops = 7 * x.size
    x = x if shift is None else x.like(x.data + _broadcast_per_image(x, shift))

    def group_mean(data: Array) -> Array:
        totals = x.like(xp.sum(data, tuple(map(x.get_physical_axis, x.spatial_axes)), keepdims=True))
        grouped = totals.dense.reshape(x.shape[0], groups, channels // groups)
        means = divide(xp.sum(grouped, 2, keepdims=True), as_float(math.prod(x.shape[1:]) // groups))
        return _broadcast_per_image(x, Tensor(xp.broadcast_to(means, grouped.shape)))

    mean = group_mean(x.data)
    result = _standardize(call, x, mean, group_mean(xp.square(x.data - mean)), call.optional_weight("gamma"))
    result = scale_channels(result, None, call.optional_weight("beta"))
    return x.like(silu(result.data)) if call.params.swish else result


@elementwise_op("Normalize", params=s.Normalize, batch_rule=batch_rules.first_axis)
def l2_normalize(call: Call[s.Normalize], x: Tensor) -> Tensor:
    """Unit length over the channels, or over each whole image, and then a scale per channel."""
    call.flops = 4 * x.size
    axes = range(1, x.ndim) if call.params.across_spatial else [x.channel_axis]
    squares = reduce_sum(call, x.data * x.data, tuple(map(x.get_physical_axis, axes)))
    factors = call.weight("scale").reshape(-1)[: 1 if call.params.channel_shared else None]
    return _standardize(call, x, np.float32(0), squares, factors)


def _average_window(x: Array, axis: int, size: int, leading_count: int) -> Array:
    """Average `size` neighbors, `leading_count` of which precede the element, with zeros beyond the ends."""
    length = x.shape[axis]
    before, after = (jax.core.min_dim(reach, length) for reach in (leading_count, size - 1 - leading_count))
    padded = pad_or_crop(x, [(before, after) if other == axis else (0, 0) for other in range(x.ndim)])
    taps = before + 1 + after
    if namespace(x) is np or (isinstance(taps, int) and taps <= _UNROLLED_TAPS):
        return (
            sum(slice_tensor(Tensor(padded), {axis: slice(i, i + length)}).data for i in range(taps)) / size
        )
    window = [taps if other == axis else 1 for other in range(x.ndim)]
    return jax.lax.reduce_window(padded, 0.0, jax.lax.add, window, [1] * x.ndim, "VALID") / size


@elementwise_op("LRN", params=s.LRN, batch_rule=batch_rules.first_axis)
def local_response_norm(call: Call[s.LRN], x: Tensor) -> Tensor:
    """Region 0 is a run of channels; any other is a square within the channel."""
    xp, params = call.xp, call.params
    if params.local_size < 1:
        raise GraphError(f"expected a positive local_size, got {params.local_size}")
    axes = x.spatial_axes if params.region_type else [x.channel_axis]
    call.flops = (len(axes) * params.local_size + 4) * x.size
    energy = x.data * x.data
    # An even window has its extra element after the center in ONNX, and before it in MNN.
    leading_count = (params.local_size - (call.source == s.Source.ONNX)) // 2
    for axis in axes:
        energy = _average_window(energy, x.get_physical_axis(axis), params.local_size, leading_count)
    # TensorFlow's alpha multiplies the window's sum, not its mean.
    base = params.bias + params.alpha * (params.local_size if call.is_from_tensorflow else 1) * energy
    if params.beta == 0.75:  # nearly every file's value; roots are far cheaper than a power
        return x.like(x.data / (xp.sqrt(base) * xp.sqrt(xp.sqrt(base))))
    return x.like(x.data * xp.exp(-params.beta * xp.log(base)))

"""The uint8 ops of models converted from TensorFlow Lite, and TensorFlow's Dequantize."""

import math

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.frontend.int8.layers import filled_shape, per_output
from mnnjax.frontend.io.derivation import derive
from mnnjax.lowering.algorithms.convolution import convolve
from mnnjax.lowering.algorithms.formulas import round_half_away, sigmoid
from mnnjax.lowering.algorithms.quantized.arithmetic import input_sums, subtract_zero_point, to_signed
from mnnjax.lowering.algorithms.quantized.fixed_point import requantize, rescale
from mnnjax.lowering.algorithms.reductions import softmax
from mnnjax.lowering.interpreter import (
    Array,
    Call,
    Tensor,
    batch_rules,
    elementwise_op,
    movement_op,
    namespace,
    op,
)
from mnnjax.lowering.ops.binary import broadcast_operands
from mnnjax.lowering.ops.convolution import (
    as_image,
    check_input_channels,
    clamp_same_padding,
    from_image,
    make_window_2d,
)
from mnnjax.lowering.ops.joining import concatenate
from mnnjax.lowering.ops.pooling import count_window_elements, make_pooling_window, max_pool, sum_windows
from mnnjax.lowering.ops.reshaping import reshape

_ADD_HEADROOM = 1 << 20  # the operands of a sum are scaled up by this before they are brought to one scale
_PROBABILITY = s.Affine(scale=1 / 256)
_ACTIVATION_BOUNDS = {
    s.Activation.NONE: (-math.inf, math.inf),
    s.Activation.RELU: (0, math.inf),
    s.Activation.RELU1: (-1, 1),
    s.Activation.RELU6: (0, 6),
}


def _check_uint8(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.dtype != np.uint8:
            raise GraphError(f"expected uint8, got {tensor}")


def _validate_affine(affine: s.Affine) -> s.Affine:
    if not (0 < affine.scale < math.inf and 0 <= affine.zero_point <= 255):
        raise GraphError(f"expected a positive scale and a zero point from 0 to 255, got {affine}")
    return affine


def _subtract_zero_point(x: Array, affine: s.Affine) -> Array:
    return to_signed(x).astype(np.int32) - (affine.zero_point - 128)


def _dequantize(x: Array, affine: s.Affine) -> Array:
    return (x.astype(np.int32) - affine.zero_point).astype(np.float32) * np.float32(affine.scale)


def _quantize(x: Array, affine: s.Affine) -> Array:
    steps = round_half_away(x / np.float32(_validate_affine(affine).scale))
    return namespace(x).clip(steps + affine.zero_point, 0, 255).astype(np.uint8)


def _activation_range(activation: s.Activation, output: s.Affine) -> list[int]:
    if activation not in _ACTIVATION_BOUNDS:
        raise UnsupportedError(f"no engine fuses {activation} into a quantized op")
    with np.errstate(all="ignore"):
        return _quantize(np.array(_ACTIVATION_BOUNDS[activation], np.float32), output).tolist()


@op(
    "TfQuantizedConv2D", "QuantizedDepthwiseConv2D", params=s.QuantizedConv, batch_rule=batch_rules.first_axis
)
def quantized_conv(call: Call[s.QuantizedConv], x: Tensor) -> Tensor:
    _check_uint8(x)
    params = call.params
    source, filters, target = map(
        _validate_affine, (params.input_affine, params.weight_affine, params.output_affine)
    )
    if params.weight is None:
        raise FormatError("its weights are missing from the file")
    outputs, per_group, height, width = shape = filled_shape(params.weight.size, params.common)
    image, zero = to_signed(as_image(x)), source.zero_point - 128
    if call.node.op == "TfQuantizedConv2D":
        check_input_channels(params.common, per_group, x)
    window = clamp_same_padding(call, make_window_2d(params.common, image.shape[1:3]))

    weight_zero = filters.zero_point - 128
    if weight_zero and call.get_kernels(image):  # kernels also take int16 weights; XLA multiplies them slowly
        values, weight_zero = derive(subtract_zero_point, params.weight, filters.zero_point), 0
    else:
        values = derive(to_signed, params.weight)
    weight = values.reshape(height, width, per_group, outputs).transpose(3, 2, 0, 1)
    offset = -zero * weight.sum((1, 2, 3), np.int32)
    if params.bias is not None and params.bias.size:
        offset += per_output(params.bias, outputs, "biases")
    sums = convolve(call, image, weight, window, zero).astype(np.int32) + offset
    if weight_zero:
        sums = sums - weight_zero * input_sums(image, zero, shape, window)
    multiplier = float(np.float32(source.scale * filters.scale)) / target.scale
    bounds = _activation_range(params.activation, target)
    return from_image(x, requantize(sums, multiplier, target.zero_point, *bounds))


@elementwise_op("QuantizedAdd", params=s.QuantizedAdd, batch_rule=batch_rules.broadcast)
def quantized_add(call: Call[s.QuantizedAdd], a: Tensor, b: Tensor) -> Tensor:
    _check_uint8(a, b)
    first, second, target = map(_validate_affine, (call.params.first, call.params.second, call.params.output))
    common_scale = 2 * max(first.scale, second.scale)
    if a.ndim == b.ndim == 4 and {a.layout, b.layout} == {s.Layout.NHWC, s.Layout.NC4HW4}:
        b = a.from_channels_last(b.channels_last)  # the converter can leave one operand unconverted
    lead, operands = broadcast_operands(a, b)
    left, right = (
        rescale(_subtract_zero_point(x, affine) * _ADD_HEADROOM, affine.scale / common_scale)
        for x, affine in zip(operands, (first, second), strict=True)
    )
    multiplier = common_scale / (_ADD_HEADROOM * target.scale)
    bounds = _activation_range(call.params.activation, target)
    return lead.like(requantize(left + right, multiplier, target.zero_point, *bounds))


@op("QuantizedAvgPool", "QuantizedMaxPool", params=s.QuantizedPool, batch_rule=batch_rules.first_axis)
def quantized_pool(call: Call[s.QuantizedPool], x: Tensor) -> Tensor:
    _check_uint8(x)
    params, image = call.params, as_image(x)
    sizes, kernel = image.shape[1:3], (params.kernel_y, params.kernel_x)
    pads = (params.pad_y, params.pad_x) * 2 if params.pad_mode == s.PadMode.CAFFE else (0, 0, 0, 0)
    window = make_pooling_window(sizes, kernel, (params.stride_y, params.stride_x), pads, params.pad_mode)
    if call.node.op == "QuantizedMaxPool":
        result = max_pool(call, image, window)
    else:
        counts = count_window_elements(window, sizes)
        result = (sum_windows(call, image.astype(np.int32), window) + counts // 2) // counts
    call.flops = result.size * math.prod(kernel)
    if params.output_max:  # only TensorFlow Lite models have a range
        result = call.xp.clip(result.astype(np.int32), params.output_min, params.output_max)
    return from_image(x, result.astype(np.uint8))


@elementwise_op("QuantizedLogistic", params=s.QuantizedLogistic, batch_rule=batch_rules.any_axis)
def quantized_logistic(call: Call[s.QuantizedLogistic], x: Tensor) -> Tensor:
    _check_uint8(x)
    target = call.params.output if call.params.output.scale else _PROBABILITY
    return x.like(_quantize(sigmoid(_dequantize(x.data, _validate_affine(call.params.input))), target))


@elementwise_op("QuantizedSoftmax", params=s.QuantizedSoftmax)
def quantized_softmax(call: Call[s.QuantizedSoftmax], x: Tensor) -> Tensor:
    _check_uint8(x)
    logits = _dequantize(x.data, s.Affine(scale=call.params.beta * call.params.input_scale))
    return x.like(_quantize(softmax(call, logits, x.get_physical_axis(-1)), _PROBABILITY))


@movement_op("QuantizedConcat", params=s.QuantizedConcat, batch_rule=batch_rules.concat)
def quantized_concat(call: Call[s.QuantizedConcat], first: Tensor, *others: Tensor) -> Tensor:
    params, parts = call.params, [first, *others]
    scales, zeros, target = params.input_scales or (), params.input_zero_points or (), params.output
    if not scales or not target.scale:
        return concatenate(parts, params.axis)
    if not len(scales) == len(zeros) == len(parts):
        raise GraphError(f"expected {len(parts)} scales and zero points, got {len(scales)} and {len(zeros)}")
    _check_uint8(*parts)
    for index, (part, scale, zero) in enumerate(zip(parts, scales, zeros, strict=True)):
        if (scale, zero) != (target.scale, target.zero_point):
            parts[index] = part.like(
                _quantize(_dequantize(part.data, s.Affine(scale=scale, zero_point=zero)), target)
            )
    joined = concatenate(parts, params.axis)
    return joined.like(call.xp.clip(joined.data, *_activation_range(params.activation, target)))


@movement_op("QuantizedReshape", params=s.QuantizedReshape, batch_rule=batch_rules.reshape)
def quantized_reshape(call: Call[s.QuantizedReshape], x: Tensor, shape: Tensor | None = None) -> Tensor:
    params = s.Reshape(dims=call.params.dims, layout=s.Layout.NCHW if shape is None else s.Layout.NHWC)
    return reshape(call.as_op("Reshape", params, {}), x, shape)


@elementwise_op("Dequantize", params=s.Dequantize, batch_rule=batch_rules.any_axis)
def dequantize(
    call: Call[s.Dequantize], x: Tensor, minimum: Tensor | None = None, maximum: Tensor | None = None
) -> Tensor:
    params, xp = call.params, call.xp
    if x.dtype.kind == "f":
        raise GraphError(f"expected integers, got {x}")
    if params.model_format == s.ModelFormat.TFLITE:
        if params.input is None:
            raise FormatError("its scale is missing from the file")
        return x.like(_dequantize(x.data, params.input))
    if minimum is None or maximum is None:
        raise GraphError(f"expected 3 inputs, with the range's bounds, got {len(call.node.inputs)}")
    low, high = (bound.first for bound in (minimum, maximum))
    lowest, highest = float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max)
    values = x.data.astype(np.float32)
    if params.mode == s.RangeMode.SCALED:
        return x.like(values * (xp.maximum(low / lowest, high / highest) if lowest else high / highest))
    step = (high - low) / (highest - lowest)
    if params.mode == s.RangeMode.MIN_FIRST:
        low = xp.where(high == low, low, round_half_away(low / step) * step)
    return x.like((values - lowest) * step + low)

"""The int8 ops, which `frontend.int8` also inserts for tensors that have quantization info."""

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError, GraphError, UnsupportedError
from mnnjax.frontend.int8.layers import Int8Layer, int8_layer, kernel_shape
from mnnjax.lowering.algorithms.convolution import convolve
from mnnjax.lowering.algorithms.formulas import round_half_away
from mnnjax.lowering.algorithms.quantized.arithmetic import input_sums, round_to_int8, to_signed
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, elementwise_op, op
from mnnjax.lowering.ops.binary import broadcast_operands
from mnnjax.lowering.ops.convolution import (
    apply_activation,
    as_image,
    check_input_channels,
    clamp_same_padding,
    from_image,
    make_window_2d,
)
from mnnjax.lowering.ops.unary import along_channels


def _to_int8(x: Tensor) -> Tensor:
    """The converter expects uint8 values to be read as int8 values 128 lower."""
    if x.dtype not in (np.int8, np.uint8):
        raise GraphError(f"expected int8 or uint8, got {x}")
    return x if x.dtype == np.int8 else x.like(to_signed(x.data))


def _per_channel(x: Tensor, vector: np.ndarray) -> Array:
    uniform = vector.size and (vector == vector[0]).all()
    return along_channels(x, vector[:1] if uniform else vector)


def _scale_and_zero(x: Tensor, table: s.Int8Params) -> tuple[Array, Array]:
    if table.tensor_scale is None:
        raise FormatError("its scale is missing from the file")
    zeros = np.float32([table.zero_point]) if table.float_zeros is None else table.float_zeros
    return _per_channel(x, table.tensor_scale), _per_channel(x, zeros)


def _dequantize(x: Tensor, table: s.Int8Params) -> Tensor:
    scale, zero = _scale_and_zero(x, table)
    return x.like((_to_int8(x).data.astype(np.float32) - zero) * scale)


def _quantize(x: Tensor, table: s.Int8Params, low: int) -> Tensor:
    scale, zero = _scale_and_zero(x, table)
    return x.like(round_to_int8(x.data.astype(np.float32) * scale + zero, low, table.clamp_max))


@elementwise_op("FloatToInt8", params=s.Int8Params, batch_rule=batch_rules.any_axis)
def float_to_int8(call: Call[s.Int8Params], x: Tensor) -> Tensor:
    return _quantize(x, call.params, call.params.clamp_min)


@elementwise_op("Int8ToFloat", params=s.Int8Params, batch_rule=batch_rules.any_axis)
def int8_to_float(call: Call[s.Int8Params], x: Tensor) -> Tensor:
    return _dequantize(x, call.params)


@elementwise_op("EltwiseInt8", params=s.EltwiseInt8, batch_rule=batch_rules.broadcast)
def eltwise_int8(call: Call[s.EltwiseInt8], a: Tensor, b: Tensor) -> Tensor:
    """Always a sum: MNN's quantizer wrote no operation, so the field holds its default."""
    params = call.params
    if params.operation not in (s.Fold.PROD, s.Fold.SUM):
        raise UnsupportedError(
            f"MNN adds the inputs whatever the operation, so {params.operation} is ambiguous"
        )
    lead, (first, second) = broadcast_operands(_dequantize(a, params.first), _dequantize(b, params.second))
    return _quantize(lead.like(first + second), params.output, -127)


@op("DynamicQuant")
def dynamic_quant(call: Call, x: Tensor) -> list[Array]:
    """int8 values, their scale and their zero point, for the tensor's own range."""
    xp, data = call.xp, x.data.astype(np.float32)
    low, high = xp.min(data), xp.max(data)
    span = xp.where(high > low, high - low, xp.where(low == 0, np.float32(1), abs(low)))
    zero = round_half_away(-(low * 255) / span) - 128
    return [x.like(round_to_int8(data * (255 / span) + zero)), (span / 255).reshape(1), zero.reshape(1)]


def _load_layer(call: Call[s.Convolution2D]) -> Int8Layer:
    if call.interpreter.shapes_only and call.xp is not np:
        return Int8Layer(np.broadcast_to(np.int8(0), kernel_shape(call.params)), np.ones((), np.float32))
    with np.errstate(all="ignore"):
        return int8_layer(call.node)


@op("ConvInt8", "DepthwiseConvInt8", params=s.Convolution2D, batch_rule=batch_rules.first_axis)
def conv_int8(call: Call[s.Convolution2D], x: Tensor) -> Tensor:
    common, table = call.params.common, call.params.int8 or s.Int8Params()
    image, layer = as_image(_to_int8(x)), _load_layer(call)
    if call.node.op == "ConvInt8":
        check_input_channels(common, layer.weight.shape[1], x)
    elif image.shape[-1] not in (common.output_count, common.input_count):
        raise GraphError(f"expected {common.output_count} input channels, got {image.shape[-1]} in input {x}")
    window = clamp_same_padding(call, make_window_2d(common, image.shape[1:3]))
    result = convolve(call, image.astype(layer.weight.dtype), layer.weight, window, table.zero_point)
    if layer.offset is not None:
        # The float32 sum of two exact integers rounds as their int32 sum would, and needs no conversion.
        is_exact = result.dtype == np.float32 and abs(layer.offset.astype(np.float64)).max() <= 1 << 24
        dtype = np.float32 if is_exact else layer.offset.dtype
        result = result.astype(dtype) + layer.offset.astype(dtype)
    result = result.astype(np.float32) * layer.scale
    if layer.sum_scale is not None:
        sums = input_sums(image, table.zero_point, layer.weight.shape, window)
        result = result + sums.astype(np.float32) * layer.sum_scale
    if layer.shift is not None:
        result = result + layer.shift

    if table.output_dtype == s.DataType.FLOAT:
        return from_image(x, apply_activation(common, result))
    low = table.output_zero_point if common.relu or common.relu6 else table.clamp_min
    return from_image(x, round_to_int8(result, low, table.clamp_max))

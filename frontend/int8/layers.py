"""Brings the generations of MNN's int8 convolution tables to one formula."""

import math
from typing import NamedTuple

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import FormatError
from mnnjax.frontend.format import encodings
from mnnjax.frontend.graph import Node

_SMALLEST_DEPTHWISE_SCALE = np.float32(1e-6)


class Int8Layer(NamedTuple):
    """`(conv(x, weight) + offset) * scale + sum(x - zero) * sum_scale + shift`, per output channel."""

    weight: np.ndarray
    scale: np.ndarray
    offset: np.ndarray | None = None
    shift: np.ndarray | None = None
    sum_scale: np.ndarray | None = None


def packed_integers(params: s.Convolution2D) -> s.PackedWeights | None:
    packed = params.packed
    return packed if packed and packed.buffer is not None and encodings.is_integer(packed) else None


def kernel_shape(params: s.Convolution2D) -> tuple[int, ...]:
    """[out, in / groups, height, width], read without decoding."""
    if packed := packed_integers(params):
        return filled_shape(encodings.read_weight_header(packed)[0], params.common)
    if params.int8 is None or params.int8.weight is None:
        raise FormatError("its int8 weights are missing from the file")
    return filled_shape(params.int8.weight.size, params.common)


def filled_shape(size: int, common: s.ConvCommon) -> tuple[int, ...]:
    fixed = (common.output_count, common.kernel_y, common.kernel_x)
    if min(size, *fixed) <= 0 or size % math.prod(fixed):
        raise FormatError(f"{size} weights don't fill {fixed[0]} kernels of {fixed[1]} by {fixed[2]}")
    return (fixed[0], size // math.prod(fixed), *fixed[1:])


def per_output(vector: np.ndarray | None, outputs: int, what: str) -> np.ndarray:
    if vector is None or vector.size < outputs:
        raise FormatError(f"expected {outputs} {what}, got {0 if vector is None else vector.size}")
    return vector[:outputs]


def int8_layer(node: Node) -> Int8Layer:
    shape, table = kernel_shape(node.params), node.params.int8 or s.Int8Params()
    values, scale, base = _weights(node.params, shape[0])
    if table.bias is not None and table.scale is not None:  # the old form: every scale and zero is fused
        offset, scale = (
            per_output(table.bias, shape[0], "biases"),
            per_output(table.scale, shape[0], "scales"),
        )
        return Int8Layer(values.reshape(shape), scale, offset)

    packed, to_float = node.params.packed or s.PackedWeights(), table.output_dtype == s.DataType.FLOAT
    scale_in, scale_out = np.float32(packed.scale_in), np.float32(1 if to_float else packed.scale_out)
    if not scale_in or not scale_out:
        raise FormatError("the scale of its input or output is missing from the file")
    bias = np.zeros(shape[0], np.float32) if node.params.bias is None else node.params.bias
    bias, ratio = per_output(bias, shape[0], "biases"), scale_in / scale_out
    zero_in, zero_out = table.zero_point, np.float32(0 if to_float else table.output_zero_point)

    if len(scale) != shape[0]:  # blocks of one filter have their own scales, so their sums don't add up
        values, scale, base = values * scale[:, None] + base[:, None], *np.float32([[1], [0]])
    weight, totals = values.reshape(shape), values.reshape(shape[0], -1).sum(1)
    if node.op == "DepthwiseConvInt8" and values.dtype == np.int8 and not base.any() and not to_float:
        # MNN truncates the bias and the zero point to whole units of the sum.
        scale = np.where(np.abs(scale) < _SMALLEST_DEPTHWISE_SCALE, _SMALLEST_DEPTHWISE_SCALE, scale)
        offset = np.trunc(bias / (scale_in * scale)) - totals * zero_in + np.trunc(zero_out / (scale * ratio))
        return Int8Layer(weight, scale * ratio, offset.astype(np.float32))
    shift = (bias - totals * scale * zero_in * scale_in) / scale_out + zero_out
    return Int8Layer(
        weight, scale * ratio, None, shift.astype(np.float32), base * ratio if base.any() else None
    )


def _weights(params: s.Convolution2D, outputs: int) -> encodings.IntegerWeights:
    if integers := packed_integers(params):
        return encodings.decode_integers(integers)
    packed, table = params.packed, params.int8
    assert table is not None and table.weight is not None
    scale = table.scale if packed is None or table.bias is not None else packed.alpha
    if packed is None and table.bias is None:
        raise FormatError("expected an int32 bias or the scales of its input and output, got neither")
    scale = per_output(scale, outputs, "scales")
    return encodings.IntegerWeights(table.weight.reshape(outputs, -1), scale, np.zeros_like(scale))

"""The uint8 ops, the fixed-point arithmetic and the fully connected layer, against Python's integers."""

import math
from fractions import Fraction
from itertools import product

import jax
import numpy as np
import pytest
from oracle import assert_close, assert_matches_mnn, assert_outputs, noise
from single_op import Input, SingleOp

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s
from mnnjax.lowering.algorithms.quantized.fixed_point import rescale, split_multiplier
from mnnjax.lowering.fully_connected import fully_connected
from mnnjax.lowering.kernels.target import find_host_targets

SHAPE = (2, 7, 6, 4)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def bytes_of(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(0, 256, shape).astype(np.uint8)


def affine(scale, zero_point):
    return s.Affine(scale=float(np.float32(scale)), zero_point=zero_point)


def half_away(x):
    return int(math.copysign(math.floor(abs(x) + Fraction(1, 2)), x))


def rescaled(values, multiplier):
    """The two roundings, on numbers of any size."""
    fraction, exponent = math.frexp(multiplier)
    mantissa = half_away(Fraction(fraction) * 2**31)
    if mantissa == 2**31:
        mantissa, exponent = 2**30, exponent + 1

    def one(value):
        product = min(max(int(value) << max(exponent, 0), LOWEST), HIGHEST) * mantissa
        high = math.trunc(Fraction(product + (2**30 if product >= 0 else 1 - 2**30), 2**31))
        return half_away(Fraction(high, 2 ** max(-exponent, 0)))

    return np.vectorize(one, [np.int64])(values)


def single_op(op, params, *feeds, layout="NHWC"):
    case = SingleOp(op, *(Input(feed, layout) for feed in feeds), params=params)
    return case.graph, case.feeds


def windows(x, kernel, strides, pads, dilation=1):
    """[N, rows, columns, C, kernel rows, kernel columns], with NaN in the padding."""
    padded = np.pad(x.astype(float), [(0, 0), *pads, (0, 0)], constant_values=np.nan)
    views = np.lib.stride_tricks.sliding_window_view(padded, [(k - 1) * dilation + 1 for k in kernel], (1, 2))
    return views[:, :: strides[0], :: strides[1], :, ::dilation, ::dilation]


EDGES = [sign * (2**bit + step) for sign in (1, -1) for bit in range(32) for step in (-1, 0, 1)]
VALUES = np.int32(
    [*np.clip(EDGES, LOWEST, HIGHEST), *range(-40, 40), *(noise(200) * 2.0 ** (np.arange(200) % 29))]
)


@pytest.mark.parametrize(
    "multiplier",
    [
        0,
        1e-30,
        2**-32,
        2**-31,
        3e-10,
        0.00137,
        0.125,
        0.3,
        0.5,
        1 - 2**-31,
        1 - 2**-33,
        1,
        1.5,
        777.7,
        2**31,
        1e30,
    ],
)
def test_rescaling_is_exact(multiplier):
    expected = rescaled(VALUES, multiplier)
    np.testing.assert_array_equal(rescale(VALUES, multiplier), expected)
    np.testing.assert_array_equal(jax.jit(rescale, static_argnums=1)(VALUES, multiplier), expected)


def test_two_roundings_differ_from_one():
    assert split_multiplier(0.2) == (1717986918, -2)
    assert rescale(np.int32([2]), 0.2) == 1  # 2 * 0.8 rounds to 2, and 2 / 4 to 1


@pytest.mark.parametrize(
    ("source", "filters", "target", "spread"),
    [
        ((0.02, 120), (0.003, 141), (0.1, 99), 256),
        ((1 / 255, 0), (0.01, 255), (0.3, 255), 256),
        ((0.5, 1), (0.9, 1), (0.13, 128), 3),
    ],
)
def test_fully_connected_in_uint8(source, filters, target, spread):
    x, weight = (np.uint8(bytes_of(*shape).astype(int) % spread) for shape in [(5, 3, 2, 4), (9, 24)])
    bias = np.int32(noise(9) * spread * 4)
    sums = (x.reshape(5, 24).astype(int) - source[1]) @ (weight.astype(int) - filters[1]).T + bias
    multiplier = np.float32(source[0]) * np.float32(filters[0]) / np.float32(target[0])
    expected = (rescaled(sums, float(multiplier)) + target[1]).clip(0, 255)
    assert len(np.unique(expected)) > 15

    def layer(x):
        pairs = {"input_quantization": source, "weight_quantization": filters, "output_quantization": target}
        return fully_connected(x, weight, bias, **pairs)

    for result in (layer(x), jax.jit(layer)(x)):
        assert result.dtype == np.uint8
        assert_close(result, np.uint8(expected))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 2**-11)])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_fully_connected_in_floats(dtype, tolerance, batch):
    x, weight, bias = (noise(*shape).astype(dtype) for shape in [(*batch, 3000), (4, 3000), (4,)])
    result = fully_connected(x, weight, bias)
    assert result.dtype == dtype
    assert_close(np.float64(result), np.float64(x) @ np.float64(weight).T + bias, tolerance)


PAIRS = dict.fromkeys(("input_quantization", "weight_quantization", "output_quantization"), (1, 0))


@pytest.mark.parametrize(
    ("operands", "options", "cause"),
    [
        ((noise(2, 5), noise(3, 4)), {}, "don't flatten to 4"),
        ((noise(4), bytes_of(3, 4)), {}, "must both be"),
        ((noise(4), noise(3, 4), noise(4)), {}, "must be 3 numbers"),
        ((noise(4), noise(3, 4)), PAIRS, "floats take none"),
        ((bytes_of(4), bytes_of(3, 4)), {}, "needs all three"),
        ((bytes_of(4), bytes_of(3, 4), noise(3)), PAIRS, "must be 3 integers"),
        ((bytes_of(4), bytes_of(3, 4)), PAIRS | {"output_quantization": (0, 0)}, "must be positive"),
    ],
)
def test_fully_connected_rejects(operands, options, cause):
    with pytest.raises(mnnjax.InputError, match=cause):
        fully_connected(*operands, **options)


@pytest.mark.parametrize(
    ("depthwise", "outputs", "stride", "dilation", "mode", "pads", "activation", "bounds"),
    [
        (False, 5, 1, 1, "SAME", [(1, 1), (0, 1)], "NONE", (0, 255)),
        (False, 3, 2, 1, "VALID", [(0, 0), (0, 0)], "RELU", (100, 255)),
        (False, 3, 1, 2, "SAME", [(2, 2), (1, 1)], "RELU1", (80, 120)),
        (True, 4, 2, 1, "SAME", [(1, 1), (0, 0)], "RELU6", (100, 220)),
        (True, 8, 1, 2, "VALID", [(0, 0), (0, 0)], "NONE", (0, 255)),
    ],
)
def test_convolution(depthwise, outputs, stride, dilation, mode, pads, activation, bounds):
    x, weight = bytes_of(*SHAPE), bytes_of(3, 2, 1 if depthwise else 4, outputs)
    weight.flat[0] = 0
    bias, source, filters, target = (
        np.int32(noise(outputs) * 999),
        affine(0.02, 120),
        affine(0.005, 140),
        affine(0.05, 100),
    )
    steps = {"stride_x": stride, "stride_y": stride, "dilate_x": dilation, "dilate_y": dilation}
    params = s.QuantizedConv(
        common=s.ConvCommon(kernel_y=3, kernel_x=2, output_count=outputs, pad_mode=mode, **steps),
        weight=weight.ravel(),
        bias=bias,
        activation=activation,
        input_affine=source,
        weight_affine=filters,
        output_affine=target,
    )
    patches = np.nan_to_num(windows(x, (3, 2), (stride, stride), pads, dilation) - 120)
    if depthwise:
        sums = np.einsum("nhwoij,ijo->nhwo", patches.repeat(outputs // 4, 3), weight[:, :, 0] - 140.0)
    else:
        sums = np.einsum("nhwcij,ijco->nhwo", patches, weight - 140.0)
    multiplier = float(np.float32(source.scale * filters.scale)) / target.scale
    expected = (rescaled(sums + bias, multiplier) + 100).clip(*bounds)
    op = "QuantizedDepthwiseConv2D" if depthwise else "TfQuantizedConv2D"
    assert_outputs(*single_op(op, params, x), [np.uint8(expected)])
    assert_outputs(
        *single_op(op, params, x.transpose(0, 3, 1, 2), layout="NC4HW4"),
        [np.uint8(expected.transpose(0, 3, 1, 2))],
    )


@pytest.mark.parametrize(
    ("shape", "activation", "bounds"), [(SHAPE, "NONE", (0, 255)), ((4,), "RELU6", (90, 210))]
)
def test_add(shape, activation, bounds):
    a, b = bytes_of(*SHAPE), bytes_of(*shape, seed=1)
    first, second, target = affine(0.031, 110), affine(0.017, 7), affine(0.05, 90)
    total = rescaled((a - 110.0) * 2**20, 0.5) + rescaled((b - 7.0) * 2**20, second.scale / first.scale / 2)
    expected = (rescaled(total, 2 * first.scale / 2**20 / target.scale) + 90).clip(*bounds)
    assert abs((((a - 110.0) * 0.031 + (b - 7.0) * 0.017) / 0.05 + 90).clip(*bounds) - expected).max() < 0.51
    params = s.QuantizedAdd(first=first, second=second, output=target, activation=activation)
    assert_outputs(*single_op("QuantizedAdd", params, a, b), [np.uint8(expected)])


@pytest.mark.parametrize("op", ["QuantizedAvgPool", "QuantizedMaxPool"])
@pytest.mark.parametrize(
    ("kernel", "fields", "pads"),
    [
        ((3, 3), {"pad_mode": "SAME", "output_min": 90, "output_max": 240}, [(1, 1), (0, 1)]),
        ((7, 6), {"pad_mode": "VALID", "output_max": 255}, [(0, 0), (0, 0)]),
        ((2, 3), {"pad_x": 1}, [(0, 0), (1, 1)]),
    ],
)
def test_pools(op, kernel, fields, pads):
    x = bytes_of(*SHAPE)
    params = s.QuantizedPool(kernel_y=kernel[0], kernel_x=kernel[1], stride_y=1, stride_x=2, **fields)
    pooled = (np.nanmax if "Max" in op else np.nanmean)(windows(x, kernel, (1, 2), pads), (4, 5))
    expected = np.floor(pooled + 0.5).clip(params.output_min, params.output_max or 255)
    assert_outputs(*single_op(op, params, x), [np.uint8(expected)])


def test_logistic():
    x = np.arange(256, dtype=np.uint8).reshape(4, 64)
    params = s.QuantizedLogistic(input=affine(0.07, 120), output=affine(1 / 256, 0))
    expected = np.floor(256 / (1 + np.exp(-0.07 * (x - 120.0))) + 0.5).clip(0, 255)
    assert_outputs(*single_op("QuantizedLogistic", params, x), [np.uint8(expected)])


@pytest.mark.parametrize("shape", [(3, 50), SHAPE])
def test_softmax(shape):
    x = bytes_of(*shape)
    weights = np.exp(0.5 * 0.125 * np.float64(x))
    expected = np.floor(256 * weights / weights.sum(-1, keepdims=True) + 0.5).clip(0, 255)
    assert_outputs(
        *single_op("QuantizedSoftmax", s.QuantizedSoftmax(beta=0.5, input_scale=0.125), x),
        [np.uint8(expected)],
    )


def test_concat_brings_its_inputs_to_one_scale():
    a, b = bytes_of(2, 3, 4), bytes_of(2, 3, 5)
    scales = {"input_scales": (0.07, 0.1), "input_zero_points": (30, 99), "output": affine(0.07, 30)}
    expected = np.concatenate([a, np.round((b - 99.0) / 0.7) + 30], 2).clip(30, 255)
    params = s.QuantizedConcat(axis=-1, activation="RELU", **scales)
    assert_outputs(*single_op("QuantizedConcat", params, a, b), [np.uint8(expected)])


def test_concat_reshape_and_dequantize_match_mnn():
    b = GraphBuilder()
    x = b.input("x", SHAPE, np.uint8, "NHWC")
    joined = b.op("QuantizedConcat", x, x, params=s.QuantizedConcat(axis=2))
    rows = b.op("QuantizedReshape", joined, params=s.QuantizedReshape(dims=(2, -1, 8)))
    flat = b.op("QuantizedReshape", rows, [-1, 6], params=s.QuantizedReshape())
    params = s.Dequantize(input=affine(0.3, 100), model_format="TFLITE", dtype="QUINT8")
    assert_matches_mnn(b.build(b.op("Dequantize", flat, params=params)), {"x": bytes_of(*SHAPE)})


@pytest.mark.parametrize(("mode", "dtype"), list(product(s.RangeMode, [np.uint8, np.int8, np.int32])))
def test_dequantize_from_a_range_matches_mnn(mode, dtype):
    b = GraphBuilder()
    values = b.constant(bytes_of(4, 4 * np.dtype(dtype).itemsize).view(dtype))
    params = s.Dequantize(input=s.Affine(zero_point=1), mode=mode, dtype=f"Q{np.dtype(dtype).name.upper()}")
    graph = b.build(b.op("Dequantize", values, b.input("low", (1,)), b.input("high", (1,)), params=params))
    assert_matches_mnn(graph, {"low": [-1.37], "high": [5.0]})


@pytest.mark.parametrize(
    ("op", "params", "x", "cause"),
    [
        ("QuantizedSoftmax", s.QuantizedSoftmax(), noise(2, 3), "expected uint8"),
        ("QuantizedLogistic", s.QuantizedLogistic(), bytes_of(3), "expected a positive scale"),
        ("QuantizedMaxPool", s.QuantizedPool(), bytes_of(*SHAPE), "must be positive"),
        ("Dequantize", s.Dequantize(), bytes_of(3), "expected 3 inputs"),
    ],
)
def test_bad_attributes_are_rejected(op, params, x, cause):
    graph, feeds = single_op(op, params, x)
    with pytest.raises(mnnjax.Error, match=cause):
        mnnjax.load(graph).run(feeds)


def test_kernels_compute_a_chain_of_convolutions():
    """The fixed-point rescaling is in each kernel's epilogue, and gives the bits that XLA's does."""
    builder, x = GraphBuilder(), bytes_of(1, 20, 20, 8)
    y = builder.input("x", x.shape, dtype="uint8", layout="NHWC")
    for op, group_width in (("TfQuantizedConv2D", 8), ("QuantizedDepthwiseConv2D", 1)):
        params = s.QuantizedConv(
            common=s.ConvCommon(kernel_y=3, kernel_x=3, output_count=24, pad_mode="SAME"),
            weight=bytes_of(3, 3, group_width, 24).ravel(),
            input_affine=affine(0.02, 120),
            weight_affine=affine(0.002, 131),
            output_affine=affine(0.02, 120),
        )
        y = builder.op(op, y, params=params)
    graph = builder.build(y)
    model, expected = mnnjax.load(graph), mnnjax.load(graph, kernels="xla")(x)
    assert len(np.unique(expected)) > 100
    np.testing.assert_array_equal(model(x), expected)
    if find_host_targets():
        assert sum("shift_right_arithmetic" in row["epilogue"] for row in model.explain()["forms"]) == 2

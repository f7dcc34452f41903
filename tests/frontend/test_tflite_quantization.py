"""Quantized graphs in the forms that MNN's TensorFlow Lite converter writes, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from int8_graphs import common_of, described, integers, nearest, packed_conv, pool, start
from oracle import assert_outputs, noise

import mnnjax
from mnnjax import GraphBuilder
from mnnjax import schema as s

TFLITE = {"source": "TFLITE"}
X = noise(2, 6, 4, 4)
CODES = integers(1, 2, 2, 3).view(np.uint8)
FIRST, SECOND = s.Affine(scale=1 / 32, zero_point=100), s.Affine(scale=1 / 64, zero_point=7)


def round_trip(x, scale, zero):
    return (nearest(x / scale + zero).clip(-128, 127) - zero) * scale


def dequantize(builder, x, affine):
    return builder.op("Dequantize", x, input=affine, model_format="TFLITE")


def start_uint8():
    """Return a builder and a uint8 tensor that holds the input's codes, with the scale `FIRST`."""
    builder = GraphBuilder()
    x = builder.input("x", CODES.shape, np.uint8, "NHWC")
    scales = {"input_scales": [FIRST.scale], "input_zero_points": [FIRST.zero_point]}
    return builder, builder.op("QuantizedConcat", x, output=FIRST, **scales)


@pytest.mark.parametrize("metadata", [{}, TFLITE])
def test_the_clamp_includes_a_zero_point_of_minus_128(metadata):
    builder, x = start(X.shape)
    infos = described(x=(0.25, -128), y=(0.25, -128))
    graph = builder.build(builder.binary("ADD", x, x, name="y"), described=infos, metadata=metadata)
    assert_outputs(graph, {"x": X}, [2 * round_trip(X, 0.25, -128)])


def test_a_lookup_table_yields_to_the_function():
    builder, x = start(X.shape)
    y = builder.op("UnaryOp", x, operation="TANH", table_int8=np.zeros(255, np.int8), name="y")
    graph = builder.build(y, described=described(x=(0.125, 3), y=1 / 128), metadata=TFLITE)
    assert_outputs(graph, {"x": X}, [round_trip(np.tanh(round_trip(X, 0.125, 3)), 1 / 128, 0)])


def test_logistic_in_an_int8_graph():
    builder, x = start(X.shape)
    affines = {
        "input": s.Affine(scale=0.125, zero_point=3),
        "output": s.Affine(scale=1 / 256, zero_point=-128),
    }
    graph = builder.build(builder.op("QuantizedLogistic", x, **affines), metadata=TFLITE)
    assert_outputs(graph, {"x": X}, [round_trip(1 / (1 + np.exp(-round_trip(X, 0.125, 3))), 1 / 256, -128)])


def test_a_clamp_stands_for_an_omitted_activation():
    builder, x = start(X.shape)
    y = builder.op("Eltwise", x, x, operation="SUM", name="y")
    graph = builder.build(y, described=described(x=0.125, y=(0.125, -128)), metadata=TFLITE)
    assert_outputs(graph, {"x": X}, [np.maximum(2 * round_trip(X, 0.125, 0), 0)])


def test_average_pooling_rounds_to_nearest():
    builder, x = start((1, 1, 2, 2))
    y = builder.op("Pooling", x, params=pool("AVERAGE"), name="y")
    graph = builder.build(y, described=described(x=1, y=1), metadata=TFLITE)
    assert_outputs(graph, {"x": np.float32([[[[1, 1], [1, 0]]]])}, [[[[[1]]]]])


def test_relu6_limits_a_wider_output_range():
    builder, x = start(X.shape)
    y = packed_conv(builder, x, (5, 6, 1, 1), relu6=True, name="y")
    assert mnnjax.load(builder.build(y, described=described(x=0.5, y=0.25)))(X * 20).max() == 6


def test_uint8_input_and_output_of_an_int8_graph():
    builder = GraphBuilder()
    real = builder.op("Cast", builder.input("x", CODES.shape, np.uint8), target="FLOAT", name="real")
    y = builder.op("Cast", builder.unary("NEG", real, name="negated"), target="UINT8")
    graph = builder.build(y, described=described(real=(0.5, 2), negated=(0.5, -3)), metadata=TFLITE)
    assert_outputs(graph, {"x": CODES}, [255 - CODES])


def test_quantized_reshape_with_a_reshape_table():
    builder, x = start_uint8()
    y = builder.op("QuantizedReshape", x, [4, 3], params=s.Reshape(layout=s.Layout.NHWC))
    assert_outputs(builder.build(y), {"x": CODES}, [CODES.reshape(4, 3)])


def test_float_ops_on_uint8_codes_use_their_neighbors_scales():
    builder, x = start_uint8()
    padded = builder.op("Padding", x, [0, 0, 1, 0, 0, 0, 0, 0])
    graph = builder.build(dequantize(builder, builder.op("ReLU", padded), SECOND), metadata=TFLITE)
    real = np.pad((CODES.astype(int) - 100) / 32, [(0, 0), (1, 0), (0, 0), (0, 0)])
    assert_outputs(graph, {"x": CODES}, [real.clip(0, 248 / 64)])


def build_detector(anchors):
    builder, x = start_uint8()
    deltas = builder.op("Reshape", x, [1, 3, 4])
    attributes = {"max_detections": 2, "max_classes_per_detection": 1, "class_count": 4, "iou_threshold": 0.5}
    outputs = builder.multi_op(
        "DetectionPostProcess", deltas, deltas, anchors, outputs=4, center_size_encoding=[5] * 4, **attributes
    )
    return builder.build(*outputs)


def test_detection_reads_real_values():
    graph = build_detector(np.float32([[0, 0, 1, 1], [9, 9, 1, 1], [20, 20, 1, 1]]))
    best_scores = np.sort((CODES.reshape(3, 4).max(1).astype(int) - 100) / 32)[:0:-1]
    np.testing.assert_array_equal(mnnjax.load(graph)(CODES)[2], [best_scores])


def build_dense_layer(scale, **fields):
    builder, x = start(X.shape)
    weight = integers(2, 6, 1, 1)
    table = s.Int8Params(weight=weight, bias=np.int32([0, 0]), scale=np.float32([1, scale]), **fields)
    return builder.build(builder.op("ConvInt8", x, common=common_of(weight), int8=table))


def build_single_op(op, *constants, dtype=np.float32, **keywords):
    builder = GraphBuilder()
    x = builder.input("x", X.shape, dtype, "NC4HW4")
    y = (
        packed_conv(builder, x, (5, 6, 1, 1))
        if op == "Convolution"
        else builder.op(op, x, *constants, **keywords)
    )
    return builder.build(y, described=described(**{y: 0.1}), metadata=TFLITE)


def build_uint8_activation():
    builder, x = start_uint8()
    return builder.build(builder.op("TanH", x))


@pytest.mark.parametrize(
    ("graph", "cause"),
    [
        (build_dense_layer(np.nan), "expected finite scales"),
        (
            replace(build_dense_layer(1, clamp_min=-1, clamp_max=-1), metadata=TFLITE),
            "dropped the weight scales",
        ),
        (build_single_op("Convolution", dtype=np.int8), "dropped the scale .* int8 input"),
        (build_single_op("BinaryOp", np.int8([3]), dtype=np.int8), "dropped the scale .* int8 tensor"),
        (build_single_op("PReLU", slope=[0.5]), "dropped the int8 slopes"),
        (build_uint8_activation(), "dropped the scale .* uint8 tensor"),
        (build_detector(np.ones((3, 4), np.uint8)), "DetectionPostProcess.*dropped the scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_lost_scales_are_named_at_load(graph, cause):
    with pytest.raises(mnnjax.FormatError, match=cause):
        mnnjax.load(graph)


def test_int8_convolution_checks_the_channel_count():
    builder, x = start(X.shape)
    y = packed_conv(builder, x, (4, 6, 1, 1), name="y")
    with pytest.raises(mnnjax.GraphError, match="expected 6 input channels, got 12"):
        mnnjax.load(builder.build(y, described=described(x=0.1, y=0.1)))(noise(2, 12, 4, 4))


def test_uint8_addition_of_operands_in_different_layouts():
    builder, x = start_uint8()
    packed = builder.convert(x, "NC4HW4")
    y = builder.op("QuantizedAdd", packed, x, first=FIRST, second=FIRST, output=replace(FIRST, scale=1 / 16))
    assert_outputs(builder.build(builder.convert(y, "NHWC")), {"x": CODES}, [CODES])

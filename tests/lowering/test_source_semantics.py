"""Attributes that MNN ignores, or reads otherwise than the framework that the model was converted from."""

import numpy as np
import pytest
from onnx_text import onnx_outputs, parsed
from oracle import assert_outputs, converted, noise
from single_op import SingleOp, assert_cases, parametrize_cases

import mnnjax
from mnnjax import schema as s

IMAGE = noise(1, 2, 5, 5)
RAMP = np.arange(8, dtype=np.float32).reshape(1, 1, 1, 8)
TIES = np.float32([0.5, 1.5, 2.5, -2.5])
SIGNED = np.float32([-7, 7, -7, 7]), np.float32([3, -3, -3, 3])
ONNX_GRAPHS = {
    "round": ("y = Round(x)", TIES),
    "fmod": ("y = Mod<fmod=1>(x, c)", *SIGNED),
    "mean": ("y = Mean(x, c)", *SIGNED),
    "split": ("a, b, y = Split<num_outputs=3>(x)", noise(8)),
    "default strides": ("y = MaxPool<kernel_shape=[2, 2]>(x)", IMAGE),
    "default strides 3d": ("y = AveragePool<kernel_shape=[2, 2, 2]>(x)", noise(1, 1, 3, 3, 3)),
    "ceil mode": ("y = MaxPool<kernel_shape=[1, 1], strides=[3, 3], ceil_mode=1>(x)", IMAGE),
    "cubic": ('y = Resize<mode="cubic", cubic_coeff_a=-0.5>(x, , c)', IMAGE, np.float32([1, 1, 2, 2])),
    "nearest near ties": (
        'y = Resize<mode="nearest">(x, , , c)',
        noise(1, 1, 1, 700),
        np.int64([1, 1, 1, 1001]),
    ),
    "grid ties": (
        'y = GridSample<mode="nearest">(x, c)',
        RAMP,
        np.float32([[[[-0.75, 0], [-0.5, 0], [0.25, 0]]]]),
    ),
}


@pytest.mark.parametrize("name", ONNX_GRAPHS)
def test_converted_onnx_matches_onnx(name, tmp_path):
    body, x, *constant = ONNX_GRAPHS[name]
    signature = f"(float{list(x.shape)} x) => (float[{','.join('?' * x.ndim)}] y)"
    model = parsed(f"{signature} {{ {body} }}", **dict(zip("c", constant, strict=False)))
    model.opset_import[0].version = 19
    assert_outputs(converted(model, tmp_path), {"x": x}, onnx_outputs(model, {"x": x}))


def resize_row(source, expected, **fields):
    params = s.Interp(**{"resize_type": 1, "output_height": 1, "output_width": len(expected)} | fields)
    return SingleOp.from_arrays(
        "Interp", RAMP, params=params, source=source, expected=np.float32(expected).reshape(1, 1, 1, -1)
    )


def binary_row(source, operation, operands, reference):
    params = s.BinaryOp(operation=s.Binary(operation))
    return SingleOp.from_arrays("BinaryOp", *operands, params=params, source=source, expected=reference)


def same_convolution_row(source, columns):
    common = s.ConvCommon(output_count=1, stride_x=4, pad_mode=s.PadMode.SAME)
    weights = {"weight": np.ones((1, 1, 1, 1)), "bias": [0.0]}
    params = s.Convolution2D(common=common)
    return SingleOp.from_arrays(
        "Convolution", RAMP, params=params, source=source, expected=RAMP[..., columns], **weights
    )


def lrn_row(source, size, compute_energy):
    params, x = s.LRN(local_size=size, alpha=1, beta=1), np.float32([1, 2, 3]).reshape(1, 3, 1, 1)
    return SingleOp.from_arrays(
        "LRN", x, params=params, source=source, expected=x / (1 + np.reshape(compute_energy, x.shape))
    )


def sum_row(source, axes, reference, **fields):
    return SingleOp.from_arrays(
        "Reduction", IMAGE[0], params=s.Reduction(axes=axes, **fields), source=source, expected=reference
    )


@parametrize_cases(
    SingleOp.from_arrays(
        "UnaryOp", TIES, params=s.UnaryOp(operation=s.Unary.ROUND), source="TFLITE", expected=np.rint
    ),
    binary_row(None, "DIV", SIGNED, np.divide),
    binary_row("ONNX", "DIV", SIGNED, np.divide),  # added to a converted graph by a user
    binary_row(None, "FLOORMOD", SIGNED, np.mod),
    binary_row("TORCH", "MOD", SIGNED, np.mod),
    binary_row("TENSORFLOW", "MOD", np.int32(SIGNED), np.fmod),
    resize_row("TFLITE", [1, 4, 6], coordinates=s.Coordinates.HALF_PIXELS),
    resize_row("TENSORFLOW", [1, 4, 6], half_pixel_centers=True),
    resize_row("TFLITE", [0, 2, 4, 5, 7], align_corners=True),
    resize_row("TORCH", [1.5, 5.5], resize_type=2),
    resize_row("ONNX", [0, 3], output_width=0, height_scale=1, width_scale=0.3),
    same_convolution_row("TENSORFLOW", [0, 4]),
    same_convolution_row("ONNX", [1, 5]),
    lrn_row("ONNX", 2, [5 / 2, 13 / 2, 9 / 2]),
    lrn_row("TENSORFLOW", 3, [5, 14, 13]),
    SingleOp.from_arrays("GatherV2", TIES, np.int32([-1, -4, 1]), source="ONNX", expected=TIES[[3, 0, 1]]),
    SingleOp.from_arrays("OneHot", np.int32([-1, 0]), 3, 1.0, 0.0, source="ONNX", expected=np.eye(3)[[2, 0]]),
    SingleOp.from_arrays("Where", np.int32([0, -1, 2]), source="TENSORFLOW", expected=[[1], [2]]),
    SingleOp.from_arrays(
        "ScatterNd", np.int32([[1], [1]]), TIES[:2], [3], source="TENSORFLOW", expected=[0, 2, 0]
    ),
    sum_row("CAFFE", (2, 3), lambda x: x.sum(2)),
    sum_row("CAFFE", (-2, -1, 0, 1, 2, 3), lambda x: x.sum((1, 2))),
    sum_row(None, (0,), lambda x: 3 * x.sum(0), coefficient=3),
)
def test_source_framework_decides(case):
    assert_cases(case)


def standardize(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)


@parametrize_cases(
    SingleOp.from_arrays(
        "LayerNorm",
        IMAGE,
        params=s.LayerNorm(axis=(-1,)),
        gamma=noise(5),
        expected=standardize(IMAGE) * noise(5),
    ),
    SingleOp.from_arrays(
        "LayerNorm",
        IMAGE,
        params=s.LayerNorm(axis=(-1,)),
        beta=noise(5),
        expected=standardize(IMAGE) + noise(5),
    ),
    SingleOp.from_arrays(
        "PReLU", -abs(IMAGE), params=s.PRelu(slope_count=1), slope=[0.5, 9], expected=lambda x: x / 2
    ),
    SingleOp.from_arrays(
        "Normalize",
        IMAGE,
        params=s.Normalize(channel_shared=1),
        scale=[2.0, 9.0],
        expected=lambda x: 2 * x / np.linalg.norm(x, axis=1, keepdims=True),
    ),
    SingleOp.from_arrays(
        "InnerProduct",
        IMAGE,
        params=s.InnerProduct(output_count=3, axis=-1),
        weight=noise(3, 5),
        expected=lambda x: x @ noise(3, 5).T,
    ),
    SingleOp.from_arrays(
        "StridedSlice",
        IMAGE[0],
        *([1, 2], [2, 3], [0, 1]),
        params=s.StridedSlice(from_type=1, shrink_axis_mask=1, end_mask=2),
        expected=IMAGE[0, 1, 2:],
    ),
)
def test_attribute_is_applied(case):
    assert_cases(case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            SingleOp.from_arrays("Scale", IMAGE, params=s.Scale(channels=3), scale=np.ones(3)),
            "expected 3 input channels, got 2",
        ),
        (SingleOp.from_arrays("BinaryOp", IMAGE, IMAGE, params=s.BinaryOp(activation=2)), "activation"),
        (
            SingleOp.from_arrays("Slice", noise(8), params=s.Slice(source=s.Source.TENSORFLOW), outputs=3),
            "3 equal parts",
        ),
        (
            SingleOp.from_arrays(
                "StridedSlice", IMAGE, [0], [1], params=s.StridedSlice(from_type=1, new_axis_mask=1)
            ),
            "new_axis",
        ),
        (SingleOp.from_arrays("Interp", IMAGE, params=s.Interp(resize_type=2, width_offset=0.5)), "offsets"),
        (SingleOp.from_arrays("MatMul", IMAGE, IMAGE, params=s.MatMul(bias=noise(5))), "as attributes"),
        (
            SingleOp.from_arrays("Stft", noise(1, 16), 2, noise(4), params=s.Stft(hop_length=3)),
            "hop_length=2",
        ),
        (
            SingleOp.from_arrays(
                "InnerProduct",
                IMAGE,
                params=s.InnerProduct(output_count=3, transpose=True),
                weight=noise(3, 50),
            ),
            "transpose",
        ),
    ],
    ids=str,
)
def test_contradictory_attribute_raises(case, message):
    case.assert_raises(message)


def test_each_seed_has_its_own_sequence():
    builder = mnnjax.GraphBuilder()
    seeds = [(0, 0), (1, 0), (2, 0), (0, 2), (2, 2), (-2, 0), (2, 0)]
    names = [builder.op("RandomNormal", [4], params=s.Random(seed=a, seed2=b)) for a, b in seeds]
    sequences = [tuple(values) for values in mnnjax.load(builder.build(*names)).run({}).values()]
    assert len(set(sequences)) == len(set(seeds))


PRIORS = np.float32([[0, 0, 0.2, 0.4], [0.5, 0.5, 0.9, 0.7]])
OFFSETS = np.float32([[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1]])


def detect_boxes(offsets=OFFSETS, **fields):
    """Return rows of (label, score, box) for two disjoint priors with variance 0.5, and two classes."""
    builder = mnnjax.GraphBuilder()
    priors = np.stack([PRIORS, np.full((2, 4), 0.5)]).reshape(1, 2, 8, 1)
    params = s.DetectionOutput(class_count=2, nms_threshold=0.9, keep_top_k=9, **fields)
    y = builder.op("DetectionOutput", builder.input("x", None), [0.1, 0.9, 0.4, 0.6], priors, params=params)
    return mnnjax.load(builder.build(y))(offsets.reshape(1, -1)).reshape(-1, 6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"code_type": 1}, PRIORS + OFFSETS / 2),
        ({"code_type": 1, "variance_encoded_in_target": 1}, PRIORS + OFFSETS),
        ({"code_type": 3}, PRIORS + OFFSETS / 2 * [[0.2, 0.4, 0.2, 0.4], [0.4, 0.2, 0.4, 0.2]]),
        ({"code_type": 1, "offsets": np.stack([OFFSETS, 0 * OFFSETS], 1)}, PRIORS),
    ],
    ids=["corner", "encoded variance", "corner size", "boxes per class"],
)
def test_detection_output_decodes_boxes(fields, expected):
    np.testing.assert_allclose(detect_boxes(**fields)[:, 2:], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"background_label": 1}, [[0, 0.4], [0, 0.1]]),
        ({"background_label": -1, "nms_top_k": 1}, [[1, 0.9], [0, 0.4]]),
    ],
)
def test_detection_output_selects_candidates(fields, expected):
    np.testing.assert_allclose(detect_boxes(**fields)[:, :2], expected, atol=1e-6)

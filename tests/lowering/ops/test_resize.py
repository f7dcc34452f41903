import numpy as np
import pytest
from oracle import assert_matches_mnn, converted, noise
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

FLOOR, LINEAR, CUBIC, ROUND = 1, 2, 3, 4
MODES = [
    "NOT_SET",
    "ALIGN_CORNERS",
    "HALF_PIXELS",
    "PYTORCH_HALF_PIXELS",
    "ASYMMETRIC",
    "TENSORFLOW_HALF_PIXELS",
]


def interp(*operands, op="Interp", size=(0, 0), **fields):
    sizes = dict(zip(("output_width", "output_height", "output_depth"), size[::-1], strict=False))
    return SingleOp(op, *operands, params=s.Interp(**{"resize_type": LINEAR} | sizes | fields))


def half_pixel_matrix(size, count, mode):
    """Resampling along one axis, from the definition of each kernel."""
    places = np.arange(-3, size + 3)
    d = np.abs((np.arange(count)[:, None] + 0.5) * size / count - 0.5 - places)
    cubic = np.where(d < 1, 1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d**3 - 5 * d**2 + 8 * d - 4) * (d < 2))
    return (cubic if mode == CUBIC else np.maximum(1 - d, 0)) @ np.eye(size)[places.clip(0, size - 1)]


@pytest.mark.parametrize("seed", range(12))
def test_drawn_resizes_match_mnn(seed):
    rng = np.random.default_rng(seed)
    mode, coordinates = seed % 4 + 1, MODES[seed // 2]
    shape, size = rng.integers(1, 9, 4).tolist(), rng.integers(1, 14, 2).tolist()
    layout = ("NCHW", "NC4HW4", "NHWC")[seed % 3]
    if mode == CUBIC:  # MNN is wrong left of the first pixel
        size = np.minimum(size, shape[1:3] if layout == "NHWC" else shape[2:]).tolist()
    flags = {"align_corners": seed % 2 == 1, "half_pixel_centers": seed == 0}
    x = float_input(*shape, layout=layout)
    interp(x, size=size, resize_type=mode, coordinates=coordinates, **flags).assert_outputs()


@pytest.mark.parametrize(
    "case",
    [
        interp(float_input(1, 3, 10, 22), height_scale=0.7, width_scale=13 / 22, output_width=5),
        interp(float_input(1, 3, 5, 7), np.float32([1, 1, 1.5, 0.6]), coordinates="HALF_PIXELS"),
        interp(float_input(1, 3, 5, 7), np.float32([1, 1, 1.1, 2]), resize_type=FLOOR),
        interp(float_input(2, 3, 5, 7), Input(np.int32([2, 3, 4, 9]))),
        interp(float_input(2, 5, 7, 3, layout="NHWC"), np.int32([10, 14]), resize_type=FLOOR),
        interp(float_input(2, 3, 5), np.int32([2, 3, 12]), coordinates="HALF_PIXELS"),
        interp(float_input(1, 2, 3, 4), size=(5, 7), resize_type=CUBIC, align_corners=True),
        interp(float_input(3, 5), np.int32([6, 8])),
        interp(float_input(1, 3, 2, 3, 4), np.float32([1, 1, 2, 1.5, 2]), resize_type=ROUND),
        SingleOp(
            "Resize", float_input(2, 5, 4, 6, layout="NC4HW4"), params=s.Resize(x_scale=1.5, y_scale=2.3)
        ),
    ],
    ids=str,
)
def test_shape_rules_match_mnn(case):
    case.assert_outputs()


@pytest.mark.parametrize(("mode", "layout"), [(LINEAR, "NHWC"), (CUBIC, "NC4HW4")])
def test_volumes_follow_the_kernels_definitions(mode, layout):
    x, size = noise(2, 3, 3, 4, 5), (5, 9, 3)
    matrices = [half_pixel_matrix(*pair, mode) for pair in zip(x.shape[2:], size, strict=True)]
    expected = np.einsum("ncdhw,id,jh,kw->ncijk", x, *matrices, optimize=True)
    if layout == "NHWC":
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    case = interp(
        Input(x, layout), op="Interp3D", size=size, resize_type=mode, coordinates="PYTORCH_HALF_PIXELS"
    )
    case.assert_outputs(expected)


def test_a_float_height_and_width_are_sizes():
    x = noise(1, 2, 3, 4)
    expected = half_pixel_matrix(3, 5, LINEAR) @ x @ half_pixel_matrix(4, 6, LINEAR).T
    interp(Input(x), np.float32([5, 6]), half_pixel_centers=True).assert_outputs(expected)


def test_integers_are_rounded_and_keep_their_type():
    case = interp(Input(np.uint8([[[[0, 255]]]])), size=(1, 5), align_corners=True)
    case.assert_outputs(np.uint8([[[[0, 64, 128, 191, 255]]]]))
    assert case.load()(*case.values).dtype == np.uint8


def test_infinity_and_nan_reach_only_the_results_that_read_them():
    case = interp(Input(np.float32([[[[1, np.inf, 3, np.nan, 5]]]])), size=(1, 9), align_corners=True)
    case.assert_outputs([[[[1, np.inf, np.inf, np.inf, 3, np.nan, np.nan, np.nan, 5]]]])


def test_static_models_hold_steps_and_offsets(tmp_path):
    import onnx.parser

    text = """<ir_version: 8, opset_import: ["": 13]>
    g (float[1,3,4,5] x) => (float[1,3,6,12] y) <float[4] scales = {1, 1, 1.5, 2.5}> {
        y = Resize<mode="linear">(x, , scales)
    }"""
    path = converted(onnx.parser.parse_model(text), tmp_path, "--saveStaticModel")
    assert_matches_mnn(path, {"x": noise(1, 3, 4, 5)})


@pytest.mark.parametrize(("mode", "each"), [(FLOOR, 1), (LINEAR, 4), (CUBIC, 16)])
def test_flops(mode, each):
    inferred = interp(float_input(1, 2, 3, 3), size=(5, 7), resize_type=mode).load().infer()
    assert sum(inferred.flops.values()) == 2 * 5 * 7 * each


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (interp(float_input(1, 1, 3, 3), np.int32([1, 1, 0, 4])), "can't be resized"),
        (interp(float_input(1, 1, 3, 3), np.float32([1, 1, -2, 1])), "can't be resized"),
        (interp(float_input(1, 1, 3, 3), np.int32([1, 4, 4])), "a value per axis"),
        (interp(float_input(1, 1, 3, 3), size=(1 << 30, 1)), "limit"),
        (interp(float_input(1, 1, 3, 3), size=(4, 4), resize_type=7), "resize_type from 1 to 4"),
        (interp(float_input(1, 1, 3, 3), size=(4, 4), coordinates="TENSORFLOW_CROP_AND_RESIZE"), "region"),
    ],
)
def test_rejections(case, message):
    case.assert_raises(message)

import numpy as np
import pytest
from oracle import noise
from scipy.ndimage import map_coordinates
from single_op import Input, SingleOp, float_input

from mnnjax.frontend import schema as s

IMAGE = float_input(2, 5, 9, 11, layout="NC4HW4")
REGIONS = np.float32(
    [[0, 1, 2, 19, 15], [1, -6, -5, 9, 30], [1, 7.3, 4.1, 7.9, 5.2], [0, 30, 30, 40, 44], [1, 0, 0, 11, 7]]
)
PIXELS = np.random.default_rng(0).integers(30, 226, (1, 5, 7, 4), np.uint8)  # MNN overflows on vivid colors


def grid_sample(*operands, **fields):
    return SingleOp("GridSample", *operands, params=s.GridSample(**fields))


def roi(op, *operands, **fields):
    return SingleOp(
        op, IMAGE, *operands, params=s.Roi(pooled_height=3, pooled_width=2, spatial_scale=0.5, **fields)
    )


def crop(size, **fields):
    boxes = np.float32([[0, 0, 1, 1], [0.8, 0.1, 0.2, 0.7], [-0.3, 0.4, 0.6, 1.3], [0, 0, 1, 1]])
    operands = (
        float_input(2, 7, 9, 3, layout="NHWC"),
        Input(boxes),
        Input(np.int32([1, 0, 1, 5])),
        np.int32(size),
    )
    return SingleOp("CropAndResize", *operands, params=s.CropAndResize(extrapolation_value=3, **fields))


def process(source, target, channels, size=(5, 7), **fields):
    defaults = {
        "mean": (1, 2, 3, 4),
        "normal": (0.5, 1, 2, 3),
        "transform": (1, 0, 0, 0, 1, 0, 0, 0, 1),
        "output_dtype": "UINT8",
    }
    params = s.ImageProcess(
        source_format=source, target_format=target, shape=(1, channels, *size), **defaults | fields
    )
    pixels = PIXELS[..., : 1 if source == "GRAY" else len(source)]
    return SingleOp("ImageProcess", Input(pixels, "NHWC"), params=params)


@pytest.mark.parametrize(
    "case",
    [
        grid_sample(IMAGE, float_input(2, 4, 3, 2)),
        grid_sample(IMAGE, float_input(2, 4, 3, 2), border="CLAMP", align_corners=True),
        grid_sample(IMAGE, float_input(2, 4, 3, 2), mode="NEAREST"),
        grid_sample(float_input(2, 3, 4, 5, 6, layout="NC4HW4"), float_input(2, 3, 4, 2, 3)),
        grid_sample(IMAGE, float_input(2, 9, 11, 2), np.int32([2, 5, 4, 3]), backward=True),
        crop((4, 5)),
        crop((1, 6), method="NEAREST"),
        roi("ROIPooling", Input(REGIONS)),
        roi(
            "ROIPooling",
            Input(REGIONS[[0, 2]]),
            float_input(2, 5, 3, 2, layout="NC4HW4"),
            output_gradient=True,
        ),
        roi("ROIAlign", Input(REGIONS), sampling_ratio=2),
        roi("ROIAlign", Input(REGIONS), sampling_ratio=3, pool_type="MAX"),
        roi("ROIAlign", Input(REGIONS[:, 1:]), Input(np.int32([1, 0, 0, 1, 1])), aligned=True),
        roi(
            "ROIAlign",
            Input(REGIONS[:2, 1:]),
            np.int32([1, 0]),
            float_input(2, 5, 3, 2, layout="NC4HW4"),
            output_gradient=True,
        ),
        process("RGB", "RGB", 3, output_dtype="FLOAT"),
        process("RGBA", "BGR", 3),
        process("GRAY", "BGRA", 4),
        process("BGRA", "GRAY", 1),
        process("BGR", "YCRCB", 3),
        process("RGB", "YUV", 3),
        process("RGB", "XYZ", 3),
        process("BGR", "HSV", 3),
        process("RGB", "HSV_FULL", 3),
        process("RGB", "BGR555", 2),
        process("BGR", "BGR565", 2),
        process("RGB", "BGR", 4, size=(6, 9), output_dtype="FLOAT"),
    ],
    ids=str,
)
def test_matches_mnn(case):
    case.assert_outputs()


@pytest.mark.parametrize("aligned", [False, True])
def test_grid_sample_reflects(aligned):
    image, grid = noise(4, 6), 2 * noise(5, 3, 2)
    places = [(grid[..., 1 - axis] * (n - aligned) + n - 1) / 2 for axis, n in enumerate(image.shape)]
    expected = map_coordinates(image.astype(float), places, order=1, mode="mirror" if aligned else "reflect")
    case = grid_sample(
        Input(image[None, ..., None], "NHWC"), Input(grid[None]), border="REFLECTION", align_corners=aligned
    )
    case.assert_outputs(expected[None, ..., None])


def test_image_process_applies_its_transform():
    matrix = np.float32([[0.75, 0.25, -1], [-0.25, 0.5, 1], [0, 0, 1]])
    x, y, _ = np.tensordot(matrix, [*np.indices((6, 8))[::-1], np.ones((6, 8))], 1)
    expected = np.floor(map_coordinates(PIXELS[0, ..., 0].astype(float), [y, x], order=1, cval=9) + 0.5)
    fields = {"transform": tuple(matrix.ravel()), "filter": "BILINEAR", "wrap": "ZERO", "padding_value": 9}
    process("GRAY", "GRAY", 1, (6, 8), **fields).assert_outputs(np.uint8(expected[None, ..., None]))


def test_no_regions_give_an_empty_result():
    roi("ROIAlign", Input(REGIONS[:0])).assert_outputs(np.zeros((0, 5, 3, 2)))


def test_a_huge_region_takes_a_bounded_number_of_samples():
    roi("ROIAlign", Input(np.float32([[0, 100, 100, 1e30, np.inf]]))).assert_outputs(np.zeros((1, 5, 3, 2)))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (grid_sample(IMAGE, float_input(1, 4, 3, 2)), "expected a grid"),
        (roi("ROIAlign", Input(REGIONS), sampling_ratio=1 << 20), "limit"),
        (crop((1 << 20, 1 << 20)), "limit"),
        (process("RGB", "YUV_NV21", 3), "conversion from"),
    ],
)
def test_rejections(case, message):
    case.assert_raises(message)

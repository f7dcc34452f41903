"""`prepare_image`. The command-line tests cover file formats and normalization."""

import numpy as np
import pytest
from PIL import ExifTags, Image

import mnnjax
from mnnjax import prepare_image

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
STROKE = np.uint8([[0, 255, 51]])


def create_drawing(gray):
    return Image.fromarray(np.dstack([np.full_like(STROKE, gray), STROKE]))


@pytest.mark.parametrize("image", [PIXELS, Image.fromarray(PIXELS)], ids=["array", "pillow"])
def test_images_in_memory(image):
    actual = prepare_image(image, (None, 3, 4, 6), mean=0.5, std=(1, 0.5, 0.25))
    np.testing.assert_allclose(actual[0].transpose(1, 2, 0), (PIXELS / 255 - 0.5) * [1, 2, 4], atol=1e-6)


def test_transparent_pixels_show_the_background():
    np.testing.assert_allclose(prepare_image(create_drawing(0), (1, 1, 3)), [1 - STROKE / 255], atol=1e-6)
    on_black = prepare_image(create_drawing(255), (1, 1, 3), background="black")
    np.testing.assert_allclose(on_black, [STROKE / 255], atol=1e-6)


def test_an_rgba_input_keeps_the_alpha_channel():
    np.testing.assert_array_equal(prepare_image(create_drawing(0), (4, 1, 3), white=255)[3], STROKE)


def test_16_bit_tiff_with_white_as_zero(tmp_path):
    path = tmp_path / "scan.tif"
    Image.fromarray(STROKE * np.uint16(257)).save(path, tiffinfo={ExifTags.Base.PhotometricInterpretation: 0})
    np.testing.assert_array_equal(prepare_image(path, (1, 1, 3), white=255), [255 - STROKE])


@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        (create_drawing(255), {}, "transparent background"),
        (PIXELS, {"background": "nope"}, "must be a color"),
        (PIXELS, {"resize": "fill"}, "resize must be one of"),
        (PIXELS / 255, {}, "expected an array of uint8"),
        ("missing.png", {}, "No such file"),
    ],
)
def test_invalid_arguments(image, options, message):
    with pytest.raises(mnnjax.InputError, match=message):
        prepare_image(image, (1, 3, 4, 6), **options)

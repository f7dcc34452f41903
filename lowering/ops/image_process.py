"""MNN's image preprocessing: warp, change of color space and normalization, on 8-bit pixels."""

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.lowering.algorithms.indexing.sampling import cubic_taps, interpolate, linear_taps, nearest_taps
from mnnjax.lowering.interpreter import Array, Call, Tensor, namespace, op

Format = s.PixelFormat

# Where each format holds red, green, blue and alpha.
_ORDERS = {
    Format.RGB: (0, 1, 2),
    Format.BGR: (2, 1, 0),
    Format.RGBA: (0, 1, 2, 3),
    Format.BGRA: (2, 1, 0, 3),
    Format.GRAY: (0, 0, 0),
}
_LUMA = (4899, 9617, 1868, 0)
# Fixed-point rows of (red, green, blue, offset), and their fraction bits.
_LINEAR_SPACES = {
    Format.YCRCB: ((_LUMA, (8192, -6860, -1332, 128), (-2765, -5427, 8192, 128)), 14),
    Format.YUV: ((_LUMA, (-2412, -4734, 7146, 128), (10076, -8438, -1638, 128)), 14),
    Format.XYZ: (((1689, 1465, 739, 0), (871, 2929, 296, 0), (79, 488, 3892, 0)), 12),
}
_TAPS = {
    s.Filter.NEAREST: nearest_taps,
    s.Filter.BILINEAR: linear_taps,
    s.Filter.BICUBIC: lambda positions: cubic_taps(positions, -0.5),
}


def _warp_image(call: Call[s.ImageProcess], image: Array, height: int, width: int) -> Array:
    """The transform takes a result's (x, y, 1) to its position in the image."""
    params, xp, sizes = call.params, call.xp, image.shape[1:3]
    matrix = np.array(params.transform or np.eye(3), np.float32).reshape(3, 3)
    if (matrix == np.eye(3)).all() and sizes == (height, width):
        return image.astype(np.int32)
    y, x = xp.arange(height, dtype=np.float32)[:, None], xp.arange(width, dtype=np.float32)
    across, down, depth = (row[0] * x + row[1] * y + row[2] for row in matrix)
    positions = down / depth, across / depth
    if params.wrap == s.Wrap.REPEAT:
        raise UnsupportedError("expected a wrap mode that MNN implements, got REPEAT")
    inside = [xp.clip(position, 0, size - 1) for position, size in zip(positions, sizes, strict=True)]
    batch = xp.arange(image.shape[0], dtype=np.int32)[:, None, None]
    values = interpolate(image, batch, [_TAPS[params.filter](position) for position in inside])
    pixels = xp.clip(xp.floor(values + 0.5), 0, 255).astype(np.int32)
    if params.wrap != s.Wrap.ZERO:
        return pixels
    is_inside = (inside[0] == positions[0]) & (inside[1] == positions[1])
    return xp.where(is_inside[..., None], pixels, params.padding_value % 256)


def _to_hsv(red: Array, green: Array, blue: Array, hues: int) -> list[Array]:
    xp = namespace(red)
    value = xp.maximum(xp.maximum(red, green), blue)
    spread = value - xp.minimum(xp.minimum(red, green), blue)
    saturation = (spread * (255 << 12) // xp.maximum(value, 1) + 2048) >> 12
    sector = xp.where(value == green, blue - red + 2 * spread, red - green + 4 * spread)
    unit = ((hues << 12) + 3 * spread) // xp.maximum(6 * spread, 1)
    hue = (xp.where(value == red, green - blue, sector) * unit + 2048) >> 12
    return [xp.where(hue < 0, hue + hues, hue), saturation, value]


def _convert_format(pixels: Array, source: Format, target: Format) -> list[Array]:
    """Return the channels of `pixels` in the `target` format."""
    channels = [pixels[..., index] for index in range(pixels.shape[-1])]
    if source == target and source not in (Format.YUV_NV21, Format.YUV_NV12, Format.YUV_I420):
        return channels
    if source not in _ORDERS:
        raise UnsupportedError(f"the conversion from {source} to {target} is not implemented")
    if len(channels) != max(_ORDERS[source]) + 1:
        raise GraphError(f"expected {max(_ORDERS[source]) + 1} channels for {source}, got {len(channels)}")
    red, green, blue, alpha = [*(channels[index] for index in _ORDERS[source]), channels[0] * 0 + 255][:4]
    if target == Format.GRAY:
        return [(19 * red + 38 * green + 7 * blue) >> 6]
    if target in _ORDERS:
        return [(red, green, blue, alpha)[index] for index in _ORDERS[target]]
    if target in _LINEAR_SPACES:
        rows, bits = _LINEAR_SPACES[target]
        return [
            ((r * red + g * green + b * blue + (1 << bits - 1)) >> bits) + offset for r, g, b, offset in rows
        ]
    if target in (Format.HSV, Format.HSV_FULL):
        return _to_hsv(red, green, blue, 180 if target == Format.HSV else 256)
    if target in (Format.BGR555, Format.BGR565):
        bits = 5 if target == Format.BGR555 else 6
        packed = blue >> 3 | green >> 8 - bits << 5 | red >> 3 << 5 + bits
        return [packed & 255, packed >> 8]
    raise UnsupportedError(f"the conversion from {source} to {target} is not implemented")


@op("ImageProcess", params=s.ImageProcess)
def image_process(call: Call[s.ImageProcess], x: Tensor, *drawn: Tensor) -> Tensor:
    params, xp = call.params, call.xp
    if params.draw or drawn:
        raise UnsupportedError("drawing into the input image is not implemented")
    if x.dtype != np.uint8 or x.ndim not in (3, 4) or len(params.shape or ()) != 4:
        raise GraphError(f"expected a uint8 image and a shape of rank 4, got {x} and {params.shape}")
    _, count, height, width = params.shape or ()
    image = x.dense[None] if x.ndim == 3 else x.channels_last
    call.check_size((image.shape[0], height, width, count))
    warped = _warp_image(call, image, height, width)
    channels = _convert_format(warped, params.source_format, params.target_format)
    if count not in (len(channels), 4) or len(channels) > 4:
        raise GraphError(f"expected {len(channels)} or 4 channels for {params.target_format}, got {count}")
    pixels = xp.clip(xp.stack(channels, -1), 0, 255).astype(np.uint8)
    if params.output_dtype != s.DataType.INVALID and runtime_dtype(params.output_dtype).kind == "f":
        mean = np.array((params.mean or (0,))[: len(channels)], np.float32)
        pixels = (pixels - mean) * np.array((params.normal or (1,))[: len(channels)], np.float32)
    pixels = xp.pad(pixels, [(0, 0)] * 3 + [(0, count - len(channels))])
    call.flops = 4 * pixels.size
    return x.from_channels_last(pixels)

"""A tensor's histogram and feature maps."""

import base64
import io
import math
from xml.etree.ElementTree import Element

import numpy as np
from PIL import Image

from mnnjax.runtime.workbench import formats
from mnnjax.runtime.workbench.content import Column, Table
from mnnjax.runtime.workbench.page import element, make_header

_BIN_COUNT = 12
_MAX_MAP_COUNT = 64
_MAX_MAP_SIZE = 112  # larger maps are subsampled
_DISPLAY_WIDTH = 896
_HISTOGRAM_COLUMNS = [
    Column("low", "From", formats.number),
    Column("high", "To", formats.number),
    Column("count", "Values", formats.integer, bar=True),
]


def build_histogram(name: str, array: np.ndarray) -> Table:
    """Return the counts of the finite values in equal bins, under the key `histogram:NAME`."""
    finite = array[np.isfinite(array)].astype(np.float64)
    bin_count = _BIN_COUNT if finite.size and np.ptp(finite) else 1
    counts, edges = np.histogram(finite, bin_count)
    bins = zip(edges, edges[1:], counts, strict=False)
    rows = [{"low": float(low), "high": float(high), "count": int(count)} for low, high, count in bins]
    return Table(f"histogram:{name}", f"Histogram of {name}", _HISTOGRAM_COLUMNS, rows)


def tile_feature_maps(maps: np.ndarray) -> Image.Image:
    """Return [channels, height, width] as a grid, each channel scaled to its own range. Non-finite is red."""
    step = math.ceil(max(maps.shape[1:]) / _MAX_MAP_SIZE)
    maps = np.ma.masked_invalid(maps[:_MAX_MAP_COUNT, ::step, ::step].astype(np.float64))
    shifted = maps - maps.min((1, 2), keepdims=True)
    gray = (255 * shifted / shifted.max((1, 2), keepdims=True)).filled(0)
    tiles = np.where(np.ma.getmaskarray(maps)[..., None], [255, 0, 0], gray[..., None])
    tiles = np.concatenate([tiles, np.full_like(tiles[..., :1], 255)], -1)  # opaque, unlike the gaps
    column_count = min(len(tiles), 16 if maps.shape[2] <= _DISPLAY_WIDTH // 16 else 8)
    tiles = np.pad(tiles, [(0, -len(tiles) % column_count), (0, 1), (0, 1), (0, 0)])
    rows = tiles.reshape(-1, column_count, *tiles.shape[1:]).swapaxes(1, 2)
    return Image.fromarray(rows.reshape(-1, column_count * tiles.shape[2], 4).round().astype(np.uint8))


def render_feature_maps(name: str, maps: np.ndarray) -> Element:
    file = io.BytesIO()
    tile_feature_maps(maps).save(file, "PNG")
    caption = f"{min(len(maps), _MAX_MAP_COUNT)} of {len(maps)} channels of the first image"
    return element(
        "section",
        make_header(f"Feature maps of {name}", caption),
        element(
            "img",
            src=f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
            alt=caption,
            style=f"width:min(100%,{min(_DISPLAY_WIDTH, 224 * len(maps))}px);image-rendering:pixelated",
        ),
    )

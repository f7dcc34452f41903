"""Measures the range of each activation on calibration data."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from mnnjax.frontend.errors import InputError
from mnnjax.frontend.graph import Node
from mnnjax.runtime.base_model import BaseModel
from mnnjax.runtime.progress import track_progress
from mnnjax.runtime.quantize.layers import Range, find_rounded_tensors

Batches = Sequence[Mapping[str, np.ndarray]]

METHODS = ("mse", "minmax")
_BIN_COUNT = 2048
_CLIP_FRACTIONS = np.geomspace(1, 1 / 64, 60)  # of the observed range, at each end


def calibrate(model: BaseModel, layers: Collection[Node], batches: Batches, method: str) -> dict[str, Range]:
    """Return a range that includes 0 for each tensor that is rounded if `layers` compute in int8."""
    names = find_rounded_tensors(model.graph, set(layers))
    if not names:
        raise InputError("the model has no layer that MNN computes in int8; omit calibration_data")
    ranges = dict.fromkeys(names, (0.0, 0.0))
    for name, array in _generate_tensors(model, names, batches, "Measuring ranges"):
        if not np.isfinite(array).all():
            raise InputError(f"the tensor {name!r} has NaN or infinite values on the calibration data")
        ranges[name] = float(array.min(initial=ranges[name][0])), float(array.max(initial=ranges[name][1]))
    if method == "minmax":
        return ranges
    histograms = {name: np.zeros(_BIN_COUNT) for name in names}
    for name, array in _generate_tensors(model, names, batches, "Measuring histograms"):
        histograms[name] += np.histogram(array[array != 0], _BIN_COUNT, ranges[name])[0]  # 0 is always exact
    return {name: _minimize_squared_error(histograms[name], *ranges[name]) for name in names}


def _generate_tensors(
    model: BaseModel, names: Sequence[str], batches: Batches, description: str
) -> Iterator[tuple[str, np.ndarray]]:
    for feeds in track_progress(batches, description):
        yield from model.run(feeds, names).items()


def _minimize_squared_error(counts: np.ndarray, low: float, high: float) -> Range:
    """Return the range with the least sum of clipping error and rounding error over a histogram."""
    centers = low + (np.arange(len(counts)) + 0.5) * (high - low) / len(counts)
    lows, highs = low * _CLIP_FRACTIONS[:, None], high * _CLIP_FRACTIONS[:, None]
    below, above = np.maximum(lows - centers, 0) ** 2 @ counts, np.maximum(centers - highs, 0) ** 2 @ counts
    rounding = counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
    low_index, high_index = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
    return lows[low_index].item(), highs[high_index].item()

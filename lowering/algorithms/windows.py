"""Sliding windows over the spatial axes of a channels-last array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import jax
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.indexing.slices import slice_strided
from mnnjax.lowering.integers import compute_dilated_size
from mnnjax.lowering.interpreter.sizes import at_least
from mnnjax.lowering.interpreter.tensor import Array, namespace


@dataclass(frozen=True)
class Window:
    """One entry per spatial axis in each field."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding_low: tuple[int, ...]  # leading padding; negative where leading elements are skipped
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        check_window_sizes(self.kernel, self.strides, self.dilations)
        if not all(at_least(size, 1) for size in self.outputs):
            raise GraphError(f"the input is too small for a window of {list(self.kernel)}")

    def padding(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """Return the (low, high) padding with which the windows cover each axis of `sizes` exactly."""
        axes = zip(
            sizes, self.kernel, self.strides, self.dilations, self.padding_low, self.outputs, strict=True
        )
        return [
            (pad, (out - 1) * stride + compute_dilated_size(k, d) - size - pad)
            for size, k, stride, d, pad, out in axes
        ]

    def pads(self, x: Array) -> bool:
        return any(pair != (0, 0) for pair in self.padding(x.shape[1:-1]))

    def padded(self, x: Array, fill: Any = 0) -> Array:
        return pad_or_crop(x, [(0, 0), *self.padding(x.shape[1:-1]), (0, 0)], fill)

    def without_padding(self) -> Window:
        """Return the same window over the result of `padded`."""
        return replace(self, padding_low=(0,) * len(self.padding_low))

    def get_starts(self, axis: int, xp: Any) -> Array:
        """Return the index along `axis` of each window's first element, which is negative in the padding."""
        return xp.arange(self.outputs[axis], dtype=np.int32) * self.strides[axis] - self.padding_low[axis]

    def get_tap_slice(self, axis: int, index: int) -> slice:
        """Return the slice of the padded `axis` that kernel element `index` reads."""
        start, stride = index * self.dilations[axis], self.strides[axis]
        return slice(start, start + (self.outputs[axis] - 1) * stride + 1, stride)

    def shifted(self, padded: Array, axis: int, index: int) -> Array:
        slices = [slice(None)] * padded.ndim
        slices[axis + 1] = self.get_tap_slice(axis, index)
        return slice_strided(padded, slices)

    def taps(self, padded: Array) -> Iterator[Array]:
        """Yield the input elements that each kernel element reads, in row-major order."""
        for position in product(*map(range, self.kernel)):
            slices = [self.get_tap_slice(axis, index) for axis, index in enumerate(position)]
            yield slice_strided(
                padded, [*[slice(None)] * (padded.ndim - len(slices) - 1), *slices, slice(None)]
            )


def check_window_sizes(kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> None:
    if any(isinstance(size, int) and size < 1 for size in (*kernel, *strides, *dilations)):
        raise GraphError(
            f"kernel {list(kernel)}, strides {list(strides)} and dilations {list(dilations)} must be positive"
        )


def pad_or_crop(x: Array, amounts: Sequence[tuple[int, int]], fill: Any = 0) -> Array:
    if all(pair == (0, 0) for pair in amounts):
        return x
    if namespace(x) is not np:
        return jax.lax.pad(x, x.dtype.type(fill), [(before, after, 0) for before, after in amounts])
    x = np.pad(x, [(max(before, 0), max(after, 0)) for before, after in amounts], constant_values=fill)
    return x[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in amounts)]

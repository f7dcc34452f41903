"""Strided views of buffers. They let a kernel read and write through reshapes, transposes and slices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from mnnjax.lowering.kernels.expressions import is_expression


class LayoutError(Exception):
    """The requested view would need a copy."""


@dataclass(frozen=True, eq=False)
class View:
    """Elements of `buffer`: a NumPy constant, or any object that names one of XLA's buffers.

    `offset` and `strides` count elements. Construction checks that every element is inside the buffer.
    """

    buffer: Any
    buffer_size: int
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    def __post_init__(self) -> None:
        if not is_expression(self.buffer_size, self.offset, *self.shape):
            self.check_bounds()

    def check_bounds(self) -> None:
        """With expressions, this records guards, so it runs only for the views that a launch receives."""
        extents = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        is_negative = any(value < 0 for value in (self.offset, *self.shape, *extents))
        if is_negative or self.offset + sum(extents) >= self.buffer_size:
            raise IndexError(
                f"shape {self.shape} with strides {self.strides} at offset {self.offset} "
                f"exceeds a buffer of {self.buffer_size} elements"
            )

    @staticmethod
    def of_buffer(buffer: Any, shape: Sequence[int], dtype: np.dtype) -> View:
        """Return all of a row-major buffer that is not empty."""
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(buffer, math.prod(shape), np.dtype(dtype), tuple(shape), strides)

    @staticmethod
    def of_constant(array: np.ndarray) -> View:
        return View.of_buffer(np.asarray(array, order="C"), array.shape, array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == 1

    def _with_axes(self, shape: Sequence[int], strides: Sequence[int]) -> View:
        return View(self.buffer, self.buffer_size, self.dtype, tuple(shape), tuple(strides), self.offset)

    def __getitem__(self, slices: Sequence[slice]) -> View:
        """Slice the leading axes."""
        slices = [*slices, *[slice(None)] * (len(self.shape) - len(slices))]
        shape, strides, offset = [], [], self.offset
        for size, stride, each in zip(self.shape, self.strides, slices, strict=True):
            start, step = 0 if each.start is None else each.start, each.step or 1
            stop = size if each.stop is None else each.stop
            if not (0 <= start <= stop <= size and step > 0):
                raise IndexError(f"expected a forward slice within {size} elements, got {each}")
            shape.append((stop - start + (step - 1)) // step)
            strides.append(step * stride)
            offset += start * stride
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def slice_axis(self, axis: int, start: int, stop: int) -> View:
        return self[[*[slice(None)] * axis, slice(start, stop)]]

    def transpose(self, axes: Sequence[int]) -> View:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return self._with_axes(shape, strides)

    def broadcast_to(self, shape: Sequence[int]) -> View:
        """Broadcast as NumPy does."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[added:], strict=True)
        strides = (0,) * added + tuple(stride if old == new else 0 for old, stride, new in kept)
        return self._with_axes(shape, strides)

    def reinterpret(self, dtype: np.dtype) -> View:
        """Join runs of elements along the last axis into elements of the wider `dtype`."""
        ratio = dtype.itemsize // self.dtype.itemsize
        outer_strides = [
            stride if size != 1 else 0 for size, stride in zip(self.shape[:-1], self.strides, strict=False)
        ]
        if self.strides[-1] != 1 or any(
            each % ratio for each in (self.offset, self.shape[-1], *outer_strides)
        ):
            raise LayoutError(f"expected aligned runs of {ratio} elements, got the strides {self.strides}")
        shape, strides = (
            (*self.shape[:-1], self.shape[-1] // ratio),
            (each // ratio for each in self.strides[:-1]),
        )
        return View(self.buffer, self.buffer_size // ratio, dtype, shape, (*strides, 1), self.offset // ratio)

    def reshape(self, shape: Sequence[int]) -> View:
        """Raises LayoutError where axes that would merge are not evenly spaced."""
        if math.prod(shape) != self.size:
            raise ValueError(f"expected a shape of {self.size} elements, got {tuple(shape)}")
        runs = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, remaining, stride = [], 1, runs[-1][1] if runs else 1
        for size in reversed(shape):
            while remaining % size:
                outer_size, outer_stride = runs.pop()
                if remaining == 1:
                    stride = outer_stride
                elif outer_stride != remaining * stride:
                    raise LayoutError(f"shape {self.shape} with strides {self.strides} can't become {shape}")
                remaining *= outer_size
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return self._with_axes(shape, strides[::-1])


@dataclass(frozen=True, eq=False)
class OffsetTable:
    """The offset of every `step`th element of a strided array, in row-major order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    step: int

    def compute(self) -> np.ndarray:
        axes = (np.arange(size) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return np.ascontiguousarray(reduce(np.add.outer, axes).ravel()[:: self.step], np.int64)

    def to_view(self) -> View:
        """With expressions, the table itself is the buffer, which is computed for each input size."""
        if not is_expression(*self.shape, *self.strides):
            return View.of_constant(self.compute())
        return View.of_buffer(self, (math.prod(self.shape) // self.step,), np.dtype(np.int64))


def check_contiguous_rows(*views: View) -> None:
    for view in views:
        if not view.has_contiguous_rows:
            raise LayoutError(f"expected a contiguous last axis, got the strides {view.strides}")


def merge_axes(views: Sequence[View], axes: range) -> tuple[int, ...]:
    """Return the fewest sizes that `axes` can be reshaped to in all of `views`, which have one shape."""
    sizes: list[int] = []
    previous = None
    for axis in axes:
        size = views[0].shape[axis]
        if size == 1:
            continue
        if previous is not None and all(v.strides[previous] == size * v.strides[axis] for v in views):
            sizes[-1] *= size
        else:
            sizes.append(size)
        previous = axis
    return tuple(sizes)

"""Strided views of a tensor's row-major elements, read and written as slices wherever the strides allow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import jax
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.interpreter import Array, Tensor, namespace
from mnnjax.lowering.ops.joining import concatenate


@dataclass(frozen=True)
class View:
    """The elements at `offset + sum(index * stride)`, for every index into `sizes`."""

    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.strides) or min(self.sizes, default=0) < 0:
            raise GraphError(f"expected a size >= 0 for each of the strides {self.strides}, got {self.sizes}")

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest position, and one past the highest."""
        spans = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True)]
        return self.offset + sum(s for s in spans if s < 0), self.offset + sum(s for s in spans if s > 0) + 1

    @property
    def moving_axes(self) -> list[int]:
        """The axes along which the position changes, longest stride first."""
        axes = [axis for axis, size in enumerate(self.sizes) if size > 1 and self.strides[axis]]
        return sorted(axes, key=lambda axis: -abs(self.strides[axis]))

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The (size, positive stride) of the moving axes, with those that continue each other merged."""
        runs: list[tuple[int, int]] = []
        for axis in self.moving_axes:
            size, stride = self.sizes[axis], abs(self.strides[axis])
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
        return runs

    @property
    def is_nested(self) -> bool:
        """Whether each stride steps over all that the shorter ones reach."""
        runs = self.runs
        return all(stride >= _get_extent(runs[index + 1 :]) for index, (_, stride) in enumerate(runs))

    @property
    def is_distinct(self) -> bool:
        """Whether it is sure that no position comes twice."""
        return self.is_nested and math.prod(size for size, _ in self.runs) == self.count

    def repeated(self, count: int, step: int) -> View:
        return View(self.offset, (count, *self.sizes), (step, *self.strides))

    def moved(self, distance: int) -> View:
        return View(self.offset + distance, self.sizes, self.strides)

    def check_inside(self, x: Tensor) -> None:
        low, high = self.bounds
        if self.count and not 0 <= low < high <= x.size:
            raise GraphError(f"a region spans the elements {low} to {high - 1}, outside {x}")

    def positions(self, xp: Any) -> Array:
        """Of size 1 along the axes that don't move."""
        total = xp.full((1,) * len(self.sizes), self.offset, np.int32)
        for axis in self.moving_axes:
            steps = xp.arange(self.sizes[axis], dtype=np.int32) * self.strides[axis]
            total = total + steps.reshape(-1, *[1] * (len(self.sizes) - axis - 1))
        return total


def _get_extent(runs: Sequence[tuple[int, int]]) -> int:
    return sum((size - 1) * stride for size, stride in runs) + 1


def _reverse_negative_strides(x: Tensor, view: View) -> Tensor:
    backward = {axis: slice(None, None, -1) for axis in view.moving_axes if view.strides[axis] < 0}
    return slice_tensor(x, backward) if backward else x


def _axis_order(view: View) -> list[int]:
    moving = view.moving_axes
    return [*(axis for axis in range(len(view.sizes)) if axis not in moving), *moving]


def _find_box_slices(view: View, shape: Sequence[int]) -> list[slice] | None:
    """The slices of an array of this shape that hold just the view's elements, if there are such."""
    first, last = (np.unravel_index(end, shape) for end in (view.bounds[0], view.bounds[1] - 1))
    sizes = tuple(int(b - a) + 1 for a, b in zip(first, last, strict=True))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if min(sizes, default=1) < 1 or View(0, sizes, strides).runs != view.runs:
        return None
    return [slice(int(start), int(start) + size) for start, size in zip(first, sizes, strict=True)]


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    return x.like(namespace(x.data).broadcast_to(x.data, [shape[axis] for axis in x.order]))


def read(x: Tensor, view: View) -> Tensor:
    """The view's elements, with size 1 along the axes that don't move."""
    view.check_inside(x)
    if not view.is_nested:
        return Tensor(x.dense.reshape(-1)[view.positions(namespace(x.data))], x.layout)
    box = _find_box_slices(view, x.shape)
    part = _slice_by_strides(x, view) if box is None else slice_tensor(x, dict(enumerate(box)))
    order = _axis_order(view)
    part = part.reshaped([view.sizes[axis] if view.strides[axis] else 1 for axis in order])
    return _reverse_negative_strides(part.transposed([order.index(axis) for axis in range(len(order))]), view)


def _slice_by_strides(x: Tensor, view: View) -> Tensor:
    """Folds the last axis into rows of each stride in turn, and keeps the rows that the view visits."""
    x, start, runs = x.reshaped((x.size,)), view.bounds[0], view.runs
    for index, (size, stride) in enumerate(runs[:-1]):
        if x.shape[-1] % stride or start % stride + _get_extent(runs[index + 1 :]) > stride:
            rest = slice_tensor(x, {-1: slice(start, start + size * stride)}).dense
            widths = [(0, 0)] * index + [(0, size * stride - rest.shape[-1])]
            x, start = Tensor(namespace(rest).pad(rest, widths), x.layout), 0
        row, start = divmod(start, stride)
        x = x.reshaped((*x.shape[:-1], x.shape[-1] // stride, stride))
        x = slice_tensor(x, {-2: slice(row, row + size)})
    return slice_tensor(x, {-1: slice(start, start + _get_extent(runs[-1:]), runs[-1][1])})


def _to_target_order(view: View, value: Tensor) -> Tensor:
    return _reverse_negative_strides(broadcast(value, view.sizes), view).transposed(_axis_order(view))


def write(x: Tensor, view: View, value: Tensor) -> Tensor:
    """`x` with `value`, which broadcasts to the view's sizes, at the view's positions."""
    view.check_inside(x)
    xp = namespace(x.data, value.data)
    if xp is not np and view.is_distinct:
        for shape in (x.shape, _folded_shape(x.size, view)):
            if math.prod(shape) == x.size and (box := _find_box_slices(view, shape)) is not None:
                part = _to_target_order(view, value).reshaped([cut.stop - cut.start for cut in box])
                if part.size != x.size:
                    whole = x.reshaped(shape).get_data_in_order(part.order)
                    starts = [box[axis].start for axis in part.order]
                    part = part.like(jax.lax.dynamic_update_slice(whole, part.data, starts))
                return part.reshaped(x.shape).with_layout(x.layout)
    positions, flat = xp.broadcast_to(view.positions(xp), view.sizes), x.dense.reshape(-1)
    if xp is np:
        flat = flat.copy()
        flat[positions] = value.dense
    else:
        flat = xp.asarray(flat).at[positions].set(value.dense)
    return Tensor(flat.reshape(x.shape), x.layout)


def _folded_shape(count: int, view: View) -> list[int]:
    """A shape with the view's own strides. It holds `count` elements if each divides the one before."""
    strides = [count, *(stride for _, stride in view.runs), 1]
    return [outer // inner for outer, inner in pairwise(strides)]


def assemble(output: Tensor, parts: Sequence[tuple[View, Tensor]]) -> Tensor:
    """`output` with each part written in turn; a concatenation where they tile it along one axis."""
    for view, _ in parts:
        view.check_inside(output)
    shape = output.shape
    boxes = [
        box for view, _ in parts if view.is_distinct and (box := _find_box_slices(view, shape)) is not None
    ]
    cut_axes = {axis for box in boxes for axis, cut in enumerate(box) if cut != slice(0, shape[axis])}
    if len(boxes) == len(parts) and len(cut_axes) == 1:
        (axis,) = cut_axes
        ordered = sorted((box[axis].start, box[axis].stop, index) for index, box in enumerate(boxes))
        if [0, *(stop for _, stop, _ in ordered)] == [*(start for start, _, _ in ordered), shape[axis]]:
            blocks = []
            for start, stop, index in ordered:
                block_shape = (*shape[:axis], stop - start, *shape[axis + 1 :])
                blocks.append(_to_target_order(*parts[index]).reshaped(block_shape))
            return concatenate(blocks, axis).with_layout(output.layout)
    for view, value in parts:
        output = write(output, view, value)
    return output

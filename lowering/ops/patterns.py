"""Tensors whose values follow from each element's position."""

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.formulas import divide
from mnnjax.lowering.algorithms.indexing.indices import (
    positions_along,
    to_integer_array,
    wrap_negative_indices,
)
from mnnjax.lowering.interpreter import Array, Call, Tensor, movement_op, op
from mnnjax.lowering.ops.reshaping import insert_axes


def _get_count(x: Tensor) -> int:
    count = x.ints()[0]
    if isinstance(count, int) and count < 0:
        raise GraphError(f"expected a non-negative element count, got {count}")
    return count


@op("OneHot", params=s.OneHot, arithmetic=False)
def one_hot(call: Call[s.OneHot], indices: Tensor, depth: Tensor, on: Tensor, off: Tensor) -> Tensor:
    """An index outside the depth selects no class. A negative one counts from the end in ONNX models only."""
    indices = insert_axes(indices, [call.params.axis])
    physical_axis = indices.get_physical_axis(call.params.axis)
    classes = call.xp.arange(_get_count(depth), dtype=np.int32)
    labels = indices.data.astype(np.int32)
    if call.source == s.Source.ONNX:
        labels = wrap_negative_indices(labels, classes.size)
    hot = labels == classes.reshape(classes.shape + (1,) * (indices.ndim - physical_axis - 1))
    return indices.like(call.xp.where(hot, on.first, off.first))


@movement_op("UnravelIndex")
def unravel_index(call: Call, indices: Tensor, dims: Tensor) -> Array:
    """Row-major coordinates, one row per axis."""
    xp, sizes = call.xp, to_integer_array(dims).reshape(-1)
    flat = to_integer_array(indices).reshape(indices.size)
    strides = xp.cumprod(xp.append(sizes[1:], np.int32(1))[::-1])[::-1]
    coordinates = flat // strides[:, None] % sizes[:, None]
    return coordinates if indices.ndim else coordinates[:, 0]


def _compute_diagonal_offsets(call: Call, x: Tensor) -> Array:
    """Each element's distance above the main diagonal of the last two axes."""
    return positions_along(call.xp, x, -1) - positions_along(call.xp, x, -2)


@movement_op("MatrixBandPart")
def matrix_band_part(call: Call, x: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Keeps that many diagonals below and above the main one; a negative count keeps all."""
    diagonals, below, above = _compute_diagonal_offsets(call, x), lower.first, upper.first
    kept = ((below < 0) | (-diagonals <= below)) & ((above < 0) | (diagonals <= above))
    return x.like(call.xp.where(kept, x.data, x.dtype.type(0)))


@movement_op("EyeLike")
def eye_like(call: Call, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    ones = _compute_diagonal_offsets(call, x) == (0 if diagonal is None else diagonal.first)
    return x.like(call.xp.broadcast_to(ones.astype(x.dtype), x.data.shape))


@op("LinSpace", arithmetic=False)
def linspace(call: Call, start: Tensor, stop: Tensor, count: Tensor) -> Array:
    xp, first, last = call.xp, start.first.astype(np.float32), stop.first.astype(np.float32)
    steps = xp.arange(_get_count(count), dtype=np.float32)
    intervals = xp.maximum(xp.asarray(steps.size - 1, np.float32), 1)
    return xp.where(steps == intervals, last, first + steps * divide(last - first, intervals))

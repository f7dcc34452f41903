"""Index arithmetic that the gathers and scatters share."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.interpreter import Array, Tensor, is_symbolic, namespace


def to_integer_array(indices: Tensor) -> Array:
    if indices.dtype.kind not in "iu":
        raise GraphError(f"expected integer indices, got {indices}")
    return indices.dense.astype(np.int32, copy=False)


def wrap_negative_indices(indices: Array, length: Any) -> Array:
    xp = jnp if is_symbolic(length) else namespace(indices)
    return xp.where(indices < 0, indices + xp.asarray(length, np.int32), indices)


def as_range(positions: np.ndarray, length: Any) -> range | None:
    """The positions as a range, if they are evenly spaced inside an axis of this length."""
    if not isinstance(length, int) or positions.size == 0:
        return None
    flat = positions.ravel()
    first, last = int(flat[0]), int(flat[-1])
    step = int(flat[1]) - first if flat.size > 1 else 1
    if step == 0 or min(first, last) < 0 or max(first, last) >= length or (np.diff(flat) != step).any():
        return None
    return range(first, last + (1 if step > 0 else -1), step)


def as_slice(positions: range) -> slice:
    return slice(positions.start, positions.stop if positions.stop >= 0 else None, positions.step)


def as_box(indices: Tensor, shape: Sequence[Any]) -> list[range] | None:
    """A range per leading axis, if the index tuples are known and list a strided box in row-major order."""
    if not indices.is_constant or indices.size == 0:
        return None
    points = to_integer_array(indices).reshape(-1, indices.shape[-1])
    box = []
    for column, length in zip(points.T, shape, strict=False):
        if (along := as_range(np.unique(column), length)) is None:
            return None
        box.append(along)
    if math.prod(map(len, box)) != len(points):
        return None
    grid = np.stack(np.meshgrid(*box, indexing="ij"), -1)
    return box if np.array_equal(grid.reshape(points.shape), points) else None


def ravel_coordinates(coordinates: Sequence[Array], sizes: Sequence[Any]) -> Array:
    """Row-major positions among `sizes`. Negative coordinates count from the end; any outside give -1."""
    xp = jnp if is_symbolic(*sizes) else namespace(*coordinates)
    rows: Array = np.int32(0)
    inside: Array = np.True_
    for coordinate, size in zip(map(xp.asarray, coordinates), sizes, strict=True):
        wrapped = wrap_negative_indices(coordinate, size)
        rows, inside = rows * size + wrapped, inside & (wrapped >= 0) & (wrapped < size)
    return xp.where(inside, rows, -1)


def tuple_coordinates(indices: Tensor, shape: Sequence[Any]) -> list[Array]:
    """One array per leading axis of `shape`, from index tuples that lie along the last axis."""
    if indices.ndim == 0 or not 0 < indices.shape[-1] <= len(shape):
        raise GraphError(f"expected index tuples into a tensor of shape {list(shape)}, got {indices}")
    tuples = to_integer_array(indices)
    return [tuples[..., axis] for axis in range(indices.shape[-1])]


def make_index_grid(xp: Any, shape: Sequence[Any]) -> list[Array]:
    """For each axis, the positions along it, shaped to broadcast against `shape`."""
    return [
        xp.arange(size, dtype=np.int32).reshape([size if other == axis else 1 for other in range(len(shape))])
        for axis, size in enumerate(shape)
    ]


def element_coordinates(xp: Any, x: Tensor, indices: Tensor, axis: Tensor | None) -> list[Array]:
    """One array per axis of `x`: the indices along `axis`, and each element's own position elsewhere."""
    if indices.ndim != x.ndim:
        raise GraphError(f"expected indices of the same rank as {x}, got {indices}")
    coordinates = make_index_grid(xp, indices.shape)
    coordinates[x.axis(0 if axis is None else axis.item())] = to_integer_array(indices)
    return coordinates


def positions_along(xp: Any, x: Tensor, axis: int) -> Array:
    """Each element's position on a logical axis, shaped to broadcast against `x.data`."""
    return make_index_grid(xp, x.data.shape)[x.get_physical_axis(axis)]

"""Ops that read a tensor at given positions. Reads outside it give zeros."""

import math
from collections.abc import Sequence

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.indexing.indices import (
    as_range,
    as_slice,
    element_coordinates,
    make_index_grid,
    ravel_coordinates,
    to_integer_array,
    tuple_coordinates,
    wrap_negative_indices,
)
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, copy_op, movement_op
from mnnjax.lowering.interpreter.sizes import is_symbolic

_MIN_ROW_LENGTH = 8


def _take(call: Call, x: Tensor, positions: Array, axis: int) -> Tensor:
    xp, length = call.xp, x.shape[axis]
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    if length == 0:
        return Tensor(xp.zeros(shape, x.dtype), x.layout)
    is_constant = isinstance(positions, np.ndarray) and isinstance(length, int)
    if is_constant and (evenly_spaced := as_range(positions, length)):
        return slice_tensor(x, {axis: as_slice(evenly_spaced)}).reshaped(shape)
    flat, physical_axis = (np if is_constant else xp).ravel(positions), x.get_physical_axis(axis)
    # XLA's gather is better for single elements, into which it fuses the arithmetic on the positions.
    row_length = math.prod(x.data.shape[physical_axis + 1 :])
    suits_kernel = call.interpreter.bind_size or is_symbolic(row_length) or row_length >= _MIN_ROW_LENGTH
    if suits_kernel and x.dtype == np.float32 and (kernels := call.get_kernels(x.data, flat)):
        return x.like(kernels.take(x.data, flat, physical_axis)).reshaped(shape)
    taken = xp.take(x.data, flat, physical_axis, mode="clip")
    inside = (flat >= 0) & (flat < length)
    if not (is_constant and inside.all()):
        inside = inside.reshape(flat.shape + (1,) * (x.ndim - physical_axis - 1))
        taken = xp.where(inside, taken, x.dtype.type(0))
    return x.like(taken).reshaped(shape)


def _take_at(call: Call, x: Tensor, coordinates: Sequence[Array]) -> Tensor:
    """`coordinates` address the leading axes of `x`."""
    leading, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    return _take(call, x.reshaped((math.prod(leading), *rest)), ravel_coordinates(coordinates, leading), 0)


@copy_op("Gather", "GatherV2", batch_rule=batch_rules.gather)
def gather(call: Call, x: Tensor, indices: Tensor, axis: Tensor | None = None) -> Tensor:
    """A negative index counts from the end in ONNX and PyTorch models, and is out of bounds in others."""
    along = call.params.axis if isinstance(call.params, s.Axis) else 0 if axis is None else axis.item()
    along, positions = x.axis(along), to_integer_array(indices)
    if call.source in (s.Source.ONNX, s.Source.TORCH):
        positions = wrap_negative_indices(positions, x.shape[along])
    return _take(call, x, positions, along)


@copy_op("GatherND")
def gather_nd(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    batch_axes = call.params.axis if isinstance(call.params, s.Axis) else 0
    shares_batch = 0 < batch_axes < indices.ndim and indices.shape[:batch_axes] == x.shape[:batch_axes]
    if batch_axes and not shares_batch:
        raise GraphError(f"{x} and its indices {indices} don't share {batch_axes} batch axes")
    sizes = x.shape[batch_axes:]
    coordinates = tuple_coordinates(indices, sizes)
    if batch_axes:  # the importer has added to every coordinate a multiple of its axis's size
        coordinates = [
            *make_index_grid(call.xp, indices.shape[:-1])[:batch_axes],
            *(coordinate % size for coordinate, size in zip(coordinates, sizes, strict=False)),
        ]
    return _take_at(call, x, coordinates)


@movement_op("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor, axis: Tensor | None = None) -> Tensor:
    return _take_at(call, x, element_coordinates(call.xp, x, indices, axis))

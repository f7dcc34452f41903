"""Ops that write into a tensor at given positions. Writes outside it are dropped, and the last one wins."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.frontend.schema import Binary
from mnnjax.lowering.algorithms.indexing.indices import (
    as_box,
    as_slice,
    element_coordinates,
    ravel_coordinates,
    tuple_coordinates,
)
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.interpreter import Array, Call, Tensor, movement_op, op
from mnnjax.lowering.ops.binary import apply_binary

# How an update meets the old value: NumPy's ufunc, and the method of JAX's `.at[]`.
_COMBINERS = {
    Binary.NONE: (None, "set"),
    Binary.ADD: (np.add, "add"),
    Binary.SUB: (np.subtract, "subtract"),
    Binary.MUL: (np.multiply, "multiply"),
    Binary.MAXIMUM: (np.maximum, "max"),
    Binary.MINIMUM: (np.minimum, "min"),
}


def _get_combiner(call: Call[s.BinaryOp]) -> Binary:
    if call.node.params is None:  # TensorFlow's scatter_nd adds the updates of a repeated index
        adds = call.is_from_tensorflow and len(call.node.inputs) == 3 and call.node.op == "ScatterNd"
        return Binary.ADD if adds else Binary.NONE
    operation = call.params.operation
    if operation not in _COMBINERS:
        raise UnsupportedError(f"expected an operation among {list(map(str, _COMBINERS))}, got {operation}")
    return operation


def scatter_rows(
    call: Call, x: Tensor, coordinates: Sequence[Array], updates: Tensor, operation: Binary
) -> Tensor:
    """`coordinates` address the leading axes of `x`."""
    ufunc, method = _COMBINERS[operation]
    if x.size == 0 or updates.size == 0:
        return x
    leading, rest = x.shape[: len(coordinates)], x.shape[len(coordinates) :]
    rows = ravel_coordinates(coordinates, leading).reshape(-1)
    table = x.dense.reshape(math.prod(leading), *rest)
    values = updates.dense.reshape(rows.size, *rest).astype(x.dtype)
    if call.xp is not np:
        write = getattr(call.xp.asarray(table).at[rows], method)
        table = write(values, mode="drop", wrap_negative_indices=False)
    else:
        table, rows, values = table.copy(), rows[rows >= 0], values[rows >= 0]
        if ufunc:
            ufunc.at(table, rows, values)
        else:
            table[rows] = values
    return Tensor(table.reshape(x.shape), x.layout)


def _assign(call: Call[s.BinaryOp], x: Tensor, box: list[range], updates: Tensor) -> Tensor:
    """`x[box] = updates` in the physical order of `x`, with ops that XLA fuses."""
    shape = (*map(len, box), *x.shape[len(box) :])
    values = updates.reshaped(shape).get_data_in_order(x.order).astype(x.dtype)
    if (operation := _get_combiner(call)) != Binary.NONE:
        values = apply_binary(operation, slice_tensor(x, dict(enumerate(map(as_slice, box)))).data, values)
    ranges = [box[axis] if axis < len(box) else range(1) for axis in x.order]
    if all(along.step == 1 for along in ranges):
        return x.like(jax.lax.dynamic_update_slice(x.data, values, [along.start for along in ranges]))
    gaps = [
        (along.start, length - along.start - (count - 1) * along.step - 1, along.step - 1)
        for along, length, count in zip(ranges, x.data.shape, values.shape, strict=True)
    ]
    written = jax.lax.pad(call.xp.ones(values.shape, bool), False, gaps)
    return x.like(call.xp.where(written, jax.lax.pad(values, x.dtype.type(0), gaps), x.data))


@op("ScatterNd", params=s.BinaryOp, arithmetic=False)
def scatter_nd(
    call: Call[s.BinaryOp], indices: Tensor, updates: Tensor, shape: Tensor, x: Tensor | None = None
) -> Tensor:
    """Writes into `x`, or into zeros. PyTorch's slice assignments arrive with every position listed."""
    x = Tensor(call.xp.zeros(shape.ints(), updates.dtype)) if x is None else x
    x = x.with_layout(updates.layout)
    if indices.size == 0:
        return x
    coordinates = tuple_coordinates(indices, x.shape)
    expected_size = coordinates[0].size * math.prod(x.shape[len(coordinates) :])
    if updates.size != expected_size:
        raise GraphError(f"expected {expected_size} updates for the indices {indices} of {x}, got {updates}")
    if call.xp is not np and (box := as_box(indices, x.shape)):
        call.algorithm = "slice"
        return _assign(call, x, box, updates)
    return scatter_rows(call, x, coordinates, updates, _get_combiner(call))


@movement_op("ScatterElements", params=s.BinaryOp)
def scatter_elements(
    call: Call[s.BinaryOp], x: Tensor, indices: Tensor, updates: Tensor, axis: Tensor | None = None
) -> Tensor:
    coordinates = element_coordinates(call.xp, x, indices, axis)
    if updates.size != indices.size:  # PyTorch lets them be larger
        updates = slice_tensor(updates, dict(enumerate(map(slice, indices.shape))))
    return scatter_rows(call, x, coordinates, updates, _get_combiner(call))

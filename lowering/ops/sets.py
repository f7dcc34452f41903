"""Ops that select elements, so that their results' sizes depend on data."""

import math

import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.interpreter import Array, Call, Tensor, is_symbolic, namespace, op
from mnnjax.lowering.interpreter.tensor import ConstantRequiredError

# Up to these sizes a padded result is computed in XLA. Beyond them NumPy is much faster.
_BOUNDED_SCAN = 1 << 15
_BOUNDED_SORT = 1 << 10


def _flatten_bounded(call: Call, x: Tensor, bound: int) -> Array:
    if call.xp is not np and not is_symbolic(x.size) and x.size > bound:
        raise ConstantRequiredError
    return call.xp.ravel(x.dense)


def _find_true_indices(mask: Array) -> tuple[Array, Array | None]:
    """The indices of a vector's true elements; in XLA, padded, with their count."""
    if namespace(mask) is np:
        return np.flatnonzero(mask).astype(np.int32), None
    (size,) = mask.shape
    slots = jnp.where(mask, jnp.cumsum(mask) - 1, size)
    indices = jnp.zeros(size, np.int32).at[slots].set(jnp.arange(size), mode="drop")
    return indices, mask.sum()


@op("Where", grows=False)
def where(call: Call, x: Tensor) -> Tensor:
    """One row of coordinates per true element: nonzero in TensorFlow models, positive in others."""
    values = _flatten_bounded(call, x, _BOUNDED_SCAN)
    indices, count = _find_true_indices(values != 0 if call.is_from_tensorflow else values > 0)
    coordinates = [indices // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    rows = call.xp.stack(coordinates, 1) if coordinates else indices[:, None][:, :0]
    call.flops = x.size
    return Tensor(rows, x.layout, valid_row_count=count)


@op("SetDiff1D", grows=False)
def set_difference(call: Call, x: Tensor, removed: Tensor) -> Tensor:
    """The elements of `x` that are not in `removed`, in their order and with their repeats."""
    values = _flatten_bounded(call, x, _BOUNDED_SORT)
    indices, count = _find_true_indices(~call.xp.isin(values, _flatten_bounded(call, removed, _BOUNDED_SORT)))
    return Tensor(take_rows(values, indices), x.layout, valid_row_count=count)


@op("Unique", grows=False)
def unique(call: Call, x: Tensor) -> list[Tensor]:
    """The sorted values and each element's index among them; with more outputs, as in ONNX."""
    values = _flatten_bounded(call, x, _BOUNDED_SORT)
    if call.xp is np or x.size == 0:
        values = values if call.xp is np else np.zeros(0, x.dtype)
        found, count = np.unique(values, return_index=True, return_inverse=True, return_counts=True), None
    else:
        found = jnp.unique(values, return_index=True, return_inverse=True, return_counts=True, size=x.size)
        count = (found[3] > 0).sum()
    distinct, first, counts = (Tensor(found[index], x.layout, valid_row_count=count) for index in (0, 1, 3))
    inverse = Tensor(found[2], x.layout)
    return [distinct, inverse] if len(call.node.outputs) <= 2 else [distinct, first, inverse, counts]

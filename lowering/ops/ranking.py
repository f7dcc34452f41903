"""Ops that find the largest or smallest elements. Among equal ones, the first comes first."""

import math

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.indexing.selection import argmax, find_top_k, reversed_order
from mnnjax.lowering.interpreter import Call, Tensor, at_least, batch_rules, elementwise_op
from mnnjax.lowering.ops.joining import concatenate
from mnnjax.lowering.ops.reshaping import remove_axes

_NO_AXIS = 10000  # a Caffe ArgMax without an axis, which ranks all of each batch row


def _select_top_k(call: Call, x: Tensor, k: int, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """Return the `k` best values along an axis, best first, and their positions."""
    axis = x.axis(axis)
    if not (at_least(k, 0) and at_least(x.shape[axis], k)):
        raise GraphError(f"expected k from 0 to {x.shape[axis]} for axis {axis} of {x}, got {k}")
    call.flops = x.size
    order = (*(other for other in x.order if other != axis), axis)
    rows = call.xp.asarray(x.get_data_in_order(order))
    values, indices = find_top_k(call, rows if largest else reversed_order(rows), k)
    values = values if largest else reversed_order(values)
    return Tensor(values, x.layout, order), Tensor(indices, x.layout, order)


@elementwise_op("TopKV2", params=s.TopK, batch_rule=batch_rules.any_axis)
def top_k(call: Call[s.TopK], x: Tensor, k: Tensor, axis: Tensor | None = None) -> list[Tensor]:
    along = -1 if axis is None else axis.item()
    values, indices = _select_top_k(call, x, k.ints()[0], along, call.params.largest)
    return [values, indices.with_layout(k.layout)]


def _find_extreme_index(call: Call, x: Tensor, axis: int, largest: bool) -> Tensor:
    if x.shape[x.axis(axis)] == 0:
        raise GraphError(f"axis {axis} of {x} is empty")
    call.flops = x.size
    values = x.data if largest else reversed_order(x.data)
    return x.like(argmax(values, x.get_physical_axis(axis), call))


def _rank_as_caffe(call: Call[s.ArgMax], x: Tensor, largest: bool) -> Tensor:
    """The `top_k` positions as floats, and then, if asked for, their values."""
    params, xp, shape = call.params, call.xp, x.shape
    axis = params.axis
    if axis == _NO_AXIS:
        x, axis = x.reshaped((shape[0], 1, math.prod(shape[1:]), *(1,) * (x.ndim - 3))), 2
    elif axis == 0:  # files older than the axis field
        axis = next((spatial for spatial in range(x.ndim - 1, 1, -1) if shape[spatial] != 1), 1)
    if params.top_k == 1 and not (params.output_values or params.softmax_threshold):
        indices = _find_extreme_index(call, x, axis, largest)
        return indices.like(indices.data.astype(np.float32))
    values, indices = _select_top_k(call, x, params.top_k, axis, largest)
    kept = values.data * x.shape[axis] >= 1 if params.softmax_threshold else True
    parts = [indices, values] if params.output_values else [indices]
    parts = [part.like(xp.where(kept, part.data, 0).astype(np.float32)) for part in parts]
    return concatenate(parts, 1 if params.axis == _NO_AXIS else axis)


@elementwise_op("ArgMax", "ArgMin", params=s.ArgMax, batch_rule=batch_rules.arg_max)
def arg_best(call: Call[s.ArgMax], x: Tensor) -> Tensor:
    """The layout NC4HW4 selects Caffe's meaning."""
    largest, axis = call.node.op == "ArgMax", call.params.axis
    if x.layout == s.Layout.NC4HW4:
        return _rank_as_caffe(call, x, largest)
    return remove_axes(_find_extreme_index(call, x, axis, largest), [axis])

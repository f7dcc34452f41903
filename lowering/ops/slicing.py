"""Ops that slice or split a tensor."""

from itertools import accumulate, pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.fusion import materialize_slice
from mnnjax.lowering.algorithms.indexing.slices import checked_slice, slice_tensor
from mnnjax.lowering.control.checks import record_bounds_check
from mnnjax.lowering.control.induction import is_provably_within, slice_sequence
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, Size, Tensor, batch_rules, copy_op, movement_op
from mnnjax.lowering.ops.reshaping import remove_axes


@copy_op("Slice", params=s.Slice, batch_rule=batch_rules.any_axis)
def split(call: Call[s.Slice], x: Tensor, sizes: Tensor | None = None) -> list[Tensor]:
    axis, count, source = x.axis(call.params.axis), len(call.node.outputs), call.params.source
    length, points = x.shape[axis], list(call.params.points or ())
    if source == s.Source.CAFFE and points:
        bounds = [0, *points, length]
    elif sizes is None and len(points) <= 1:
        parts = points[0] if points and source == s.Source.TENSORFLOW else count
        if source == s.Source.TORCH:  # also ONNX's Split: the last chunk is the short one
            chunk = points[0] if points else ceil_div(length, parts)
            bounds = [*(index * chunk for index in range(count)), jax.core.min_dim(count * chunk, length)]
        elif not call.assume_at_most(length % parts, 0):
            raise GraphError(f"expected axis {axis} of {x} to be divisible into {parts} equal parts")
        else:
            bounds = [index * (length // parts) for index in range(count + 1)]
    else:
        points = points if sizes is None else sizes.ints()
        bounds = [0, *accumulate(length - sum(points) - 1 if size == -1 else size for size in points)]
    return [
        slice_tensor(x, {axis: checked_slice(x, axis, start, end - start)})
        for start, end in pairwise(bounds[: count + 1])
    ]


@copy_op("Unpack", params=s.Axis, batch_rule=batch_rules.any_axis)
def unpack(call: Call[s.Axis], x: Tensor) -> list[Tensor]:
    axis = x.axis(call.params.axis)
    parts = (slice_tensor(x, {axis: slice(index, index + 1)}) for index in range(len(call.node.outputs)))
    return [remove_axes(part, [axis]) for part in parts]


@copy_op("SliceTf", batch_rule=batch_rules.slice_by_size)
def slice_tf(call: Call, x: Tensor, begin: Tensor, size: Tensor) -> Tensor:
    if call.scope.traced and not begin.is_constant and begin.symbolic is None and -1 not in size.ints():
        return _slice_dynamically(call, x, begin, size.ints())
    slices = {}
    for axis, (start, length) in enumerate(zip(begin.ints(), size.ints(), strict=True)):
        start += x.shape[axis] if start < 0 else 0
        slices[axis] = checked_slice(x, axis, start, x.shape[axis] - start if length == -1 else length)
    return slice_tensor(x, slices)


def _slice_dynamically(call: Call, x: Tensor, begin: Tensor, sizes: list[Size]) -> Tensor:
    """A slice in a loop that XLA runs. If it is out of bounds, the error is raised after the loop."""
    starts = begin.dense.reshape(x.ndim)
    last_starts = [length - size for length, size in zip(x.shape, sizes, strict=True)]
    if not is_provably_within(begin, last_starts):
        starts = jnp.where(starts < 0, starts + jnp.array([*x.shape], np.int32), starts)
        record_bounds_check(call, ((starts >= 0) & (starts <= jnp.array(last_starts, np.int32))).all())
    elif call.get_kernels(x) and (part := slice_sequence(x, begin, sizes)) is not None:
        return x.like(materialize_slice(part))
    part = jax.lax.dynamic_slice(x.data, [starts[i] for i in x.order], [sizes[i] for i in x.order])
    return x.like(materialize_slice(part))


@movement_op("Crop", params=s.Crop)
def crop(call: Call[s.Crop], x: Tensor, model: Tensor) -> Tensor:
    first, offsets = x.axis(call.params.axis), call.params.offsets or (0,)
    starts = {axis: offsets[min(axis - first, len(offsets) - 1)] for axis in range(first, x.ndim)}
    slices = {axis: checked_slice(x, axis, start, model.shape[axis]) for axis, start in starts.items()}
    return slice_tensor(x, slices)


@copy_op("StridedSlice", params=s.StridedSlice, batch_rule=batch_rules.strided_slice)
def strided_slice(
    call: Call[s.StridedSlice],
    x: Tensor,
    begin: Tensor,
    end: Tensor,
    third: Tensor | None = None,
    fourth: Tensor | None = None,
) -> Tensor | Array:
    """ONNX's form takes axes and steps; TensorFlow's takes steps and, to assign to the slice, a value."""
    starts, ends = begin.ints(), end.ints()
    if call.params.from_type == 1:
        axes = range(len(starts)) if third is None else third.ints()
        steps = [1] * len(starts) if fourth is None else fourth.ints()
        return _slice_listed_axes(call.params, x, list(zip(axes, starts, ends, steps, strict=False)))
    steps = [1] * len(starts) if third is None else third.ints()
    index = _expand_masks(call.params, x, starts, ends, steps)
    real = [entry for entry in index if entry is not None]
    slices = [entry if isinstance(entry, slice) else slice(entry, entry + 1) for entry in real]
    result = slice_tensor(x, dict(enumerate(slices)))
    sizes = iter(result.shape)
    kept = [
        (1 if entry is None else next(sizes), entry is None or isinstance(entry, slice)) for entry in index
    ]
    shape = [size for size, keep in kept if keep]
    if fourth is None:
        return result.reshaped(shape)
    value = fourth.dense if fourth.size == result.size else call.xp.broadcast_to(fourth.dense, shape)
    if call.xp is not np:
        return call.xp.asarray(x.dense).at[tuple(slices)].set(value.reshape(result.shape))
    assigned = x.dense.copy()
    assigned[tuple(slices)] = value.reshape(result.shape)
    return assigned


def _slice_listed_axes(params: s.StridedSlice, x: Tensor, bounds: list[tuple[Size, ...]]) -> Tensor:
    """ONNX's form, with one (axis, start, end, step) per entry. Bit `i` of a mask applies to axis `i`."""
    if params.ellipsis_mask or params.new_axis_mask:
        raise UnsupportedError(
            f"expected no ellipsis_mask or new_axis_mask with from_type=1, got {params.ellipsis_mask} "
            f"and {params.new_axis_mask}"
        )
    slices = {}
    for axis, start, end, step in bounds:
        bit = 1 << x.axis(axis)
        start, end = None if params.begin_mask & bit else start, None if params.end_mask & bit else end
        slices[axis] = slice(start, end, step)
    result = slice_tensor(x, slices)
    shrunk = [axis for axis in range(x.ndim) if params.shrink_axis_mask >> axis & 1]
    return remove_axes(slice_tensor(result, dict.fromkeys(shrunk, slice(1))), shrunk) if shrunk else result


def _expand_masks(
    params: s.StridedSlice, x: Tensor, starts: list[int], ends: list[int], steps: list[int]
) -> list[Any]:
    """Expand the masks to a slice or a position for each axis of `x`, and None for each new axis."""
    index: list[Any] = []
    new_axes = (params.new_axis_mask & ~params.ellipsis_mask & (1 << len(starts)) - 1).bit_count()
    for position, (start, end, step) in enumerate(zip(starts, ends, steps, strict=False)):
        bit, axis = 1 << position, sum(entry is not None for entry in index)
        if params.ellipsis_mask & bit:
            index += [slice(None)] * (x.ndim + new_axes - len(starts) + 1)
        elif params.new_axis_mask & bit:
            index.append(None)
        elif params.shrink_axis_mask & bit:
            start = 0 if params.begin_mask & bit else start + (x.shape[axis] if start < 0 else 0)
            index.append(checked_slice(x, axis, start, 1).start)
        else:
            first = None if params.begin_mask & bit else start
            index.append(slice(first, None if params.end_mask & bit else end, step))
    return index + [slice(None)] * (x.ndim - sum(entry is not None for entry in index))

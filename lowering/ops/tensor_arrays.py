"""TensorFlow's TensorArray and ONNX's sequences. The "flow" input holds the contents, not the handle."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, groupby, pairwise

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.format.blobs import runtime_dtype
from mnnjax.lowering.algorithms.fusion import materialize_slice
from mnnjax.lowering.algorithms.indexing.slices import slice_tensor
from mnnjax.lowering.control.checks import record_bounds_check
from mnnjax.lowering.control.lists import TensorList
from mnnjax.lowering.interpreter import Array, Call, Tensor, namespace, op
from mnnjax.lowering.ops.joining import concatenate

list_op = partial(op, params=s.TensorList, arithmetic=False, folds=False)


def _as_list(flow: Tensor) -> TensorList:
    if not isinstance(flow, TensorList):
        raise GraphError(f"expected a tensor array, got {flow}")
    return flow


def _check_length(call: Call, length: int, shape: Sequence[int], dtype: np.dtype) -> None:
    if length < 0:
        raise GraphError(f"expected a non-negative tensor array length, got {length}")
    call.options.limits.check("loop_iterations", length, "the length of its tensor array")
    call.check_size((length, *shape), dtype)


def _normalize_index(items: TensorList, index: int, extra_count: int = 0) -> int:
    """Return `index`, validated and non-negative. It may exceed the last index by `extra_count`."""
    length = len(items.shapes)
    if not -length <= index < length + extra_count:
        raise GraphError(f"the position {index} is outside a tensor array of {length} elements")
    return index + length if index < 0 else index


def _stack(items: TensorList) -> Tensor:
    """Return all elements along a new first axis."""
    if len(set(items.shapes)) > 1:
        raise GraphError(f"expected elements of one shape, got {sorted(set(items.shapes))[:2]}")
    return Tensor(items.data.reshape(len(items.shapes), *(items.shapes or [()])[0]), items.layout)


def _get_element(items: TensorList, index: int) -> Tensor:
    return slice_tensor(items, {0: slice(*items.offsets[index : index + 2])}).reshaped(items.shapes[index])


def _splice(
    call: Call, items: TensorList, start: int, stop: int, data: Array, shapes: Sequence[tuple[int, ...]]
) -> TensorList:
    """Return `items` with the elements from `start` to `stop` replaced by those concatenated in `data`."""
    before, after = items.data[: items.offsets[start]], items.data[items.offsets[stop] :]
    parts = [part for part in (before, data.reshape(-1), after) if part.size] or [data.reshape(-1)]
    if len({part.dtype for part in parts}) > 1:
        raise GraphError(f"expected {items.dtype} values for the tensor array, got {data.dtype}")
    call.check_size((sum(part.size for part in parts),), data.dtype)
    shapes = (*items.shapes[:start], *shapes, *items.shapes[stop:])
    return replace(items, data=namespace(*parts).concatenate(parts), shapes=shapes, blank=False)


def _grow_list(
    call: Call, items: TensorList, length: int, value: Tensor, shape: tuple[int, ...]
) -> TensorList:
    """Return the list with at least `length` elements. Those never written are zeros of this shape."""
    kept, length = 0 if items.blank else len(items.shapes), max(length, len(items.shapes))
    if length > len(items.shapes) and not items.growable:
        raise GraphError(f"expected an index below the fixed length {len(items.shapes)}, got {length - 1}")
    if length > kept:
        _check_length(call, length, shape, value.dtype)
        zeros = namespace(value.data).zeros((length - kept, *shape), value.dtype)
        items = _splice(call, items, kept, len(items.shapes), zeros, [shape] * (length - kept))
    return replace(items, layout=value.layout)


def _is_dynamic(call: Call, items: TensorList, index: Tensor) -> bool:
    """Whether XLA can look up the position, because it is in a loop and decides no shape."""
    return call.scope.traced and not index.is_constant and len(set(items.shapes)) == 1


def _check_dynamic_index(call: Call, items: TensorList, index: Tensor) -> Array:
    """Return `index` as a scalar. If it is out of bounds, the error is raised after the loop."""
    scalar, length = index.dense.reshape(()), len(items.shapes)
    record_bounds_check(call, (scalar >= -length) & (scalar < length))
    return scalar


@list_op("TensorArray")
def create(call: Call[s.TensorList], size: Tensor) -> list[Tensor]:
    length, dtype = int(size.require_constant().ravel()[0]), runtime_dtype(call.params.dtype)
    shape = tuple(max(extent, 0) for extent in call.params.element_shape or (0,))
    _check_length(call, length, shape, dtype)
    count = length * math.prod(shape)
    data = (call.xp if count else np).zeros(count, dtype)
    growable = call.params.dynamic_size
    items = TensorList(data, call.node.layout, shapes=(shape,) * length, growable=growable, blank=True)
    return [items, items]


@list_op("TensorArraySize")
def length(call: Call, handle: Tensor, flow: Tensor) -> Tensor:
    return Tensor(np.array([len(_as_list(flow).shapes)], np.int32), flow.layout)


@list_op("TensorArrayRead")
def read(call: Call, handle: Tensor, index: Tensor, flow: Tensor) -> Tensor:
    items = _as_list(flow)
    if _is_dynamic(call, items, index):
        stack = call.xp.asarray(_stack(items).data)
        return Tensor(materialize_slice(stack[_check_dynamic_index(call, items, index)]), items.layout)
    return _get_element(items, _normalize_index(items, index.item()))


@list_op("TensorArrayWrite")
def write(call: Call, handle: Tensor, index: Tensor, value: Tensor, flow: Tensor) -> Tensor:
    items = _as_list(flow)
    if _is_dynamic(call, items, index) and not items.growable:
        items = _grow_list(call, items, 0, value, value.shape)
        if items.shapes[0] == value.shape:
            stack = call.xp.asarray(_stack(items).data)
            stack = stack.at[_check_dynamic_index(call, items, index)].set(value.dense, mode="drop")
            return replace(items, data=stack.reshape(-1))
    position = _normalize_index(items, index.item(), extra_count=max(index.item(), 0) + 1)
    items = _grow_list(call, items, position + 1, value, value.shape)
    return _splice(call, items, position, position + 1, value.dense, [value.shape])


@list_op("TensorArrayGather")
def gather(call: Call, handle: Tensor, indices: Tensor, flow: Tensor) -> Tensor:
    items = _as_list(flow)
    positions, stack = [_normalize_index(items, index) for index in indices.ints()], _stack(items)
    call.check_size((len(positions), *stack.shape[1:]), stack.dtype)
    if positions == list(range(len(positions))):
        return slice_tensor(stack, {0: slice(len(positions))})
    return stack.like(stack.data[np.array(positions)])


@list_op("TensorArrayScatter")
def scatter(call: Call, handle: Tensor, indices: Tensor, values: Tensor, flow: Tensor) -> Tensor:
    positions, shape = indices.ints(), values.shape[1:]
    if len(positions) != values.shape[0] or min(positions, default=0) < 0:
        raise GraphError(f"expected a non-negative index for each row of {values}, got {positions}")
    items = _grow_list(call, _as_list(flow), max(positions, default=-1) + 1, values, shape)
    if positions == list(range(len(positions))):
        return _splice(call, items, 0, len(positions), values.dense, [shape] * len(positions))
    sources = np.arange(len(items.shapes))
    sources[positions] = len(sources) + np.arange(len(positions))
    return replace(items, data=concatenate([_stack(items), values], 0).dense[sources].reshape(-1))


@list_op("TensorArraySplit")
def split(call: Call[s.TensorList], handle: Tensor, x: Tensor, lengths: Tensor, flow: Tensor) -> Tensor:
    """One length is that of every piece but the last."""
    items, axis, sizes = _as_list(flow), x.axis(call.params.axis), lengths.ints()
    before, total, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if len(sizes) == 1 and sizes[0] > 0:
        count, rest = divmod(total, sizes[0])
        _check_length(call, count, (), x.dtype)
        runs = [(count, sizes[0]), *[(1, rest)] * bool(rest)]
    elif sum(sizes) == total and min(sizes, default=-1) >= 0:
        runs = [(len(list(run)), size) for size, run in groupby(sizes)]
    else:
        raise GraphError(f"the lengths {sizes} don't add up to axis {axis} of {x}")
    squeeze = sizes == [1] and not call.params.keep_dims
    parts, shapes = [], []
    for (count, size), bounds in zip(runs, pairwise([0, *accumulate(map(math.prod, runs))]), strict=True):
        pieces = slice_tensor(x, {axis: slice(*bounds)}).reshaped((*before, count, size, *after))
        parts.append(namespace(x.data).moveaxis(pieces.dense, axis, 0).reshape(-1))
        shapes += [(*before, *[size] * (not squeeze), *after)] * count
    data = namespace(*parts).concatenate(parts)
    return _splice(call, replace(items, layout=x.layout), 0, len(items.shapes), data, shapes)


@list_op("TensorArrayConcat")
def concat(call: Call[s.TensorList], handle: Tensor, flow: Tensor) -> Tensor:
    items, axis = _as_list(flow), call.params.axis
    if not items.shapes:
        raise GraphError("expected at least one element, got an empty tensor array")
    if not call.params.new_axis and len(set(items.shapes)) > 1:
        return concatenate([_get_element(items, index) for index in range(len(items.shapes))], axis)
    stack = _stack(items)
    axis = (stack if call.params.new_axis else _get_element(items, 0)).axis(axis)
    stack = stack.transposed((*range(1, axis + 1), 0, *range(axis + 1, stack.ndim)))
    if call.params.new_axis:
        return stack
    shape = stack.shape
    return stack.reshaped((*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


@list_op("TensorArrayInsert")
def insert(call: Call, handle: Tensor, index: Tensor, value: Tensor, flow: Tensor) -> Tensor:
    items = _grow_list(call, _as_list(flow), 0, value, value.shape)
    position = _normalize_index(items, index.item(), extra_count=1)
    return _splice(call, items, position, position, value.dense, [value.shape])


@list_op("TensorArrayErase")
def erase(call: Call, handle: Tensor, index: Tensor, flow: Tensor) -> Tensor:
    items = _as_list(flow)
    position = _normalize_index(items, index.item())
    return _splice(call, items, position, position + 1, np.zeros(0, items.dtype), [])

"""Takes the elements of a row in descending order: the top k, and non-maximum suppression.

Floats are in their total order, as in XLA. Among equal ones, the first comes first.
"""

import math
from itertools import pairwise
from typing import NamedTuple

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT32,
    INT64,
    Pointer,
    Value,
    Variable,
    constant,
    create_lane_numbers,
    find_first_true_lane,
    is_any_lane_true,
    loop,
    loop_while,
    maximum,
    minimum,
    reduce_lanes,
    select,
    to_index,
)
from mnnjax.lowering.kernels.codegen.formula import maximum_or_nan, minimum_or_nan
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import Panel, Partition, choose_task_count
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

_FANOUT = 16
_REMOVED_KEY = -(1 << 31)
_POP_CYCLES = 100
_SCALAR = Panel(1, 1)


def _to_keys(x: Value) -> Value:
    """Return integers above `_REMOVED_KEY` that have the order of the floats `x`."""
    bits = x.cast("bitcast", INT32)
    return maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _REMOVED_KEY + 1)


def _find_maximum(group: Value) -> Value:
    return reduce_lanes(group, maximum).shuffle([0] * _FANOUT)


class _MaxTree:
    """A priority queue. Each key above the leaves is the maximum of `_FANOUT` keys in the level below."""

    def __init__(self, scratch: Pointer, bounds: tuple[Value, ...], row: Pointer, length: Value) -> None:
        """`bounds` are the result of `_plan_levels`."""
        *self._levels, end = (scratch.reinterpret(INT32) + bound for bound in bounds)
        for level_end in (*self._levels[1:], end):
            (level_end + -_FANOUT).store(constant(_REMOVED_KEY, INT32, _FANOUT))
        vector_stop = length & -_FANOUT
        for start, stop, lanes in ((0, vector_stop, _FANOUT), (vector_stop, length, 1)):
            for index in loop(start, stop, lanes):
                (self._levels[0] + index).store(_to_keys((row + index).load(lanes)))
        for (children, parents), (start, stop) in zip(pairwise(self._levels), pairwise(bounds), strict=False):
            for index in loop(0, (stop - start) // _FANOUT):
                (parents + index).store(reduce_lanes((children + index * _FANOUT).load(_FANOUT), maximum))

    def has_element_above(self, bound: float) -> Value:
        return is_any_lane_true(self._levels[-1].load(_FANOUT) > _to_keys(constant(bound, lanes=_FANOUT)))

    def pop(self) -> Value:
        """Remove the largest element, and return its index."""
        largest, index, path = _find_maximum(self._levels[-1].load(_FANOUT)), to_index(0), []
        for level in reversed(self._levels):
            address = level + index * _FANOUT
            group = address.load(_FANOUT)
            lane = find_first_true_lane(group.equals(largest))
            index = index * _FANOUT + lane.cast("zext", INT64)
            path.append((address, group, lane))
        key = constant(_REMOVED_KEY, INT32, _FANOUT)
        for address, group, lane in reversed(path):
            updated = select(create_lane_numbers(_FANOUT).equals(lane.broadcast(_FANOUT)), key, group)
            address.store(updated)
            key = _find_maximum(updated)
        return index


def _plan_levels(length: int) -> tuple[int, ...]:
    """Return where each level of a tree starts, from the leaves up, and where the last one ends."""
    bounds = [0]
    while len(bounds) == 1 or length > 1:
        length = ceil_div(length, _FANOUT)
        bounds.append(bounds[-1] + length * _FANOUT)
    return tuple(bounds)


def emit_top_k(
    task: Task,
    *,
    x: Ref,  # [row, column]
    output: Output,  # [field, row, rank]: the columns, and the bits of the elements
    length: Value,
    k: Value,
    level_bounds: tuple[Value, ...],
    partition: Partition,
) -> None:
    for row in loop(*partition.get_range(task.number)):
        tree = _MaxTree(task.scratch, level_bounds, x.at(row), length)
        for rank in loop(0, k):
            column = tree.pop()
            output.store(_SCALAR, [column.cast("trunc", INT32).broadcast(1)], 0, row, rank)
            output.store(_SCALAR, [x.load(1, row, column).reinterpret(INT32)], 1, row, rank)


def schedule_top_k(x: View, output: Output, thread_count: int) -> Launch:
    check_contiguous_rows(x)
    (row_count, length), k = x.shape, output.destination.shape[-1]
    cycles, level_bounds = row_count * (length + k * _POP_CYCLES), _plan_levels(length)
    partition = Partition.create(row_count, choose_task_count(cycles, thread_count))
    arguments = {
        "x": x,
        "output": output,
        "length": length,
        "k": k,
        "level_bounds": level_bounds,
        "partition": partition,
    }
    return Launch(emit_top_k, arguments, partition.part_count, "", scratch_bytes=4 * level_bounds[-1])


class _Boxes(NamedTuple):
    """Vectors with one box per lane."""

    top: Value
    left: Value
    bottom: Value
    right: Value
    area: Value
    label: Value

    @staticmethod
    def load(corners: Pointer, label: Value, lanes: int) -> _Boxes:
        """Return the box with these two opposite `corners` in every lane."""
        y0, x0, y1, x1 = (corners[index].broadcast(lanes) for index in range(4))
        top, left = minimum_or_nan(y0, y1), minimum_or_nan(x0, x1)
        bottom, right = maximum_or_nan(y0, y1), maximum_or_nan(x0, x1)
        return _Boxes(top, left, bottom, right, (bottom - top) * (right - left), label.broadcast(lanes))

    def find_overlaps(self, other: _Boxes, threshold: Value) -> Value:
        height = maximum(minimum(self.bottom, other.bottom) - maximum(self.top, other.top), 0.0)
        width = maximum(minimum(self.right, other.right) - maximum(self.left, other.left), 0.0)
        shared = height * width
        return (shared / (self.area + other.area - shared) > threshold) & self.label.equals(other.label)


def emit_suppression(
    task: Task,
    *,
    boxes: Ref,  # [box, coordinate]
    scores: Ref,  # [class, box]
    threshold: Ref,
    limit: Ref,
    output: Output,  # the indices of the kept scores, then zeros, and at the end their count
    counts: tuple[Value, Value, Value],  # of boxes, of scores per class, and of all scores
    capacity: Value,
    level_bounds: tuple[Value, ...],
) -> None:
    (box_count, class_size, score_count), lanes = counts, task.target.lanes
    tree = _MaxTree(task.scratch, level_bounds, scores.base, score_count)
    kept = [
        task.scratch + level_bounds[-1] + field * (capacity + lanes) for field in range(len(_Boxes._fields))
    ]
    max_count, count = minimum(limit.base.load().cast("sext", INT64), capacity), Variable(to_index(0))
    for _ in loop_while(lambda: (count.value < max_count) & tree.has_element_above(-math.inf), [count]):
        index = tree.pop()
        box = _Boxes.load(boxes.at(index % box_count), (index // class_size).cast("sitofp", FLOAT32), lanes)
        # The candidate is stored after the kept boxes, and stays there if none of them overlaps it.
        for field, vector in zip(kept, box, strict=True):
            (field + count.value).store(vector)
        output.store(_SCALAR, [index.cast("trunc", INT32).broadcast(1)], count.value)
        count.value += select(
            _overlaps_any(box, kept, count.value, maximum(threshold.load(lanes), 0.0)), 0, 1
        )
    for slot in loop(count.value, capacity + 1):
        value = select(slot < capacity, 0, count.value)
        output.store(_SCALAR, [value.cast("trunc", INT32).broadcast(1)], slot)


def _overlaps_any(box: _Boxes, kept: list[Pointer], count: Value, threshold: Value) -> Value:
    lanes = box.area.lanes or 1
    first, is_found = Variable(to_index(0)), Variable(to_index(0).equals(1))
    for _ in loop_while(lambda: (first.value < count) & ~is_found.value, [first, is_found]):
        others = _Boxes(*((field + first.value).load(lanes) for field in kept))
        is_kept = create_lane_numbers(lanes) < (count - first.value).cast("trunc", INT32).broadcast(lanes)
        is_found.value = is_any_lane_true(others.find_overlaps(box, threshold) & is_kept)
        first.value += lanes
    return is_found.value


def schedule_suppression(
    boxes: View, scores: View, threshold: View, limit: View, output: Output, lanes: int
) -> Launch:
    flat_scores, capacity = scores.reshape((scores.size,)), output.destination.size - 1
    check_contiguous_rows(boxes, flat_scores)
    level_bounds = _plan_levels(scores.size)
    arguments = {
        "boxes": boxes,
        "scores": flat_scores,
        "threshold": threshold.reshape((1,)).broadcast_to((lanes,)),
        "limit": limit,
        "output": output,
        "counts": (boxes.shape[0], scores.shape[-1], scores.size),
        "capacity": capacity,
        "level_bounds": level_bounds,
    }
    scratch_bytes = 4 * (level_bounds[-1] + len(_Boxes._fields) * (capacity + lanes))
    return Launch(emit_suppression, arguments, 1, "", scratch_bytes)

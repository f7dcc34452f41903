"""Evaluates a formula that reduces along each row, such as a softmax or a layer normalization.

Each reduction is one pass over the row, and a last pass stores the result.
"""

import math
import operator
from collections.abc import Callable

from mnnjax.lowering.kernels.codegen.builder import (
    INT32,
    Value,
    Variable,
    constant,
    create_lane_numbers,
    loop,
    minimum,
    reduce_lanes,
    select,
)
from mnnjax.lowering.kernels.codegen.formula import Formula, maximum_or_nan
from mnnjax.lowering.kernels.expressions import is_expression
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import Panel, Partition, choose_task_count, unravel_index
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows, merge_axes

MAX_ROW_LENGTH = 1 << 14  # a lane adds its terms in sequence, so a longer row would lose digits
_LONG_ROW_VECTORS = 4  # per iteration, which hides the latency of a reduction
REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "reduce_sum": (operator.add, 0),
    "reduce_max": (maximum_or_nan, -math.inf),
}


class _Row:
    """The values of a formula on one row. Its parameters are `arrays`, each [column]."""

    def __init__(self, task: Task, formula: Formula, arrays: list[Ref], lanes: int) -> None:
        self._steps = dict(enumerate(formula.steps, formula.parameter_count))
        self._arrays, self._lanes, self._scratch = arrays, lanes, task.scratch
        # The values that are equal in all columns.
        self._uniform = {index: each.load(lanes) for index, each in enumerate(arrays) if not each.strides[-1]}
        self._saved_index: int | None = None  # of the exponential that is in the scratch memory

    def evaluate(self, index: int, column: Value, known: dict[int, Value]) -> Value:
        if index in self._uniform:
            return self._uniform[index]
        if index not in known:
            known[index] = self._compute(index, column, known)
        return known[index]

    def _compute(self, index: int, column: Value, known: dict[int, Value]) -> Value:
        if index < len(self._arrays):
            return self._arrays[index].load(self._lanes, column)
        if index == self._saved_index:
            return (self._scratch + column).load(self._lanes)
        step = self._steps[index]
        value = step.emit(*(self.evaluate(each, column, known) for each in step.inputs))
        if step.primitive == "exp" and self._saved_index is None:
            (self._scratch + column).store(value)
            self._saved_index = index
        return value

    def compute_uniform_values(self, length: Value) -> None:
        for index, step in self._steps.items():
            if step.primitive in REDUCTIONS:
                self._uniform[index] = self._reduce(step.inputs[0], length, *REDUCTIONS[step.primitive])
            elif all(each in self._uniform for each in step.inputs):
                self._uniform[index] = step.emit(*(self._uniform[each] for each in step.inputs))

    def _reduce(self, index: int, length: Value, combine: Callable[..., Value], identity: float) -> Value:
        lanes = self._lanes
        total = Variable(constant(identity, lanes=lanes))
        for first in loop(0, length, lanes, carry=[total]):
            column = minimum(first, length - lanes)
            terms = self.evaluate(index, column, {})
            if combine is operator.add:  # the last vector may overlap the one before it
                overlap = (first - column).cast("trunc", INT32).broadcast(lanes)
                terms = select(create_lane_numbers(lanes) >= overlap, terms, identity)
            total.value = combine(total.value, terms)
        padded_lanes = [min(lane, lanes) for lane in range(1 << (lanes - 1).bit_length())]
        padded = total.value.shuffle(padded_lanes, constant(identity, lanes=lanes))
        return reduce_lanes(padded, combine).shuffle([0] * lanes)


def emit_rowwise(
    task: Task,
    *,
    panel: Panel,
    x: Ref,  # [rows..., column]
    output: Output,  # likewise
    row_shape: tuple[Value, ...],
    row_length: Value,
    partitions: tuple[Partition],
) -> None:
    formula = output.epilogue
    for flat_row in loop(*partitions[0].get_range(task.number)):
        indices = unravel_index(flat_row, row_shape)
        destination, *operands = output.index(*indices).arrays
        row = _Row(task, formula, [x.index(*indices), *operands], panel.lanes)
        row.compute_uniform_values(row_length)
        if not destination.strides[-1]:  # one result per row
            destination.base.store(row.evaluate(formula.result_index, row_length, {}).shuffle([0]))
            continue
        for first in loop(0, row_length, panel.lanes):
            column = minimum(first, row_length - panel.lanes)
            destination.store(row.evaluate(formula.result_index, column, {}), column)


def schedule_rowwise(x: View, output: Output, target: Target, thread_count: int) -> Launch:
    """`x` has the shape of `output`, whose epilogue may reduce along the last axis."""
    check_contiguous_rows(x)
    row_shape, row_length = merge_axes([x, *output.arrays], range(len(x.shape) - 1)) or (1,), x.shape[-1]
    is_long = not is_expression(row_length) and row_length >= 2 * _LONG_ROW_VECTORS * target.lanes
    panel = Panel.fit(row_length, 1, target.lanes * (_LONG_ROW_VECTORS if is_long else 1))
    row_count = math.prod(row_shape)
    cycles = row_count * (40 + 12 * row_length / min(panel.lanes, target.lanes))
    partition = Partition.create(row_count, choose_task_count(cycles, thread_count))
    arguments = {
        "panel": panel,
        "x": x.reshape((*row_shape, row_length)),
        "output": output.reshape((*row_shape, row_length)),
        "row_shape": row_shape,
        "row_length": row_length,
        "partitions": (partition,),
    }
    return Launch(emit_rowwise, arguments, partition.part_count, "", scratch_bytes=4 * row_length)

"""Applies an epilogue to a strided array: a copy, or elementwise work that no heavier kernel can take."""

import math

from mnnjax.lowering.kernels.codegen.builder import Value, loop, minimum
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import (
    Panel,
    Partition,
    choose_task_count,
    count_tasks,
    get_task_ranges,
    partition_axes,
    unravel_index,
)
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows, merge_axes


def emit_elementwise(
    task: Task,
    *,
    panel: Panel,
    x: Ref,  # [batch..., row, column]
    output: Output,  # likewise
    batch_shape: tuple[Value, ...],
    partitions: tuple[Partition, Partition, Partition],
) -> None:
    batches, rows, columns = get_task_ranges(task.number, *partitions)
    for batch in loop(*batches):
        indices = unravel_index(batch, batch_shape)
        for row in loop(*rows):
            inputs, results = x.index(*indices, row), output.index(*indices, row)
            for first in loop(*columns, panel.width):
                column = minimum(first, partitions[2].size - panel.width)
                results.store(panel, [inputs.load(panel.lanes, column)], column)


def schedule_elementwise(x: View, output: Output, target: Target, thread_count: int) -> Launch:
    """`x` has the shape of `output`."""
    shape = merge_axes([x, *output.arrays], range(len(x.shape)))
    strides = x.reshape(shape).strides
    is_scattered = 1 not in strides and any(strides[-1:])  # otherwise `x` has rows, or can be transposed
    if not shape or is_scattered or any(view.reshape(shape).strides[-1] > 1 for view in output.arrays):
        shape = (*shape, 1)  # a column of a wider array
    shape = (1,) * (2 - len(shape)) + shape
    x, output = x.reshape(shape), output.reshape(shape)
    if x.strides[-1]:
        check_contiguous_rows(x)
    panel = Panel.fit(shape[-1], 1, target.lanes)
    cycles = x.size / panel.lanes * (2 + len(output.epilogue.steps))
    axes = (math.prod(shape[:-2]), 1), (shape[-2], 1), (shape[-1], panel.width)
    partitions = partition_axes(choose_task_count(cycles, thread_count), *axes)
    arguments = {
        "panel": panel,
        "x": x,
        "output": output,
        "batch_shape": shape[:-2],
        "partitions": tuple(partitions),
    }
    return Launch(emit_elementwise, arguments, count_tasks(*partitions), "")

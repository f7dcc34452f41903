"""Copies an array whose contiguous axis differs from the destination's, in blocks that fit the registers."""

import math
from dataclasses import dataclass

from mnnjax.lowering.kernels.codegen.builder import Value, loop, minimum
from mnnjax.lowering.kernels.expressions import fit_width, select_if_greater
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
from mnnjax.lowering.kernels.view import LayoutError, View, merge_axes

_MAX_BLOCK_SIZE = 8
_STRIP_ROWS = 128  # read in one run, while their destination lines stay in the cache
_TASK_STEP = 32  # tasks share few cache lines


@dataclass(frozen=True)
class _Block:
    row_count: int
    column_count: int


def _transpose_block(columns: list[Value]) -> list[Value]:
    """Return the rows of a matrix. That takes n interleavings of the halves of a list of 2 ** n vectors."""
    column_count, row_count = len(columns), columns[0].lanes or 1
    vectors = columns + columns[-1:] * ((1 << (column_count - 1).bit_length()) - column_count)
    half, width = len(vectors) // 2, max(len(vectors), 1 << (row_count - 1).bit_length())
    vectors = [vector.shuffle([min(lane, row_count - 1) for lane in range(width)]) for vector in vectors]
    interleaved = [lane + side for lane in range(width) for side in (0, width)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [
            a.shuffle(mask, b) for a, b in pairs for mask in (interleaved[:width], interleaved[width:])
        ]
    starts = (divmod(row * len(vectors), width) for row in range(row_count))
    return [vectors[index].shuffle(range(lane, lane + column_count)) for index, lane in starts]


def emit_transpose(
    task: Task,
    *,
    block: _Block,
    x: Ref,  # [batch..., column, row]
    output: Output,  # [batch..., row, column]
    batch_shape: tuple[Value, ...],
    partitions: tuple[Partition, Partition, Partition],
) -> None:
    batches, (first_row, row_stop), (first_column, column_stop) = get_task_ranges(task.number, *partitions)
    last_row, last_column = partitions[1].size - block.row_count, partitions[2].size - block.column_count
    panel = Panel(block.column_count, block.column_count)
    for batch in loop(*batches):
        indices = unravel_index(batch, batch_shape)
        for row_strip in loop(first_row, row_stop, _STRIP_ROWS):
            for first in loop(first_column, column_stop, block.column_count):
                column = minimum(first, last_column)
                for next_row in loop(row_strip, minimum(row_strip + _STRIP_ROWS, row_stop), block.row_count):
                    row = minimum(next_row, last_row)
                    inputs = x.index(*indices).shift(column, row)
                    results = output.index(*indices).shift(row, column)
                    columns = [inputs.load(block.row_count, index, 0) for index in range(block.column_count)]
                    for index, vector in enumerate(_transpose_block(columns)):
                        results.store(panel, [vector], index, 0)


def schedule_transpose(x: View, output: Output, target: Target, thread_count: int) -> Launch:
    """`x` has the shape of `output`, whose last axis is contiguous."""
    shape = merge_axes([x, *output.arrays], range(len(x.shape)))
    x, output = x.reshape(shape), output.reshape(shape)
    if 1 not in x.strides[:-1]:
        raise LayoutError(f"expected a contiguous axis, got the strides {x.strides}")
    row_axis, column_axis = x.strides.index(1), len(shape) - 1
    batch_axes = [axis for axis in range(column_axis) if axis != row_axis]
    batch_shape = tuple(shape[axis] for axis in batch_axes)
    row_count, column_count = shape[row_axis], shape[column_axis]
    block_size = min(target.lanes, _MAX_BLOCK_SIZE)
    block = _Block(fit_width(row_count, block_size), fit_width(column_count, block_size))

    task_count = choose_task_count(x.size, thread_count)
    axes = [(math.prod(batch_shape), 1), (row_count, _TASK_STEP), (column_count, _TASK_STEP)]
    batches, columns, rows = partition_axes(task_count, axes[0], axes[2], axes[1])
    batches, rows, columns = select_if_greater(
        column_count, row_count, [batches, rows, columns], partition_axes(task_count, *axes)
    )
    arguments = {
        "block": block,
        "x": x.transpose([*batch_axes, column_axis, row_axis]),
        "output": output.map(lambda view: view.transpose([*batch_axes, row_axis, column_axis])),
        "batch_shape": batch_shape,
        "partitions": (batches, rows, columns),
    }
    description = f"{block.row_count}x{block.column_count} blocks"
    return Launch(emit_transpose, arguments, count_tasks(batches, rows, columns), description)

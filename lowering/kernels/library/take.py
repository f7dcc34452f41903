"""Gathers slices along one axis, as an embedding does, or sums several with weights, as resizing does."""

from collections.abc import Sequence

from mnnjax.lowering.kernels.codegen.builder import INT64, Value, loop, maximum, minimum, multiply_add, select
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tiling import (
    Panel,
    Partition,
    choose_task_count,
    count_tasks,
    get_task_ranges,
    partition_axes,
)
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows


def emit_take(
    task: Task,
    *,
    panel: Panel,
    fills_zeros: bool,
    x: Ref,  # [batch, source row, column]
    indices: tuple[Ref, ...],  # [row], for each tap
    weights: tuple[Ref, ...],  # likewise; a single tap has none
    output: Output,  # [batch, row, column]
    last_source_row: Value,
    column_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    batches, rows = get_task_ranges(task.number, *partitions)
    for batch in loop(*batches):
        for row in loop(*rows):
            row_indices = [each.at(row).load().cast("sext", INT64) for each in indices]
            source_rows = [minimum(maximum(index, 0), last_source_row) for index in row_indices]
            inputs, results = [x.index(batch, each) for each in source_rows], output.index(batch, row)
            factors = [each.at(row).load().broadcast(panel.lanes) for each in weights]
            for first in loop(0, column_count, panel.width):
                column = minimum(first, column_count - panel.width)
                vector, *others = (each.load(panel.lanes, column) for each in inputs)
                vector = vector * factors[0] if factors else vector
                for other, factor in zip(others, factors[1:], strict=True):
                    vector = multiply_add(other, factor, vector)
                vector = select(row_indices[0].equals(source_rows[0]), vector, 0.0) if fills_zeros else vector
                results.store(panel, [vector], column)


def schedule_take(
    x: View,
    indices: Sequence[View],
    weights: Sequence[View],
    fills_zeros: bool,
    output: Output,
    target: Target,
    thread_count: int,
) -> Launch:
    """The views have the axes that `emit_take` lists. An index out of bounds is clamped, or gives zeros."""
    check_contiguous_rows(x)
    batch_count, row_count, column_count = output.destination.shape
    panel = Panel.fit(column_count, 1, target.lanes)
    cycles = output.destination.size / panel.lanes * (1 + len(indices) + len(output.epilogue.steps))
    partitions = partition_axes(choose_task_count(cycles, thread_count), (batch_count, 1), (row_count, 1))
    arguments = {
        "panel": panel,
        "fills_zeros": fills_zeros,
        "x": x,
        "indices": tuple(indices),
        "weights": tuple(weights),
        "output": output,
        "last_source_row": x.shape[1] - 1,
        "column_count": column_count,
        "partitions": tuple(partitions),
    }
    return Launch(emit_take, arguments, count_tasks(*partitions), "")

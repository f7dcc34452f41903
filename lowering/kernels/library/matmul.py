"""Batched matrix multiplication. Rows and terms may span several axes, so it is also a convolution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import (
    INT64,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    loop,
    loop_while,
    minimum,
    select,
)
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.expressions import max_size, min_size, select_if_greater
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tile import Tile, choose_tile
from mnnjax.lowering.kernels.library.tiling import (
    Partition,
    choose_task_count,
    count_tasks,
    get_task_ranges,
    partition_axes,
    unravel_index,
)
from mnnjax.lowering.kernels.library.weights import get_packed, pack_panels
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import OffsetTable, View, check_contiguous_rows, merge_axes

_MAX_BLOCK_ROWS = 256
_MIN_TILES_PER_PANEL = 4  # each time that it is loaded
_STORE_TERMS = 8  # storing a tile takes about as long as this many terms
_BYTES_PER_CYCLE = 16  # at which weights are read
_L1_BYTES, _L2_BYTES = 16 << 10, 192 << 10  # the parts of each cache that one operand may fill


def emit_matmul(
    task: Task,
    *,
    tile: Tile,
    x: Ref,  # [batch..., rows...]: the first term of each row
    term_offsets: Ref | None,  # [step]: the first term of each step, within a row that is not contiguous
    weights: Ref,  # [batch..., panel, term, lane] if packed, or else [batch..., term, column]
    is_packed: bool,
    output: Output,  # [batch..., row, column]
    batch_shape: tuple[Value, ...],
    row_shape: tuple[Value, ...],
    column_count: Value,
    step_count: Value,
    block_rows: Value,
    partitions: tuple[Partition, Partition, Partition],
) -> None:
    """Each panel of weights stays in the cache while it meets one block of rows."""
    batches, panels, (first_row, row_stop) = get_task_ranges(task.number, *partitions)
    panel_size = step_count * (tile.unroll * tile.packed_width)
    for block in loop(first_row, row_stop, block_rows):
        block_size = minimum(row_stop - block, block_rows)
        get_row_offset = _locate_rows(x.strides[len(batch_shape) :], row_shape, block, block_size)
        for batch in loop(*batches):
            indices = unravel_index(batch, batch_shape)
            inputs, matrix, results = x.at(*indices), weights.index(*indices), output.index(*indices)
            for panel_index in loop(*panels):
                column = tile.panel.get_start(panel_index, column_count)
                if is_packed:
                    panel = matrix.at(panel_index)
                else:
                    panel = _pack_panel(tile, matrix.shift(0, column), step_count * tile.unroll, task.scratch)
                # The first tiles each prefetch a part of the next panel.
                prefetch_offset = Variable(panel_size)
                for first in loop(0, block_size, tile.row_count, carry=[prefetch_offset]):
                    # A partial tile repeats its last row.
                    rows = [minimum(first + index, block_size - 1) for index in range(tile.row_count)]
                    sums = tile.multiply(
                        [inputs + get_row_offset(row) for row in rows],
                        panel,
                        step_count,
                        lambda step: term_offsets.at(step).load() if term_offsets else step * tile.unroll,
                        panel + select(prefetch_offset.value < 2 * panel_size, prefetch_offset.value, 0),
                    )
                    results.shift(block, column).store_rows(tile.panel, sums, rows)
                    prefetch_offset.value += step_count * tile.packed_width


def _locate_rows(
    strides: Sequence[Value | int], shape: Sequence[Value], first: Value, count: Value
) -> Callable[[Value], Value]:
    """Return the function from a row's number in the block to its offset."""
    if len(shape) == 1:
        return lambda row: (first + row) * strides[0]
    offsets, row = allocate_stack(_MAX_BLOCK_ROWS, INT64), Variable(first)
    for _ in loop_while(lambda: row.value < first + count, [row]):
        indices = unravel_index(row.value, shape)
        start = sum(index * stride for index, stride in zip(indices, strides, strict=True))
        run_length = minimum(shape[-1] - indices[-1], first + count - row.value)
        for index in loop(0, run_length):
            offsets[row.value - first + index] = start + index * strides[-1]
        row.value += run_length
    return offsets.__getitem__


def _pack_panel(tile: Tile, matrix: Ref, term_count: Value, packed: Pointer) -> Pointer:
    for term in loop(0, term_count):
        for index, offset in enumerate(tile.panel.offsets):
            vector = matrix.load(tile.panel.lanes, term, offset)
            widened = vector.shuffle([lane % tile.panel.lanes for lane in range(tile.lanes)])
            (packed + term * tile.packed_width + index * tile.lanes).store(widened)
    return packed


@dataclass(frozen=True)
class MatmulOperands:
    """`output[batch..., rows..., column] = sum(x[batch..., rows..., terms...] * weights)`.

    Constant `weights` are [matrix, column, terms...], with one matrix per index of some leading batch axes.
    Others are a View of [batch..., term, column].
    """

    x: View
    weights: np.ndarray | View
    output: Output
    batch_rank: int
    dot_product: DotProduct | None = None  # with one, `x` and `weights` are words of several numbers

    @property
    def row_axes(self) -> range:
        return range(self.batch_rank, len(self.output.destination.shape) - 1)


def _pack_weights(weights: np.ndarray, tile: Tile, batch_shape: tuple[int, ...]) -> View:
    packed = get_packed(weights, pack_panels, tile.panel, tile.lanes)
    matrix_count, *matrix_shape = packed.shape
    repeated_shape = (matrix_count, math.prod(batch_shape) // matrix_count, *matrix_shape)
    repeated = packed.reshape((matrix_count, 1, *matrix_shape)).broadcast_to(repeated_shape)
    return repeated.reshape((*batch_shape, *matrix_shape))


def schedule_matmul(operands: MatmulOperands, target: Target, thread_count: int) -> Launch:
    x, weights, batch_rank = operands.x, operands.weights, operands.batch_rank
    *outer_shape, column_count = operands.output.destination.shape
    batch_shape = tuple(outer_shape[:batch_rank])
    batch_count, row_count = math.prod(batch_shape), math.prod(outer_shape[batch_rank:])
    row_shape = merge_axes([x], operands.row_axes) or (1,)
    term_shape = merge_axes([x], range(len(outer_shape), len(x.shape))) or (1,)
    term_count = math.prod(term_shape)
    x = x.reshape((*batch_shape, *row_shape, *term_shape))

    tile = choose_tile(
        row_count, column_count, term_shape[-1] if x.has_contiguous_rows else 1, target, operands.dot_product
    )
    term_offsets = None
    if len(term_shape) > 1 or not x.has_contiguous_rows:
        term_offsets = OffsetTable(term_shape, x.strides[-len(term_shape) :], tile.unroll).to_view()
    if is_packed := isinstance(weights, np.ndarray):
        weights = _pack_weights(weights, tile, batch_shape)
    else:
        check_contiguous_rows(weights)

    weight_bytes, output_bytes = 4 * term_count * column_count, 4 * row_count * column_count
    input_bytes = 4 * min_size(row_count * term_count, x.buffer_size)
    matrix_cycles = tile.count_cycles(row_count, column_count) * (term_count + _STORE_TERMS)
    task_count = choose_task_count(
        batch_count * (matrix_cycles + weight_bytes / _BYTES_PER_CYCLE), thread_count
    )
    panel_axis, row_axis = (ceil_div(column_count, tile.panel.width), 1), (row_count, tile.row_count)
    batches, panels, rows = partition_axes(task_count, (batch_count, 1), panel_axis, row_axis)
    if is_packed:  # threads share the weights or else the activations, whichever are smaller
        rows_first = partition_axes(task_count, row_axis, (batch_count, 1), panel_axis)
        rows, batches, panels = select_if_greater(
            weight_bytes, input_bytes + output_bytes, [rows, batches, panels], rows_first
        )

    block_rows = _MAX_BLOCK_ROWS  # each block packs the weights again
    if is_packed:  # with few weights, a block's inputs and outputs fit beside them
        l2_rows = max_size(_L2_BYTES * row_count // input_bytes, _MIN_TILES_PER_PANEL * tile.row_count)
        l1_rows = _L1_BYTES // 2 * row_count // (input_bytes + output_bytes)
        block_rows = select_if_greater(batch_count * weight_bytes, _L1_BYTES, l2_rows, l1_rows)
    block_rows = max_size(min_size(block_rows, _MAX_BLOCK_ROWS) // tile.row_count, 1) * tile.row_count

    row_rank = batch_rank + len(row_shape)
    arguments = {
        "tile": tile,
        "x": x[[slice(None)] * row_rank + [slice(1)] * len(term_shape)].reshape(x.shape[:row_rank]),
        "term_offsets": term_offsets,
        "weights": weights,
        "is_packed": is_packed,
        "output": operands.output.reshape((*batch_shape, row_count, column_count)),
        "batch_shape": batch_shape,
        "row_shape": row_shape,
        "column_count": column_count,
        "step_count": term_count // tile.unroll,
        "block_rows": block_rows,
        "partitions": (batches, panels, rows),
    }
    scratch_bytes = 0 if is_packed else 4 * term_count * tile.packed_width
    return Launch(emit_matmul, arguments, count_tasks(batches, panels, rows), str(tile), scratch_bytes)

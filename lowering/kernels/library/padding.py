"""Copies images into a constant border, so that a convolution needs no bounds checks."""

from mnnjax.lowering.kernels.codegen.builder import Index, Pointer, Value, loop, select, to_index
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.tiling import Partition, choose_task_count, unravel_index
from mnnjax.lowering.kernels.view import View, check_contiguous_rows


def _copy(source: Pointer | Value, destination: Pointer, count: Index, lanes: int) -> None:
    """Copy `count` floats. A `source` that is a scalar is repeated."""
    vector_stop = to_index(count) & -lanes
    for start, stop, width in ((0, vector_stop, lanes), (vector_stop, count, 1)):
        for index in loop(start, stop, width):
            vector = source.broadcast(width) if isinstance(source, Value) else (source + index).load(width)
            (destination + index).store(vector)


def emit_padding(
    task: Task,
    *,
    x: Ref,  # [image, plane, row, element]
    padded: Ref,  # likewise
    input_shape: tuple[Value, Value, Value],  # without the image axis
    padded_shape: tuple[Value, Value, Value],
    top: Value,
    left: Value,
    fill: Ref,
    partition: Partition,
) -> None:
    plane_count, height, width = input_shape
    _, padded_height, padded_width = padded_shape
    for flat_row in loop(*partition.get_range(task.number)):
        image, row, plane = unravel_index(flat_row, [0, padded_height, plane_count])
        copied = select((row >= top) & (row < top + height), width, 0)
        destination = padded.at(image, plane, row)
        _copy(fill.base.load(), destination, left, task.target.lanes)
        _copy(x.at(image, plane, row - top), destination + left, copied, task.target.lanes)
        _copy(fill.base.load(), destination + left + copied, padded_width - left - copied, task.target.lanes)


def schedule_padding(x: View, padded: View, top: int, left: int, fill: View, thread_count: int) -> Launch:
    """Both are [image, plane, row, element]. `top` counts rows, and `left` elements."""
    check_contiguous_rows(x)
    row_count = padded.size // padded.shape[-1]
    partition = Partition.create(row_count, choose_task_count(padded.size / 3, thread_count))
    arguments = {
        "x": x,
        "padded": padded,
        "input_shape": x.shape[1:],
        "padded_shape": padded.shape[1:],
        "top": top,
        "left": left,
        "fill": fill,
        "partition": partition,
    }
    return Launch(emit_padding, arguments, partition.part_count, "")

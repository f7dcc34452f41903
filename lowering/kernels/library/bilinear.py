"""Samples images bilinearly, at positions that are known at run time."""

from itertools import product
from typing import NamedTuple

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT32,
    INT64,
    POINTER,
    Index,
    Pointer,
    Value,
    allocate_stack,
    call_intrinsic,
    constant,
    loop,
    minimum,
    multiply_add,
    select,
    to_index,
)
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

_POINT_CYCLES, _VECTOR_CYCLES = 12, 3


class _Tap(NamedTuple):
    byte_offset: Value  # of a coordinate that is clamped to the axis
    weight: Value
    is_inside: Value


def _list_taps(positions: Value, size: Value, stride: Index) -> list[_Tap]:
    lanes = positions.lanes or 1
    floor, last = call_intrinsic("floor", positions), (size - 1).cast("sitofp", FLOAT32).broadcast(lanes)
    fraction, taps = positions - floor, []
    for pixel, weight in ((floor, 1.0 - fraction), (floor + 1.0, fraction)):
        index = select(pixel > 0.0, minimum(pixel, last), 0.0).cast("fptosi", INT32)  # NaN gives 0
        index = minimum(index, (size - 1).cast("trunc", INT32).broadcast(lanes)).cast("zext", INT64)
        offset = index * (4 * to_index(stride)).broadcast(lanes)
        taps.append(_Tap(offset, weight, (pixel >= 0.0) & (pixel <= last)))
    return taps


def emit_bilinear(
    task: Task,
    *,
    panel: Panel,  # of channels
    block: Panel,  # of points, whose corners are located together
    x: Ref,  # [image, row, column, channel]
    positions: tuple[Ref, Ref],  # [image, point]: rows and columns
    zeros: Ref | None,  # [channel]: a pixel outside the image, if that is not the edge's pixel
    output: Output,  # [image, point, channel]
    sizes: tuple[Value, Value],
    channel_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    images, points = get_task_ranges(task.number, *partitions)
    corners = [(allocate_stack(block.width, POINTER), allocate_stack(block.width)) for _ in range(4)]

    def broadcast_address(pointer: Pointer) -> Value:
        return pointer.address.cast("ptrtoint", INT64).broadcast(block.width)

    for image in loop(*images):
        for next_point in loop(*points, block.width):
            start = minimum(next_point, partitions[1].size - block.width)
            vectors = (each.load(block.width, image, start) for each in positions)
            taps = map(_list_taps, vectors, sizes, x.strides[1:3], strict=True)
            for (row, column), (addresses, weights) in zip(product(*taps), corners, strict=True):
                address = broadcast_address(x.at(image)) + row.byte_offset + column.byte_offset
                weight = row.weight * column.weight
                if zeros:
                    is_inside = row.is_inside & column.is_inside
                    address = select(is_inside, address, broadcast_address(zeros.base))
                    weight = select(is_inside, weight, 0.0)
                addresses.store(address)
                weights.store(weight)
            for lane in loop(next_point - start, block.width):
                terms = [
                    (Pointer(each[lane]), weights[lane].broadcast(panel.lanes)) for each, weights in corners
                ]
                for first in loop(0, channel_count, panel.width):
                    channel = minimum(first, channel_count - panel.width)
                    total = constant(0, lanes=panel.lanes)
                    for pixel, weight in terms:
                        total = multiply_add((pixel + channel).load(panel.lanes), weight, total)
                    output.store(panel, [total], image, start + lane, channel)


def schedule_bilinear(
    x: View,
    positions: tuple[View, ...],
    zeros_outside: bool,
    output: Output,
    target: Target,
    thread_count: int,
) -> Launch:
    """The views have the axes that `emit_bilinear` lists."""
    check_contiguous_rows(x, *positions)
    image_count, point_count, channel_count = output.destination.shape
    panel = Panel.fit(channel_count, 1, target.lanes)
    block = Panel.fit(point_count, 1, target.lanes)
    cycles = image_count * point_count * (_POINT_CYCLES + _VECTOR_CYCLES * channel_count / panel.width)
    partitions = partition_axes(
        choose_task_count(cycles, thread_count), (image_count, 1), (point_count, block.width)
    )
    arguments = {
        "panel": panel,
        "block": block,
        "x": x,
        "positions": positions,
        "zeros": View.of_constant(np.zeros(channel_count, np.float32)) if zeros_outside else None,
        "output": output,
        "sizes": x.shape[1:3],
        "channel_count": channel_count,
        "partitions": tuple(partitions),
    }
    return Launch(emit_bilinear, arguments, count_tasks(*partitions), "")

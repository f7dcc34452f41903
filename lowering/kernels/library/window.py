"""Sliding windows over each channel on its own: depthwise convolution, and pooling by maximum or sum."""

import math
from dataclasses import dataclass
from itertools import groupby, product
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from mnnjax.lowering.integers import ceil_div, compute_dilated_size
from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT32,
    Index,
    Pointer,
    Value,
    Variable,
    allocate_stack,
    constant,
    forbid_reordering,
    loop,
    maximum,
    minimum,
    multiply_add,
    select,
    to_index,
)
from mnnjax.lowering.kernels.codegen.formula import maximum_or_nan
from mnnjax.lowering.kernels.expressions import (
    get_nominal,
    is_expression,
    max_size,
    min_size,
    select_if_greater,
    truncate,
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
    unravel_index,
)
from mnnjax.lowering.kernels.library.weights import get_packed, pack_panels
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

if TYPE_CHECKING:
    from mnnjax.lowering.algorithms.windows import Window

type Reduction = Literal["depthwise", "max", "sum"]

_TAP_CYCLES, _STORE_CYCLES = 0.7, 3  # per vector
_MAX_UNROLLED_TAPS = 7
_MAX_STRIP_PIXELS = 8


class Axis(NamedTuple):
    """The window along one spatial axis. The fields are integers in a launch, and Values in a kernel."""

    input_size: Any
    output_size: Any
    tap_count: Any
    stride: Any
    dilation: Any
    padding: Any

    def get_origin(self, output_index: Value) -> Value:
        """Return the input index of an output's first tap."""
        return output_index * self.stride - self.padding

    def get_taps(self, output_index: Value) -> tuple[Value, Value]:
        """Return the range of an output's taps that are not in the padding."""
        origin = self.get_origin(output_index)
        first, stop = (ceil_div(maximum(edge - origin, 0), self.dilation) for edge in (0, self.input_size))
        return first, minimum(stop, self.tap_count)


def create_axes(window: Window, input_sizes: tuple[int, ...]) -> tuple[Axis, ...]:
    fields = input_sizes, window.outputs, window.kernel, window.strides, window.dilations, window.padding_low
    return tuple(Axis(*map(truncate, values)) for values in zip(*fields, strict=True))


@dataclass(frozen=True)
class _Strip:
    """`pixel_count` outputs of one panel in one row. With unrolled taps, they share their loads."""

    reduction: Reduction
    panel: Panel
    pixel_count: int = 1
    unrolled_taps: int = 0  # all the taps of a row, or else 0
    stride: int = 1  # in input columns of the strip
    is_dilated: bool = False  # its outputs and its input columns are one dilation apart
    edge_count: int = 0  # the input columns at each end that may be padding
    covers_row: bool = False  # at every input size, so that no column is computed singly

    @property
    def uses(self) -> list[tuple[int, int, int]]:
        """Each input column's number, with a pixel and the tap that read it."""
        pairs = product(range(self.pixel_count), range(self.unrolled_taps or 1))
        return sorted((pixel * self.stride + tap, pixel, tap) for pixel, tap in pairs)

    def accumulate(
        self, sums: list[list[Variable]], columns: dict[int, _Column], x: Pointer, weights: Pointer | None
    ) -> None:
        """Add the next taps. Each input vector is loaded once, for all the pixels that read it."""
        lanes = self.panel.lanes
        for index, offset in enumerate(self.panel.offsets):
            if weights is not None:
                factors = [
                    (weights + (tap * self.panel.vector_count + index) * lanes).load(lanes)
                    for tap in range(self.unrolled_taps or 1)
                ]
            for number, uses in groupby(self.uses, itemgetter(0)):
                value = columns[number].load(x + offset, lanes)
                for _, pixel, tap in uses:
                    total = sums[pixel][index]
                    if self.reduction == "depthwise":
                        total.value = multiply_add(value, factors[tap], total.value)
                    elif self.reduction == "max":
                        total.value = maximum_or_nan(total.value, value)
                    else:
                        total.value += value
                forbid_reordering()


class _Column(NamedTuple):
    offset: Value
    mask: Pointer | None = None  # of a column that may be padding, where its bits are 0

    def load(self, x: Pointer, lanes: int) -> Value:
        value = (x + self.offset).load(lanes)
        if self.mask is None:
            return value
        return (value.reinterpret(INT32) & self.mask.load(lanes)).reinterpret(FLOAT32)


@dataclass(frozen=True)
class _Line:
    """One row of outputs."""

    x: Ref  # [row, column, channel], from the row of the first tap
    weights: Ref | None
    output: Output  # [column, channel]
    vertical: Axis
    horizontal: Axis
    row_taps: tuple[Value, Value]
    channel_count: Value
    panels: tuple[Value, Value]

    def _locate_columns(self, strip: _Strip, origin: Value) -> dict[int, _Column]:
        """A column in the padding reads the nearest pixel, which can't change a maximum."""
        axis, columns, last = self.horizontal, {}, strip.uses[-1][0]
        spacing = axis.dilation if strip.is_dilated else 1 if strip.unrolled_taps else axis.stride
        for number in dict.fromkeys(use[0] for use in strip.uses):
            if strip.edge_count <= number <= last - strip.edge_count:
                columns[number] = _Column(self.x.strides[1] * spacing * to_index(number))
                continue
            index, mask = origin + number * spacing, None
            nearest = minimum(maximum(index, 0), axis.input_size - 1)
            if strip.reduction != "max":
                mask = allocate_stack(strip.panel.lanes, INT32)
                mask.store(nearest.equals(index).cast("sext", INT32).broadcast(strip.panel.lanes))
            columns[number] = _Column((nearest - origin) * self.x.strides[1], mask)
        return columns

    def compute(self, strip: _Strip, column: Value, column_taps: tuple[Index, Index]) -> None:
        initial = constant(-math.inf if strip.reduction == "max" else 0, lanes=strip.panel.lanes)
        row_step = self.vertical.dilation * self.x.strides[0]
        column_step = self.horizontal.dilation * self.x.strides[1]
        origin = self.horizontal.get_origin(column)
        window, columns = self.x.at(0, origin), self._locate_columns(strip, origin)
        tap_size = strip.panel.vector_count * strip.panel.lanes
        for panel_index in loop(*self.panels):
            channel = strip.panel.get_start(panel_index, self.channel_count)
            inputs, weights = window + channel, self.weights.index(panel_index) if self.weights else None
            sums = [[Variable(initial) for _ in strip.panel.offsets] for _ in range(strip.pixel_count)]
            carry = [total for pixel_sums in sums for total in pixel_sums]
            for i in loop(*self.row_taps, carry=carry):
                row_inputs, row_weights = inputs + i * row_step, weights.at(i) if weights else None
                for j in [to_index(0)] if strip.unrolled_taps else loop(*column_taps, carry=carry):
                    factors = row_weights + j * tap_size if row_weights else None
                    strip.accumulate(sums, columns, row_inputs + j * column_step, factors)
            results = self.output.shift(column, channel)
            for pixel, pixel_sums in enumerate(sums):
                index = pixel * self.horizontal.dilation if strip.is_dilated else pixel
                results.store(strip.panel, [total.value for total in pixel_sums], index, 0)

    def compute_strips(self, strip: _Strip, first: Value, stop: Value) -> None:
        """Compute the output columns from `first` to `stop`. The last strip overlaps the one before it."""
        step = self.horizontal.dilation if strip.is_dilated else 1
        for start in loop(first, first + step) if strip.is_dilated else [first]:
            count = ceil_div(maximum(stop - start, 0), step)
            for index in loop(0, count, strip.pixel_count):
                column = minimum(index, count - strip.pixel_count) * step + start
                self.compute(strip, column, (0, self.horizontal.tap_count))

    def compute_other_columns(self, strip: _Strip, first: Value, stop: Value) -> None:
        for index in loop(0, self.horizontal.output_size - (stop - first)):
            column = select(index < first, index, index + stop - first)
            self.compute(_Strip(strip.reduction, strip.panel), column, self.horizontal.get_taps(column))


def emit_window(
    task: Task,
    *,
    strip: _Strip,
    x: Ref,  # [image, row, column, channel]
    weights: Ref | None,  # [panel, row tap, column tap, lane]
    output: Output,  # [image, row, column, channel]
    vertical: Axis,
    horizontal: Axis,
    strip_columns: tuple[Value, Value],  # the range of output columns that strips cover
    channel_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    panels, rows = get_task_ranges(task.number, *partitions)
    for flat_row in loop(*rows):
        image, row = unravel_index(flat_row, [0, vertical.output_size])
        inputs, results = x.index(image).shift(vertical.get_origin(row)), output.index(image, row)
        line = _Line(
            inputs, weights, results, vertical, horizontal, vertical.get_taps(row), channel_count, panels
        )
        if strip.pixel_count > 1 or strip.unrolled_taps:
            line.compute_strips(strip, *strip_columns)
        if not strip.covers_row:
            line.compute_other_columns(strip, *strip_columns)


def _find_interior(axis: Axis) -> tuple[int, int]:
    first = max_size(ceil_div(axis.padding, axis.stride), 0)
    last_origin = axis.input_size - compute_dilated_size(axis.tap_count, axis.dilation)
    return first, min_size((last_origin + axis.padding) // axis.stride + 1, axis.output_size)


def _find_max_padding(axis: Axis) -> int:
    end = (axis.output_size - 1) * axis.stride + compute_dilated_size(axis.tap_count, axis.dilation)
    return max_size(axis.padding, end - axis.padding - axis.input_size)


def _find_strip_columns(strip: _Strip, axis: Axis) -> tuple[int, int]:
    """Unrolled strips cover the whole row if it fits them. Others cover the columns that read no padding."""
    if strip.unrolled_taps:
        columns = select_if_greater(
            strip.pixel_count * axis.dilation, axis.output_size, (0, 0), (0, axis.output_size)
        )
        return select_if_greater(_find_max_padding(axis), strip.edge_count * axis.dilation, (0, 0), columns)
    first, stop = _find_interior(axis) if strip.pixel_count > 1 else (0, 0)
    return select_if_greater(strip.pixel_count, stop - first, (0, 0), (first, stop))


def _choose_strip(reduction: Reduction, channel_count: int, axis: Axis, target: Target) -> _Strip:
    if not is_expression(axis.output_size) and axis.output_size == 1:  # only channels give independent sums
        return _Strip(reduction, Panel.fit(channel_count, 4, target.lanes))
    is_narrow = not is_expression(channel_count) and channel_count < 8 * target.lanes
    wastes_lanes = is_narrow and 0 < channel_count % (2 * target.lanes) <= target.lanes
    # With few registers, long strips of one vector cover a short row with less overlap.
    is_short = get_nominal(axis.output_size) <= 2 * _MAX_STRIP_PIXELS and target.register_count <= 16
    panel = Panel.fit(channel_count, 1 if wastes_lanes or is_short else 2, target.lanes)
    if strip := _choose_unrolled_strip(reduction, panel, axis, target):
        return strip
    first, stop = map(get_nominal, _find_interior(axis))
    return _Strip(reduction, panel, _choose_pixel_count(stop - first, panel, 1, target))


def _choose_pixel_count(width: int, panel: Panel, tap_count: int, target: Target) -> int:
    """The taps, an input and its mask take a register each."""
    limit = min((target.register_count - tap_count - 2) // panel.vector_count, width, _MAX_STRIP_PIXELS)
    return min(range(max(limit, 1), 0, -1), key=lambda count: ceil_div(width, count) * (count + 1))


def _choose_unrolled_strip(reduction: Reduction, panel: Panel, axis: Axis, target: Target) -> _Strip | None:
    taps, stride, dilation = axis.tap_count, axis.stride, axis.dilation
    if is_expression(taps, stride, dilation) or taps > _MAX_UNROLLED_TAPS:
        return None
    if dilation > 1 and (stride > 1 or reduction == "max"):
        return None
    padding = _find_max_padding(axis)
    edge_count = taps // 2 if is_expression(padding) or padding > 0 else 0
    pixel_count = _choose_pixel_count(get_nominal(axis.output_size) // dilation, panel, taps, target)
    if get_nominal(padding) > edge_count * dilation or get_nominal(axis.output_size) < dilation:
        return None
    covers_row = not is_expression(padding, axis.output_size)
    return _Strip(reduction, panel, pixel_count, taps, stride, dilation > 1, edge_count, covers_row)


def schedule_window(
    reduction: Reduction,
    x: View,
    weight: np.ndarray | None,
    output: Output,
    window: Window,
    target: Target,
    thread_count: int,
) -> Launch:
    """`x` is [image, row, column, channel], and `weight` is [channel, row tap, column tap]."""
    check_contiguous_rows(x)
    image_count, *input_sizes, channel_count = x.shape
    vertical, horizontal = create_axes(window, tuple(input_sizes))
    strip = _choose_strip(reduction, channel_count, horizontal, target)
    weights = None
    if weight is not None:
        packed = get_packed(weight[None], pack_panels, strip.panel, strip.panel.lanes)
        weights = packed.reshape((packed.shape[1], *window.kernel, packed.shape[-1]))

    cycles = output.destination.size / target.lanes * (math.prod(window.kernel) * _TAP_CYCLES + _STORE_CYCLES)
    task_count = choose_task_count(cycles, thread_count)
    panel_axis = ceil_div(channel_count, strip.panel.width), 1
    row_axis = image_count * vertical.output_size, 1
    panels, rows = select_if_greater(  # as a matmul on this map splits its work
        channel_count,
        4 * math.prod(x.shape[:-1]),
        partition_axes(min_size(task_count, thread_count), panel_axis, row_axis),
        partition_axes(task_count, row_axis, panel_axis)[::-1],
    )
    arguments = {
        "strip": strip,
        "x": x,
        "weights": weights,
        "output": output,
        "vertical": vertical,
        "horizontal": horizontal,
        "strip_columns": _find_strip_columns(strip, horizontal),
        "channel_count": channel_count,
        "partitions": (panels, rows),
    }
    description = f"{reduction} in {strip.pixel_count}x{strip.panel.width} strips"
    return Launch(emit_window, arguments, count_tasks(panels, rows), description)

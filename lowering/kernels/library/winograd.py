"""Winograd's convolution.

A block of image patches is transformed, multiplied by the transformed weights at each position of a patch,
and transformed back, all in scratch memory that stays in the cache. With a dilation, the pixels of a patch
are that far apart, and the patches interleave.
"""

import functools
import math
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mnnjax.frontend.io.derivation import derive
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import (
    Pointer,
    Value,
    Variable,
    constant,
    is_any_lane_true,
    loop,
    minimum,
    multiply_add,
    select,
    to_index,
    when,
)
from mnnjax.lowering.kernels.expressions import max_size, min_size, select_if_greater
from mnnjax.lowering.kernels.launch import Launch, Ref, Task, allocate_array
from mnnjax.lowering.kernels.library.integer_transform import pack_transformed_integers, to_sums
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.tile import CACHE_LINE_FLOATS
from mnnjax.lowering.kernels.library.tiling import (
    MAX_TASKS_PER_THREAD,
    Panel,
    Partition,
    count_tasks,
    get_task_ranges,
    unravel_index,
)
from mnnjax.lowering.kernels.library.toom_cook import Transform
from mnnjax.lowering.kernels.library.weights import get_packed, pack_panels
from mnnjax.lowering.kernels.library.window import Axis, create_axes
from mnnjax.lowering.kernels.library.winograd_plan import Phases, Plan, count_patches
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

if TYPE_CHECKING:
    from mnnjax.lowering.algorithms.windows import Window

_PACKING_WIDTH = 128  # for wider products BLAS starts threads, which then spin beside the kernels
_BLOCK_BYTES = 320 << 10  # of scratch memory
_MIN_BLOCK_PATCHES = 24  # each weight is used this often once it is loaded


class _Layer(NamedTuple):
    """The fields are Views and integers in a launch, and Refs and Values in a kernel."""

    x: Any  # [image, row, column, channel]
    padding: Any  # [channel]: a pixel outside the image
    weights: Any  # [position, panel, phase and channel, lane]
    taps: Any  # [tap, panel, phase and channel, lane]: the weights before their transform, if they are floats
    vertical: Axis
    horizontal: Axis
    channel_count: Any
    filter_count: Any

    def get_dilations(self, plan: Plan) -> tuple[Any, Any]:
        return (self.vertical.dilation, self.horizontal.dilation) if plan.is_dilated else (1, 1)

    def get_pixel(self, image: Value, row: Value, column: Value) -> Pointer:
        """Return the address of an input pixel, or of one in the padding."""
        is_inside = (row >= 0) & (row < self.vertical.input_size)
        is_inside &= (column >= 0) & (column < self.horizontal.input_size)
        return Pointer(select(is_inside, self.x.at(image, row, column).address, self.padding.base.address))


def emit_winograd(
    task: Task,
    *,
    plan: Plan,
    layer: _Layer,
    output: Output,  # [image, row, column, filter]
    block_patches: Value,
    input_stride: Value,  # between the positions of the transformed inputs
    product_stride: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    # Both are [position, patch in the block, channel].
    inputs = Ref(task.scratch, (input_stride, layer.channel_count * plan.phase_count, 1))
    products = Ref(inputs.at(plan.position_count), (product_stride, to_index(plan.chunk_width), 1))
    (first_patch, patch_stop), (first_panel, panel_stop) = get_task_ranges(task.number, *partitions)
    for block in loop(first_patch, patch_stop, block_patches):
        patch_count = minimum(patch_stop - block, block_patches)
        for slot in loop(0, patch_count):
            _transform_input(
                plan, layer, block + slot, inputs.shift(0, slot), products.at(plan.position_count)
            )
        for chunk in loop(first_panel, panel_stop, plan.chunk_panel_count):
            panel_count = minimum(panel_stop - chunk, plan.chunk_panel_count)
            _multiply(plan, inputs, layer.weights.shift(0, chunk), products, patch_count, panel_count)
            for slot in loop(0, patch_count):
                pixels, is_finite = _transform_products(plan, products.shift(0, slot), panel_count)
                _store_patch(plan, layer, output, block + slot, pixels, is_finite, chunk, panel_count)


def _locate_patch(plan: Plan, layer: _Layer, patch: Value) -> tuple[Value, Value, Value]:
    """Return the image, row and column of a patch's first output."""
    height, width = plan.vertical.output_count, plan.horizontal.output_count
    row_step, column_step = layer.get_dilations(plan)
    row_count = ceil_div(layer.vertical.output_size, height * row_step) * row_step
    column_count = ceil_div(layer.horizontal.output_size, width * column_step) * column_step
    image, row, column = unravel_index(patch, [0, row_count, column_count])
    return (
        image,
        row + row // row_step * (row_step * (height - 1)),
        column + column // column_step * (column_step * (width - 1)),
    )


def _find_window_taps(plan: Plan, phase: Any, tap: Any) -> tuple[Any, Any]:
    """Return the window's row and column for a phase's tap. Both arguments count in row-major order."""
    rows, columns = plan.phases
    return (
        rows.get_window_tap(phase // columns.count, tap // columns.tap_count),
        columns.get_window_tap(phase % columns.count, tap % columns.tap_count),
    )


def _transform_input(plan: Plan, layer: _Layer, patch: Value, transformed: Ref, scratch: Pointer) -> None:
    """Transform each column of the patch into `scratch`, and then each row of that."""
    channel_count, lanes = layer.channel_count, plan.input_panel.lanes
    rows, columns = range(plan.vertical.span), range(plan.horizontal.span)
    partial = Ref(scratch, (len(columns) * channel_count + CACHE_LINE_FLOATS, channel_count, 1))

    def transform(axis: Transform, sources: list[Pointer], destinations: list[Pointer]) -> None:
        for first in loop(0, channel_count, lanes):
            channel = minimum(first, channel_count - lanes)
            results = axis.transform_inputs([(source + channel).load(lanes) for source in sources])
            for destination, result in zip(destinations, results, strict=True):
                (destination + channel).store(result)

    image, row, column = _locate_patch(plan, layer, patch)
    (row_phases, column_phases), (row_dilation, column_dilation) = plan.phases, layer.get_dilations(plan)
    row_step, column_step = row_dilation * row_phases.stride, column_dilation * column_phases.stride
    for phase in loop(0, plan.phase_count) if plan.phase_count > 1 else [0]:
        first_row, first_column = _find_window_taps(plan, phase, 0)
        top = layer.vertical.get_origin(row) + first_row * row_dilation
        left = layer.horizontal.get_origin(column) + first_column * column_dilation
        results = transformed.shift(0, 0, channel_count * phase)
        if 1 in (len(rows), len(columns)):
            pixels = [
                layer.get_pixel(image, top + i * row_step, left + j * column_step)
                for i in rows
                for j in columns
            ]
            transform(plan.long_axis, pixels, [results.at(k) for k in range(len(pixels))])
            continue
        for j in loop(0, len(columns)):
            pixels = [layer.get_pixel(image, top + k * row_step, left + j * column_step) for k in rows]
            transform(plan.vertical, pixels, [partial.at(k, j) for k in rows])
        for i in loop(0, len(rows)):
            line = results.shift(i * len(columns))
            transform(plan.horizontal, [partial.at(i, k) for k in columns], [line.at(k) for k in columns])


def _multiply(
    plan: Plan, inputs: Ref, weights: Ref, products: Ref, patch_count: Value, panel_count: Value
) -> None:
    tile, channel_count = plan.tile, to_index(inputs.strides[1])
    step_count, panel_size = channel_count // tile.unroll, channel_count * tile.packed_width
    for position in loop(0, plan.position_count):
        for index in loop(0, panel_count):
            is_last = (index + 1).equals(panel_count)
            following = weights.at(select(is_last, position + 1, position), select(is_last, 0, index + 1))
            # The first tiles each prefetch a part of the following panel.
            prefetch_offset = Variable(to_index(0))
            for first in loop(0, patch_count, tile.row_count, carry=[prefetch_offset]):
                sums = tile.multiply(
                    [inputs.shift(position, first).at(0, row) for row in range(tile.row_count)],
                    weights.at(position, index),
                    step_count,
                    lambda step: step * tile.unroll,
                    following + select(prefetch_offset.value < panel_size, prefetch_offset.value, 0),
                )
                results = products.shift(position, first, index * tile.packed_width)
                for row, row_sums in enumerate(sums):
                    for vector, total in enumerate(row_sums):
                        results.store(total, 0, row, vector * tile.lanes)
                prefetch_offset.value += step_count * tile.packed_width


def _transform_products(plan: Plan, products: Ref, panel_count: Value) -> tuple[Ref, Value]:
    """Return one patch's outputs as [row, column, lane], and whether all are finite."""
    vertical, horizontal, lanes = plan.vertical, plan.horizontal, plan.tile.lanes
    partial = allocate_array(vertical.output_count, horizontal.span, lanes)
    pixels = allocate_array(vertical.output_count, horizontal.output_count, plan.chunk_width)
    checksum = Variable(constant(0, lanes=lanes))
    for lane in loop(0, panel_count * plan.tile.packed_width, lanes, carry=[checksum]):
        if plan.long_axis.span == plan.position_count:
            line = [products.load(lanes, k, 0, lane) for k in range(plan.position_count)]
            line = plan.long_axis.transform_products(line)
            for k, value in enumerate(line):
                pixels.store(value, *divmod(k, horizontal.output_count), lane)
            checksum.value += functools.reduce(operator.add, line)
            continue
        for j in loop(0, horizontal.span):
            column = [
                products.shift(j, 0, lane).load(lanes, k * horizontal.span) for k in range(vertical.span)
            ]
            for k, value in enumerate(vertical.transform_products(column)):
                partial.store(value, k, j)
        for i in loop(0, vertical.output_count, carry=[checksum]):
            row = horizontal.transform_products([partial.load(lanes, i, k) for k in range(horizontal.span)])
            for k, value in enumerate(row):
                pixels.shift(i, 0, lane).store(value, 0, k)
            checksum.value += functools.reduce(operator.add, row)
    return pixels, ~is_any_lane_true(~_is_finite(checksum.value))


def _store_patch(
    plan: Plan,
    layer: _Layer,
    output: Output,
    patch: Value,
    pixels: Ref,
    is_finite: Value,
    first_panel: Value,
    panel_count: Value,
) -> None:
    tile = plan.tile
    image, row, column = _locate_patch(plan, layer, patch)
    row_step, column_step = layer.get_dilations(plan)
    rows = 0, minimum(ceil_div(layer.vertical.output_size - row, row_step), plan.vertical.output_count)
    columns = (
        0,
        minimum(ceil_div(layer.horizontal.output_size - column, column_step), plan.horizontal.output_count),
    )

    def replace_non_finite_outputs() -> None:
        """The transforms spread a NaN or an infinity over its patch, so such outputs get the direct sum."""
        for i in loop(*rows):
            for j in loop(*columns):
                for lane in loop(0, panel_count * tile.packed_width, tile.lanes):
                    value = pixels.load(tile.lanes, i, j, lane)
                    pixel = image, row + i * row_step, column + j * column_step
                    direct = _convolve_directly(plan, layer, pixel, first_panel * tile.packed_width + lane)
                    pixels.store(select(_is_finite(value), value, direct), i, j, lane)

    if not tile.dot_product:
        with when(~is_finite):
            replace_non_finite_outputs()
    for i in loop(*rows):
        for j in loop(*columns):
            results = output.index(image, row + i * row_step, column + j * column_step)
            for index in loop(0, panel_count):
                panel = pixels.index(i, j).shift(index * tile.packed_width)
                vectors = [panel.load(tile.lanes, start) for start in range(0, tile.packed_width, tile.lanes)]
                if tile.dot_product:
                    vectors = [to_sums(vector, plan.vertical, plan.horizontal) for vector in vectors]
                results.store(
                    tile.panel, vectors, tile.panel.get_start(first_panel + index, layer.filter_count)
                )


def _convolve_directly(plan: Plan, layer: _Layer, pixel: tuple[Value, Value, Value], lane: Value) -> Value:
    """Return one vector of an output pixel. `lane` counts through all packed panels."""
    (image, row, column), lanes = pixel, plan.tile.lanes
    panel, offset = unravel_index(lane, [0, plan.tile.packed_width])
    top, left = layer.vertical.get_origin(row), layer.horizontal.get_origin(column)
    row_step, column_step = layer.get_dilations(plan)
    tap_count, total = plan.vertical.tap_count * plan.horizontal.tap_count, Variable(constant(0, lanes=lanes))
    for index in loop(0, plan.phase_count * tap_count, carry=[total]):
        phase, tap = unravel_index(index, [0, tap_count])
        i, j = _find_window_taps(plan, phase, tap)
        x = layer.get_pixel(image, top + i * row_step, left + j * column_step)
        weights = layer.taps.index(tap, panel).shift(phase * layer.channel_count, offset)
        is_in_window = (i < layer.vertical.tap_count) & (j < layer.horizontal.tap_count)
        for channel in loop(0, select(is_in_window, layer.channel_count, 0), carry=[total]):
            total.value = multiply_add(
                x[channel].broadcast(lanes), weights.load(lanes, channel, 0), total.value
            )
    return total.value


def _is_finite(x: Value) -> Value:
    return (x - x).equals(0.0)


def _split_phases(weight: np.ndarray, *phases: Phases) -> np.ndarray:
    """Return [filter, phase and channel, row tap, column tap], with zeros for the taps beyond the window."""
    rows, columns = (axis.get_window_tap(*np.ogrid[: axis.count, : axis.tap_count]) for axis in phases)
    padded = np.zeros((*weight.shape[:2], rows.size, columns.size), weight.dtype)
    padded[..., : weight.shape[2], : weight.shape[3]] = weight
    split = padded[:, :, rows][..., columns].transpose(0, 2, 4, 1, 3, 5)
    return np.ascontiguousarray(split).reshape(len(weight), -1, rows.shape[1], columns.shape[1])


def _pack_transformed(weight: np.ndarray, panel: Panel, lanes: int, *transforms: Transform) -> np.ndarray:
    """Return [positions and then taps, panel, channel, lane] for [filter, channel, row tap, column tap]."""
    matrix = np.kron(*(transform.filter_matrix for transform in transforms)).astype(np.float32)
    packed = pack_panels(np.moveaxis(weight.reshape(*weight.shape[:2], -1), -1, 0), panel, lanes, len(matrix))
    products, taps = np.split(packed, [len(matrix)])
    width = math.gcd(taps[0].size, _PACKING_WIDTH)
    operand, result = (each.reshape(len(each), -1, width).swapaxes(0, 1) for each in (taps, products))
    np.matmul(matrix, operand, out=result)
    # BLAS may round the copies of a filter in overlapping vectors differently, and both are stored.
    filters = np.reshape(panel.list_channels(len(weight)), (taps.shape[1], -1))
    first_copies = np.unique(filters, return_index=True)[1][filters]
    panels, lane_indices = np.nonzero(first_copies != np.arange(filters.size).reshape(filters.shape))
    source_panels, source_lanes = np.divmod(first_copies[panels, lane_indices], filters.shape[1])
    packed[:, panels, :, lane_indices] = packed[:, source_panels, :, source_lanes]
    return packed


def _choose_blocks(
    plan: Plan, patch_count: int, channel_count: int, filter_count: int, thread_count: int
) -> tuple[int, int]:
    """Return the patches per block, and the number of blocks. Threads split a single block by panels."""
    patch_bytes, row_count = 4 * plan.position_count * (channel_count + plan.chunk_width), plan.tile.row_count
    if are_weights_cached := 4 * plan.position_count * channel_count * filter_count < _BLOCK_BYTES:
        block_patches = max(_BLOCK_BYTES // 2 // patch_bytes, 1)
    else:
        block_patches = max(_BLOCK_BYTES // patch_bytes, _MIN_BLOCK_PATCHES)
    block_count = max_size(round(patch_count / block_patches), 1)
    balanced_count = ceil_div(block_count, thread_count) * thread_count
    if are_weights_cached:
        block_count = select_if_greater(thread_count * row_count, patch_count, block_count, balanced_count)
    block_count = select_if_greater(block_count, 1, balanced_count, block_count)
    return ceil_div(ceil_div(patch_count, row_count), block_count) * row_count, block_count


def schedule_winograd(
    plan: Plan,
    x: View,
    weight: np.ndarray,
    output: Output,
    window: Window,
    thread_count: int,
    fill: np.ndarray | float = 0,
) -> Launch:
    """`x` is [image, row, column, channel], and `weight` is [filter, channel, row tap, column tap]."""
    check_contiguous_rows(x)
    if plan.phase_count > 1:
        weight = derive(_split_phases, weight, *plan.phases)
    tile, filter_count, channel_count = plan.tile, len(weight), x.shape[-1]
    depth = channel_count * plan.phase_count
    pack = pack_transformed_integers if tile.dot_product else _pack_transformed
    packed = get_packed(weight, pack, tile.panel, tile.lanes, plan.vertical, plan.horizontal)
    patch_count = count_patches(x.shape[0], window, plan.vertical, plan.horizontal)

    block_patches, block_count = _choose_blocks(plan, patch_count, depth, filter_count, thread_count)
    task_count = min_size(block_count, MAX_TASKS_PER_THREAD * thread_count)
    patches = Partition.create(patch_count, task_count, tile.row_count)
    panels = Partition.create(packed.shape[1], ceil_div(thread_count, patches.part_count))

    # An odd number of cache lines, so that the positions use different cache sets.
    input_stride, product_stride = (
        (ceil_div(block_patches * width, CACHE_LINE_FLOATS) | 1) * CACHE_LINE_FLOATS
        for width in (depth, plan.chunk_width)
    )
    vertical, horizontal = create_axes(window, x.shape[1:3])
    padding = View.of_constant(np.full(channel_count, fill, np.float32))
    weights = packed.slice_axis(0, 0, plan.position_count)
    taps = None if tile.dot_product else packed.slice_axis(0, plan.position_count, packed.shape[0])
    arguments = {
        "plan": plan,
        "output": output,
        "layer": _Layer(x, padding, weights, taps, vertical, horizontal, channel_count, filter_count),
        "block_patches": block_patches,
        "input_stride": input_stride,
        "product_stride": product_stride,
        "partitions": (patches, panels),
    }
    scratch_bytes = (
        4 * plan.position_count * (input_stride + product_stride + channel_count + CACHE_LINE_FLOATS)
    )
    description = f"{plan.vertical.output_count}x{plan.horizontal.output_count} patches, {tile}"
    return Launch(emit_winograd, arguments, count_tasks(patches, panels), description, scratch_bytes)

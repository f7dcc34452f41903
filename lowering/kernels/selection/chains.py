"""Finds the chains of kernel calls that are faster in bands of rows, and makes each chain one call.

Examples are a pointwise, a depthwise and another pointwise convolution on a large image, and the two products
and the softmax of a long attention.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax.core import Atom

from mnnjax.lowering.jax_core import Var
from mnnjax.lowering.kernels.expressions import get_example, is_expression, max_size, min_size
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library.bands import Stage, count_held_rows, schedule_bands
from mnnjax.lowering.kernels.library.tiling import MAX_TASKS_PER_THREAD
from mnnjax.lowering.kernels.library.window import Axis
from mnnjax.lowering.kernels.operations import Scheduler
from mnnjax.lowering.kernels.selection.calls import Item, KernelCall, list_launches
from mnnjax.lowering.kernels.view import View, merge_axes

_MAX_STAGE_COUNT = 4  # each count is a kernel to compile
_MIN_BYTES = 128 << 10  # of each thread's part of an intermediate result
_BAND_BYTES = 256 << 10  # of the intermediate results of one band
_MAX_WEIGHT_BYTES = 80 << 10  # each band reads them again
_MIN_MATRIX_BYTES = 256 << 10  # of each intermediate matrix of batched products, which have no other limit
_BATCHED_BAND_ROWS = 96  # they repay packing the right operands again
# Each task computes again the rows that its windows share with the previous task's.
_ROWS_PER_REPEATED_ROW, _MIN_ROWS_PER_REPEATED_ROW = 50, 10


class _Rows(NamedTuple):
    """How a launch that can be a stage counts its rows."""

    total: int
    reads_whole_rows: bool  # of a row-major buffer
    batch_count: int = 1
    weight_bytes: int = 0
    vertical: Axis | None = None


class _Chain(NamedTuple):
    calls: list[KernelCall]
    stages: list[Stage]
    image_count: int
    band_rows: int
    task_count: int


def chain_calls(items: list[Item], outputs: Sequence[Atom], scheduler: Scheduler) -> list[Item]:
    """Return `items` with each chain as one call, in the position of its last call."""
    chains: dict[Var, _Chain] = {}  # by the result of each call
    for pair in sorted(_find_links(items, outputs), key=lambda pair: -get_example(_get_result(pair[0]).size)):
        calls = [
            each for call in pair for each in (chains[call.result].calls if call.result in chains else [call])
        ]
        if len(calls) <= _MAX_STAGE_COUNT and (chain := _plan_chain(calls, scheduler.thread_count)):
            chains |= {call.result: chain for call in calls}
    chained: list[Item] = []
    for item in items:
        if not isinstance(item, KernelCall) or item.result not in chains:
            chained.append(item)
        elif item is (chain := chains[item.result]).calls[-1]:
            launches = schedule_bands(chain.stages, chain.image_count, chain.band_rows, chain.task_count)
            scheduler.prepare(launches[0], scheduler.target)
            equations = [call.launches[-1][1] for call in (chain.calls[0], *chain.calls)]
            pairs = [*chain.calls[0].launches[:-1], *zip(launches, equations, strict=True)]
            chained.append(KernelCall(pairs, item.result))
    return chained


def _get_result(call: KernelCall) -> View:
    return call.launches[-1][0].arguments["output"].destination


def _is_small(view: View) -> bool:
    return not is_expression(view.buffer_size) and view.buffer_size * view.dtype.itemsize < _MIN_BYTES


def _is_whole_buffer(view: View, run_length: int = 1) -> bool:
    """Return whether the view's elements start consecutive runs of `run_length` that fill its buffer."""
    if view.size * run_length != view.buffer_size or len(merge_axes([view], range(len(view.shape)))) != 1:
        return False
    return view.reshape((view.size,)).strides[0] == run_length


def _describe_rows(launch: Launch) -> _Rows | None:
    arguments = launch.arguments
    match launch.name:
        case "matmul":
            x, term_count = arguments["x"], arguments["step_count"] * arguments["tile"].unroll
            batch_count, weight_bytes = (
                math.prod(arguments["batch_shape"]),
                4 * term_count * arguments["column_count"],
            )
            return _Rows(x.size, _is_whole_buffer(x, term_count), batch_count, weight_bytes)
        case "window":
            x, vertical = arguments["x"], arguments["vertical"]
            return _Rows(x.shape[0] * vertical.output_size, _is_whole_buffer(x), vertical=vertical)
        case "rowwise":
            return _Rows(math.prod(arguments["row_shape"]), _is_whole_buffer(arguments["x"]))
    return None


def _find_links(items: list[Item], outputs: Sequence[Atom]) -> Iterator[tuple[KernelCall, KernelCall]]:
    """Yield each call whose result only one launch writes and one reads, with the call that reads it."""
    calls = {item.result: item for item in items if isinstance(item, KernelCall)}
    read = [*outputs, *(atom for item in items if not isinstance(item, KernelCall) for atom in item.invars)]
    viewed = [view.buffer for launch in list_launches(calls.values()) for view in launch.get_views()]
    use_counts = Counter(map(id, [*read, *viewed]))
    for consumer in calls.values():
        (launch, _), *others = consumer.launches
        if others or not isinstance(x := launch.arguments.get("x"), View) or _is_small(x):
            continue
        if use_counts[id(x.buffer)] == 2 and isinstance(x.buffer, Var) and (producer := calls.get(x.buffer)):
            can_write = _describe_rows(producer.launches[-1][0]) and _is_whole_buffer(_get_result(producer))
            if can_write and (rows := _describe_rows(launch)) and rows.reads_whole_rows:
                yield producer, consumer


def _create_stages(calls: list[KernelCall], all_rows: list[_Rows]) -> tuple[list[Stage], int] | None:
    """Return the stages and the number of images, unless the launches disagree about the rows."""
    match [rows for rows in all_rows if rows.vertical]:
        case []:
            image_count = max_size(*(rows.batch_count for rows in all_rows))
            height = all_rows[0].total // image_count
        case [_Rows(total=total, vertical=Axis() as vertical)]:
            image_count, height = total // vertical.output_size, vertical.input_size
        case _:  # a second window gains nothing
            return None
    stages = []
    for call, rows in zip(calls, all_rows, strict=True):
        axis, result = rows.vertical or Axis(height, height, 1, 1, 1, 0), _get_result(call)
        height = axis.output_size
        if not height or rows.total % (image_count * height) or rows.batch_count not in (1, image_count):
            return None
        row_bytes = result.size // (image_count * height) * result.dtype.itemsize
        stages.append(Stage(call.launches[-1][0], axis, rows.total, rows.batch_count, row_bytes))
    return stages, image_count


def _plan_chain(calls: list[KernelCall], thread_count: int) -> _Chain | None:
    all_rows = [rows for call in calls if (rows := _describe_rows(call.launches[-1][0]))]
    if not (created := _create_stages(calls, all_rows)):
        return None
    stages, image_count = created

    def count_held_bytes(band_rows: int) -> int:
        return sum(
            count * stage.row_bytes
            for count, stage in zip(count_held_rows(stages, band_rows), stages, strict=False)
        )

    # Chaining changes no result, so a generic program decides on its example, without a guard.
    image_bytes = [stage.row_bytes * stage.vertical.output_size for stage in stages[:-1]]
    row_count, repeated_rows = image_count * stages[0].vertical.output_size, count_held_rows(stages, 0)[0]
    limits = [(_MIN_ROWS_PER_REPEATED_ROW * repeated_rows * (thread_count - 1), row_count)]
    if any(get_example(rows.batch_count) > 1 for rows in all_rows):
        band_rows = _BATCHED_BAND_ROWS
        limits += [(_MIN_MATRIX_BYTES, size) for size in image_bytes if not is_expression(size)]
    else:
        held_bytes = count_held_bytes(0), count_held_bytes(1)
        band_rows = max_size((_BAND_BYTES - held_bytes[0]) // (held_bytes[1] - held_bytes[0]), 1)
        limits += [(_MIN_BYTES * thread_count, image_count * size) for size in image_bytes]
        limits += [
            (sum(rows.weight_bytes for rows in all_rows), _MAX_WEIGHT_BYTES),
            (held_bytes[1], 2 * _BAND_BYTES),
        ]
    if any(get_example(low) > get_example(high) for low, high in limits):
        return None
    tasks_per_thread = row_count // (
        max_size(_ROWS_PER_REPEATED_ROW * repeated_rows, band_rows) * thread_count
    )
    task_count = min_size(
        thread_count * min_size(max_size(tasks_per_thread, 1), MAX_TASKS_PER_THREAD),
        max_size(*(stage.launch.task_count for stage in stages)),
    )
    return _Chain(
        calls, stages, image_count, min_size(band_rows, stages[-1].vertical.output_size), task_count
    )

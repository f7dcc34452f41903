"""Runs a chain of launches on one band of rows at a time, so that the arrays between them stay in the cache.

Those arrays exist only as a few rows in scratch memory. The launches of the chain, its *stages*, follow this
kernel's record in the launch table and have no tasks of their own. This kernel calls each with a copy of its
arguments, in which it has replaced the range of rows and the addresses of those arrays.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mnnjax.frontend.io.memory import ALIGNMENT
from mnnjax.lowering.integers import ceil_div, compute_dilated_size
from mnnjax.lowering.kernels.codegen.builder import (
    INT8,
    INT64,
    POINTER,
    VOID,
    Pointer,
    Value,
    Variable,
    call,
    loop_while,
    maximum,
    minimum,
    to_index,
    when,
)
from mnnjax.lowering.kernels.execution.thread_pool import RecordField
from mnnjax.lowering.kernels.expressions import max_size
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.tiling import Partition
from mnnjax.lowering.kernels.library.window import Axis
from mnnjax.lowering.kernels.view import View

_PLACEHOLDER = np.zeros(2)  # the buffer of a view whose address this kernel supplies


class Stage(NamedTuple):
    """A launch with the arguments `x`, `output` and lastly `partitions`, which end with its own rows.

    Those may be shorter than the rows of a band, such as pixels. If it has batches, they are its first
    partition.
    """

    launch: Launch
    vertical: Axis  # the rows of one image of `x` that each row of `output` needs
    own_row_count: int
    batch_count: int
    row_bytes: int  # of `output`


class _EncodedStage(NamedTuple):
    """The fields are integers in a launch, and Values in a kernel."""

    vertical: Axis
    own_rows_per_row: Any
    own_rows_per_batch: Any
    row_bytes: Any
    result_offset: Any  # in bytes of scratch memory
    arguments_offset: Any  # likewise
    # Indices into its arguments.
    input_word: Any
    result_word: Any
    batches_word: Any
    rows_word: Any


def _copy_bytes(source: Pointer, destination: Pointer, byte_count: Value) -> None:
    call("memmove", POINTER, destination.address, source.address, byte_count)


def _set_range(partition: Pointer, start: Value, stop: Value) -> None:
    partition[Partition._fields.index("start")], partition[Partition._fields.index("size")] = start, stop


def _find_input_rows(axis: Axis, image: Value, start: Value, stop: Value) -> list[Value]:
    """Both ranges count the rows of all images."""
    first, last = (axis.get_origin(row - image * axis.output_size) for row in (start, stop - 1))
    bounds = first, last + compute_dilated_size(axis.tap_count, axis.dilation)
    return [minimum(maximum(bound, 0), axis.input_size) + image * axis.input_size for bound in bounds]


def emit_bands(
    task: Task,
    *,
    stages: tuple[_EncodedStage, ...],
    band_rows: Value,
    partition: Partition,  # of the last stage's rows, in all images
    result: Ref,  # only declares that it is written while the first stage's input is still being read
) -> None:
    scratch, record = task.scratch.reinterpret(INT8), task.arguments + -RecordField.ARGUMENTS
    functions, copies = [], []
    for stage in stages:
        record += record[RecordField.WORD_COUNT]
        functions.append(record[RecordField.FUNCTION])
        copies.append((scratch + stage.arguments_offset).reinterpret(INT64))
        word_count = record[RecordField.WORD_COUNT] - RecordField.ARGUMENTS
        _copy_bytes(record + RecordField.ARGUMENTS, copies[-1], 8 * word_count)

    first_row, row_stop = partition.get_range(task.number)
    row, height = Variable(first_row), stages[-1].vertical.output_size
    held_ranges = [(Variable(to_index(0)), Variable(to_index(0))) for _ in stages[:-1]]  # in scratch memory
    for _ in loop_while(lambda: row.value < row_stop, [row, *(x for pair in held_ranges for x in pair)]):
        image = row.value // height
        ranges = [(row.value, minimum(minimum(row.value + band_rows, row_stop), (image + 1) * height))]
        row.value = ranges[0][1]
        for index, (producer, consumer) in reversed([*enumerate(pairwise(stages))]):
            start, stop = _find_input_rows(consumer.vertical, image, *ranges[0])
            (held_start, held_stop), rows = held_ranges[index], scratch + producer.result_offset
            with when(start < held_stop.value):  # the previous band needed some of these rows too
                kept_rows = rows + (start - held_start.value) * producer.row_bytes
                _copy_bytes(kept_rows, rows, (held_stop.value - start) * producer.row_bytes)
            address = (rows + -start * producer.row_bytes).address.cast("ptrtoint", INT64)
            copies[index][producer.result_word] = copies[index + 1][consumer.input_word] = address
            ranges.insert(0, (maximum(start, held_stop.value), stop))
            held_start.value, held_stop.value = start, stop
        for stage, function, arguments, (start, stop) in zip(stages, functions, copies, ranges, strict=True):
            with when(start < stop):
                own_start, own_stop = (bound * stage.own_rows_per_row for bound in (start, stop))
                batch = own_start // stage.own_rows_per_batch
                skipped = batch * stage.own_rows_per_batch
                _set_range(arguments + stage.batches_word, batch, batch + 1)
                _set_range(arguments + stage.rows_word, own_start - skipped, own_stop - skipped)
                call(function, VOID, arguments.address, task.buffers, to_index(0), task.scratch.address)


def count_held_rows(stages: Sequence[Stage], band_rows: int) -> list[int]:
    """Return the rows of each intermediate result that one band needs."""
    counts = [band_rows]
    for _, axis, *_ in reversed(stages[1:]):
        counts.insert(0, (counts[0] - 1) * axis.stride + compute_dilated_size(axis.tap_count, axis.dilation))
    return counts[:-1]


def schedule_bands(
    stages: Sequence[Stage], image_count: int, band_rows: int, task_count: int
) -> list[Launch]:
    """Return this kernel's launch, and then each stage's. Each stage reads all of the previous result."""
    scratch_bytes = max_size(*(stage.launch.scratch_bytes for stage in stages))

    def allocate_scratch(byte_count: int) -> int:
        nonlocal scratch_bytes
        offset = ceil_div(scratch_bytes, ALIGNMENT) * ALIGNMENT
        scratch_bytes = offset + byte_count
        return offset

    encoded, launches = [], []
    for stage, held_row_count in zip(stages, [*count_held_rows(stages, band_rows), 0], strict=True):
        x, output, partitions = (stage.launch.arguments[name] for name in ("x", "output", "partitions"))
        x = x if stage is stages[0] else replace(x, buffer=_PLACEHOLDER)
        result = (
            output.destination if stage is stages[-1] else replace(output.destination, buffer=_PLACEHOLDER)
        )
        replaced = {
            "x": x,
            "output": output._replace(destination=result),
            "partitions": tuple(Partition(each.size, 1) for each in partitions),
        }
        launches.append(replace(stage.launch, arguments=stage.launch.arguments | replaced, task_count=0))
        words = [*map(id, launches[-1].encode_arguments(lambda view: (0, view)))]
        row_count, partition_size = image_count * stage.vertical.output_size, len(Partition._fields)
        encoded.append(
            _EncodedStage(
                stage.vertical,
                stage.own_row_count // row_count,
                stage.own_row_count // stage.batch_count,
                stage.row_bytes,
                result_offset=allocate_scratch(held_row_count * stage.row_bytes),
                arguments_offset=allocate_scratch(8 * len(words)),
                input_word=words.index(id(x)),
                result_word=words.index(id(result)),
                batches_word=len(words) - partition_size * (1 if stage.batch_count == 1 else len(partitions)),
                rows_word=len(words) - partition_size,
            )
        )
    partition = Partition.create(row_count, task_count)
    arguments = {
        "stages": tuple(encoded),
        "band_rows": band_rows,
        "partition": partition,
        "result": View.of_buffer(result.buffer, (result.buffer_size,), result.dtype),
    }
    return [Launch(emit_bands, arguments, partition.part_count, "", scratch_bytes), *launches]

"""Matrix multiplication with weights that stay compressed. Inputs and results are float32."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT16,
    FLOAT32,
    INT64,
    Pointer,
    Value,
    Variable,
    align_stack,
    constant,
    loop,
    maximum,
    minimum,
    multiply_add,
    reduce_lanes,
    to_index,
)
from mnnjax.lowering.kernels.expressions import min_size
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.digit_products import (
    RUN_LENGTH,
    can_multiply_digits,
    multiply_run,
    split_run,
)
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.packed_weights import WORD_BITS, CodeFormat, PackedMatrices
from mnnjax.lowering.kernels.library.tile import Tile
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

_MAX_MATVEC_ROWS = 3  # more rows repay decoding each panel to floats once
_MIN_TASK_PANELS = 48  # each task prepares the inputs again
_MAX_UNROLLED_TERMS = 128
_TILE_ROWS = 6
_BLOCK_ROWS = 132
_INDEPENDENT_SUMS = 6  # hide the latency of a multiply-add
_PREFETCH_WORDS, _LINE_WORDS = 1024, 16


@dataclass(frozen=True)
class PanelReader:
    """Emits the loads of one panel of `PackedMatrices`."""

    format: CodeFormat
    panel: Panel
    lanes: int
    group_count: int  # per block

    @property
    def width(self) -> int:
        return self.panel.vector_count * self.lanes

    @property
    def block_size(self) -> int:
        return self.group_count * self.format.group_size

    def iterate_groups(self, carry: Sequence[Variable] = (), step: int = 1) -> Iterable[Value]:
        """Loop over the groups of a block. A block of the usual size is unrolled."""
        if self.block_size <= _MAX_UNROLLED_TERMS:
            return map(to_index, range(0, self.group_count, step))
        return loop(0, self.group_count, step, carry)

    def _load_floats(self, words: Pointer, row: int, is_half: bool) -> list[Value]:
        start = words.reinterpret(FLOAT16 if is_half else FLOAT32) + row * self.width
        vectors = [(start + lane).load(self.lanes) for lane in range(0, self.width, self.lanes)]
        return [vector.cast("fpext", FLOAT32) for vector in vectors] if is_half else vectors

    def load_scales(self, block: Pointer) -> list[tuple[Value, Value]]:
        """Return each vector's `scale` and `offset`, where a weight is `code * scale + offset`."""
        scales, zeros = (self._load_floats(block, row, self.format.has_half_scales) for row in range(2))
        return [
            (scale, multiply_add(scale, self.format.code_offset, zero))
            for scale, zero in zip(scales, zeros, strict=True)
        ]

    def get_shift(self, index: int) -> int:
        """Return the position of the lowest bit of code `index`, or 0 if a mask alone can't extract it."""
        shift = -(index + 1) * self.format.bits % WORD_BITS
        return shift if shift + self.format.bits < WORD_BITS and self.format.bits != 16 else 0

    def _prefetch_groups(self, block: Pointer, group: Value, count: int) -> Pointer:
        """Return the address of `group`, and prefetch as many words as `count` groups have, further on."""
        start = block + (group * self.format.group_words + self.format.scale_words) * self.width
        for line in range(0, count * self.format.group_words * self.width, _LINE_WORDS):
            (start + (_PREFETCH_WORDS + line)).prefetch()
        return start

    def load_words(self, block: Pointer, group: Value, count: int = 1) -> list[list[Value]]:
        """Return each vector's words of `count` groups."""
        start, words = self._prefetch_groups(block, group, count), range(count * self.format.group_words)
        return [
            [(start + (word * self.width + lane)).load(self.lanes) for word in words]
            for lane in range(0, self.width, self.lanes)
        ]

    def load_codes(self, block: Pointer, group: Value, masks: Sequence[Value] = ()) -> Iterator[list[Value]]:
        """Yield the vectors of each code in a group. `masks` leave a code at its `get_shift(index)`."""
        format = self.format
        if format.bits == 16:
            start = self._prefetch_groups(block, group, 1)
            yield from (self._load_floats(start, row, True) for row in range(format.group_size))
            return
        columns = self.load_words(block, group)
        for index in range(format.group_size):
            yield [self._extract_code(words, index, masks).cast("sitofp", FLOAT32) for words in columns]

    def _extract_code(self, words: list[Value], index: int, masks: Sequence[Value]) -> Value:
        bits, mask = self.format.bits, (1 << self.format.bits) - 1
        word, skipped_bits = divmod(index * bits, WORD_BITS)
        shift = WORD_BITS - skipped_bits - bits
        if shift < 0:  # the code continues in the next word
            low_bits = (words[word + 1] >> (WORD_BITS + shift)) & ((1 << -shift) - 1)
            return ((words[word] << -shift) | low_bits) & mask
        if masks and self.get_shift(index):
            return words[word] & masks[index]
        return (words[word] >> shift) & mask


type BlockProduct = Callable[[Pointer, Pointer], list[Value]]  # words and inputs to each `sum(x * code)`


class FloatMultiplier(NamedTuple):
    """Converts each code to a float where it lies in its word, and divides its input by that power of two."""

    factors: Any  # [term]: `2 ** -reader.get_shift(term)`
    masks: Any  # [term]; LLVM would load constant masks again at each use

    @staticmethod
    def create(reader: PanelReader) -> FloatMultiplier:
        shifts = np.array([reader.get_shift(index) for index in range(reader.format.group_size)], np.int32)
        factors, masks = np.exp2(-shifts).astype(np.float32), (1 << reader.format.bits) - 1 << shifts
        return FloatMultiplier(View.of_constant(factors), View.of_constant(masks))

    def get_step(self, reader: PanelReader) -> int:
        return reader.format.group_size

    def store_inputs(self, reader: PanelReader, values: Value, destination: Pointer) -> None:
        destination.store(values * self.factors.load(values.lanes))

    def bind(self, reader: PanelReader, target: Target) -> BlockProduct:
        indices = range(reader.format.group_size)
        masks = [self.masks.at(index).load().broadcast(reader.lanes) for index in indices]
        return partial(_multiply_floats, reader, masks)


@dataclass(frozen=True)
class DigitMultiplier:
    """Multiplies the codes by the inputs' integer digits."""

    def get_step(self, reader: PanelReader) -> int:
        return RUN_LENGTH

    def store_inputs(self, reader: PanelReader, values: Value, destination: Pointer) -> None:
        split_run(values, reader.format.bits, destination)

    def bind(self, reader: PanelReader, target: Target) -> BlockProduct:
        return partial(_multiply_digits, reader, target)


def emit_packed_matvec(
    task: Task,
    *,
    reader: PanelReader,
    multiplier: FloatMultiplier | DigitMultiplier,
    x: Ref,  # [row, block, term]
    weights: Ref,  # [matrix, panel, block, word]
    matrix_indices: Ref | None,  # [row]
    output: Output,  # [row, column]
    matrix_count: Value,
    column_count: Value,
    block_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    """Per block, `sum(x * weight) = scale * sum(x * code) + offset * sum(x)`."""
    align_stack()  # a spill across two cache lines stalls the stream of weights
    rows, panels = get_task_ranges(task.number, *partitions)
    lanes, vector_count, block_size = reader.lanes, reader.panel.vector_count, reader.block_size
    inputs, input_sums, zero = task.scratch, task.scratch + block_count * block_size, constant(0, lanes=lanes)
    multiply_block = multiplier.bind(reader, task.target)
    for row in loop(*rows):
        for block in loop(0, block_count):
            step = multiplier.get_step(reader)
            total = Variable(constant(0, lanes=step))
            for term in loop(0, block_size, step, carry=[total]):
                values = x.load(step, row, block, term)
                multiplier.store_inputs(reader, values, inputs + block * block_size + term)
                total.value += values
            (input_sums + block).store(reduce_lanes(total.value, Value.__add__))
        matrix = matrix_indices.at(row).load().cast("sext", INT64) if matrix_indices else to_index(0)
        matrix = minimum(maximum(matrix, 0), matrix_count - 1)
        for panel in loop(*panels):
            results = [Variable(zero) for _ in range(vector_count)]
            for block in loop(0, block_count, carry=results):
                words = weights.at(matrix, panel, block)
                products = multiply_block(words, inputs + block * block_size)
                input_sum = input_sums[block].broadcast(lanes)
                for result, product, (scale, offset) in zip(
                    results, products, reader.load_scales(words), strict=True
                ):
                    result.value = multiply_add(product, scale, multiply_add(input_sum, offset, result.value))
            column = reader.panel.get_start(panel, column_count)
            output.store(reader.panel, [result.value for result in results], row, column)


def _multiply_digits(reader: PanelReader, target: Target, words: Pointer, inputs: Pointer) -> list[Value]:
    sums = [Variable(constant(0, lanes=reader.lanes)) for _ in range(reader.panel.vector_count)]
    group_size = reader.format.group_size
    for group in reader.iterate_groups(sums, RUN_LENGTH // group_size):
        columns, run = reader.load_words(words, group, RUN_LENGTH // group_size), inputs + group * group_size
        totals = multiply_run(columns, reader.format.bits, run, [each.value for each in sums], target)
        for variable, total in zip(sums, totals, strict=True):
            variable.value = total
    return [variable.value for variable in sums]


def _multiply_floats(
    reader: PanelReader, masks: Sequence[Value], words: Pointer, inputs: Pointer
) -> list[Value]:
    vector_count, group_size = reader.panel.vector_count, reader.format.group_size
    split_count = min(-(-_INDEPENDENT_SUMS // vector_count), group_size)
    zero = constant(0, lanes=reader.lanes)
    sums = [[Variable(zero) for _ in range(split_count)] for _ in range(vector_count)]
    for group in reader.iterate_groups([part for parts in sums for part in parts]):
        for index, codes in enumerate(reader.load_codes(words, group, masks)):
            x = (inputs + group * group_size)[index].broadcast(reader.lanes)
            for parts, code in zip(sums, codes, strict=True):
                parts[0].value = multiply_add(code, x, parts[0].value)
                parts.append(parts.pop(0))  # the next code adds to another sum
    return [sum((part.value for part in rest), first.value) for first, *rest in sums]


def emit_packed_matmul(
    task: Task,
    *,
    reader: PanelReader,
    tile: Tile,
    x: Ref,  # [row, term]
    weights: Ref,  # [matrix, panel, block, word]
    output: Output,  # [row, column]
    column_count: Value,
    block_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    """Each panel is decoded into the scratch memory, where it meets one block of rows."""
    panels, (first_row, row_stop) = get_task_ranges(task.number, *partitions)
    step_count = block_count * reader.group_count * (reader.format.group_size // tile.unroll)
    for block_start in loop(first_row, row_stop, _BLOCK_ROWS):
        block_stop = minimum(block_start + _BLOCK_ROWS, row_stop)
        for panel in loop(*panels):
            _decode_panel(reader, weights.index(0, panel), block_count, task.scratch)
            column = reader.panel.get_start(panel, column_count)
            for first in loop(block_start, block_stop, tile.row_count):
                # A partial tile repeats its last row.
                rows = [minimum(first + index, block_stop - 1) for index in range(tile.row_count)]
                inputs = [x.at(row) for row in rows]
                sums = tile.multiply(
                    inputs, task.scratch, step_count, lambda step: step * tile.unroll, task.scratch
                )
                for row, row_sums in zip(rows, sums, strict=True):
                    output.store(reader.panel, row_sums, row, column)


def _decode_panel(reader: PanelReader, blocks: Ref, block_count: Value, floats: Pointer) -> None:
    for block in loop(0, block_count):
        words = blocks.at(block)
        scales = reader.load_scales(words)
        for group in loop(0, reader.group_count):
            start = floats + (block * reader.group_count + group) * (reader.format.group_size * reader.width)
            for term, codes in enumerate(reader.load_codes(words, group)):
                for index, (code, (scale, offset)) in enumerate(zip(codes, scales, strict=True)):
                    weight = multiply_add(code, scale, offset)
                    (start + (term * reader.width + index * reader.lanes)).store(weight)


def schedule_packed_matmul(
    x: View,
    matrices: PackedMatrices,
    matrix_indices: View | None,
    output: Output,
    target: Target,
    thread_count: int,
) -> Launch:
    """`x` is [row, term]. `matrix_indices` chooses a matrix for each row; by default, the first."""
    check_contiguous_rows(x)
    group_size = matrices.format.group_size
    (row_count, term_count), (matrix_count, panel_count, block_count) = x.shape, matrices.words.shape[:3]
    group_count = matrices.block_size // group_size
    reader = PanelReader(matrices.format, matrices.panel, target.lanes, group_count)
    arguments = {
        "reader": reader,
        "weights": View.of_constant(matrices.words).reshape(
            (matrix_count, panel_count, block_count, matrices.words[0, 0, 0].size)
        ),
        "output": output.reshape((row_count, matrices.column_count)),
        "column_count": matrices.column_count,
        "block_count": block_count,
    }
    vector_count = row_count * term_count * panel_count * reader.panel.vector_count
    emit: Callable[..., None]
    if matrix_indices or row_count <= _MAX_MATVEC_ROWS:
        max_task_count = thread_count * max(panel_count // (_MIN_TASK_PANELS * thread_count), 1)
        task_count = min_size(choose_task_count(vector_count, thread_count), max_task_count)
        partitions = partition_axes(task_count, (row_count, 1), (panel_count, 1))
        uses_digits = can_multiply_digits(matrices.format.bits, matrices.block_size, target)
        arguments |= {
            "multiplier": DigitMultiplier() if uses_digits else FloatMultiplier.create(reader),
            "x": x.reshape((row_count, block_count, matrices.block_size)),
            "matrix_indices": matrix_indices and matrix_indices.reshape((row_count,)),
            "matrix_count": matrix_count,
        }
        emit, description, scratch_floats = emit_packed_matvec, "rows", term_count + block_count
    else:
        tile = Tile(_TILE_ROWS, reader.panel, min(group_size, 4), target.lanes)
        task_count = choose_task_count(vector_count / 2, thread_count)
        partitions = partition_axes(task_count, (panel_count, 1), (row_count, _BLOCK_ROWS))
        arguments |= {"tile": tile, "x": x}
        emit, description, scratch_floats = emit_packed_matmul, str(tile), term_count * reader.width
    arguments["partitions"] = tuple(partitions)
    return Launch(
        emit, arguments, count_tasks(*partitions), f"{matrices.format} {description}", 4 * scratch_floats
    )

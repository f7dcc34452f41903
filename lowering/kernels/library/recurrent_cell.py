"""All steps of a recurrent layer, one round of tasks per phase. A thread keeps its weights in its cache."""

from collections.abc import Sequence
from itertools import batched, product
from typing import Any, NamedTuple

import numpy as np

from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.kernels.codegen.builder import Value, loop, minimum, select, when
from mnnjax.lowering.kernels.codegen.formula import Formula
from mnnjax.lowering.kernels.expressions import is_expression, max_size, min_size
from mnnjax.lowering.kernels.launch import Launch, Ref, Task
from mnnjax.lowering.kernels.library.tile import Tile, get_max_row_count
from mnnjax.lowering.kernels.library.tiling import (
    Panel,
    Partition,
    choose_task_count,
    count_tasks,
    get_task_ranges,
    partition_axes,
)
from mnnjax.lowering.kernels.library.weights import allocate_floats, get_packed, pack_panels
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import View, check_contiguous_rows

MAX_GATE_COUNT = 4
_ROUND_CYCLES = 5_000  # of work that threads lose in each round, when they exchange the state


class Phase(NamedTuple):
    """One product of a step, and the elementwise formulas that follow it.

    A formula's parameters are the elements of all arrays, and then the product of each gate.
    """

    weights: Any  # [gate, unit, term], or once packed [panel, term, lane]
    source: Any  # the index of the array that is multiplied, or in a launch that array
    results: tuple[tuple[Any, Formula], ...]  # each destination, likewise, and its formula


def emit_recurrent_cell(
    task: Task,
    *,
    phases: tuple[tuple[Phase, Tile], ...],
    panel: Panel,  # of units
    arrays: tuple[Ref, ...],  # each [step, row, unit]
    is_reverse: bool,
    last_step: Value,
    unit_count: Value,
    partitions: tuple[Partition, Partition],
) -> None:
    task_count = count_tasks(*partitions)
    round_index = task.number // task_count
    step = last_step - round_index // len(phases) if is_reverse else round_index // len(phases)
    (first_panel, panel_stop), (first_row, row_stop) = get_task_ranges(task.number % task_count, *partitions)

    def emit_tile(phase: Phase, tile: Tile, panel_index: Value, first: Value) -> None:
        weights, column = phase.weights.at(panel_index), panel.get_start(panel_index, unit_count)
        rows = [minimum(first + index, row_stop - 1) for index in range(tile.row_count)]
        for row, array in product(rows, arrays):
            if isinstance(array.strides[0], Value):  # it moves to new cache lines in each step
                array.at(step, row, column).prefetch()
        sources = [phase.source.at(step, row) for row in rows]
        sums = tile.multiply(sources, weights, unit_count // tile.unroll, lambda k: k * tile.unroll)
        stores = []
        for row, row_sums in zip(rows, sums, strict=True):
            gate_sums = batched(row_sums, len(row_sums) // panel.vector_count, strict=True)
            for offset, gates in zip(panel.offsets, gate_sums, strict=True):
                position = step, row, column + offset
                parameters = [array.load(panel.lanes, *position) for array in arrays]
                parameters += [gate.shuffle(range(panel.lanes)) for gate in gates]
                stores += [(ref.at(*position), formula.emit(parameters)) for ref, formula in phase.results]
        for pointer, vector in stores:
            pointer.store(vector)

    for phase_index, (phase, tile) in enumerate(phases):
        with when((round_index % len(phases)).equals(phase_index)):
            for index in loop(first_panel, panel_stop):
                # The order alternates, so that each step starts on the weights that are still in the cache.
                panel_index = select((step & 1).equals(0), index, first_panel + panel_stop - 1 - index)
                for first in loop(first_row, row_stop, tile.row_count):
                    emit_tile(phase, tile, panel_index, first)


def _pack_gates(weights: np.ndarray, panel: Panel, lanes: int) -> np.ndarray:
    """Rearrange [gate, unit, term] to [panel, term, lane], with the gates of each vector side by side."""
    panels = pack_panels(weights, panel, lanes)
    gate_count, panel_count, term_count, _ = panels.shape
    packed = allocate_floats(panel_count, term_count, panel.vector_count, gate_count, lanes)
    packed[:] = np.moveaxis(panels.reshape(*panels.shape[:3], -1, lanes), 0, 3)
    return packed.reshape(panel_count, term_count, -1)


def _choose_tile(row_count: int, vector_count: int, term_count: int, target: Target) -> Tile:
    tile_row_count = get_max_row_count(vector_count, target.register_count)
    if not is_expression(row_count):
        tile_row_count = ceil_div(row_count, ceil_div(row_count, tile_row_count))
    unroll = next(each for each in (4, 2, 1) if term_count % each == 0)
    return Tile(tile_row_count, Panel(vector_count * target.lanes, target.lanes), unroll, target.lanes)


def schedule_recurrent_cell(
    phases: Sequence[Phase], arrays: Sequence[View], is_reverse: bool, target: Target, thread_count: int
) -> Launch:
    """Each of `arrays` is [step, row, unit]. A destination may hold what a later step or phase reads."""
    check_contiguous_rows(*(array for array in arrays if array.strides[-1]))
    step_count, row_count, unit_count = arrays[0].shape
    gate_counts = [len(phase.weights) for phase in phases]
    panel = Panel.fit(unit_count, MAX_GATE_COUNT // max(gate_counts), target.lanes)
    tiles = [_choose_tile(row_count, count * panel.vector_count, unit_count, target) for count in gate_counts]
    bound_phases = [
        Phase(
            get_packed(weights, _pack_gates, panel, target.lanes),
            arrays[source],
            tuple((arrays[index], formula) for index, formula in results),
        )
        for weights, source, results in phases
    ]
    # One row waits for its weights, and more for the multiply-adds.
    vector_count = sum(phase.weights.size for phase in phases) / (target.lanes * len(phases))
    cycles = vector_count * max_size(row_count / 2, 1) - _ROUND_CYCLES
    partitions = partition_axes(
        min_size(choose_task_count(cycles, thread_count), thread_count),
        (ceil_div(unit_count, panel.width), 1),
        (row_count, tiles[0].row_count),
    )
    arguments = {
        "phases": tuple(zip(bound_phases, tiles, strict=True)),
        "panel": panel,
        "arrays": tuple(arrays),
        "is_reverse": is_reverse,
        "last_step": step_count - 1,
        "unit_count": unit_count,
        "partitions": tuple(partitions),
    }
    task_count, round_count = count_tasks(*partitions), step_count * len(phases)
    return Launch(emit_recurrent_cell, arguments, task_count, str(tiles[0]), round_count=round_count)

"""One stage of a generic program as it is stored, and its execution for one set of sizes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mnnjax.frontend.io.memory import get_address
from mnnjax.frontend.schema import Layout
from mnnjax.lowering.generic.host_primitives import RULES
from mnnjax.lowering.generic.patterns import SymbolicShape
from mnnjax.lowering.kernels.execution.arenas import acquire_arena, release_arena
from mnnjax.lowering.kernels.execution.linker import LaunchTable
from mnnjax.lowering.kernels.execution.runner import load_runner
from mnnjax.lowering.kernels.execution.thread_pool import acquire_pool, release_pool
from mnnjax.lowering.kernels.expressions import SizeFunction
from mnnjax.lowering.kernels.view import OffsetTable

type Registers = dict[int, np.ndarray]  # the arrays that NumPy sees, by the number of their variable

_MAX_KEPT_BYTES = 1 << 19  # per set of sizes


@dataclass(frozen=True)
class SizeIndex:
    """Stands for one result of a schedule's size function."""

    index: int


class HostStep(NamedTuple):
    primitive: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    parameters: dict[str, Any]
    size_parameters: dict[str, Any]  # those that hold a SizeIndex
    released: tuple[int, ...] = ()  # the registers that no later step reads


class LaunchStep(NamedTuple):
    """Consecutive launches. Their buffers are in the arena, unless NumPy sees them."""

    table_offset: int  # in words
    operands: tuple[tuple[int, int], ...]  # each buffer's index, and its register
    results: tuple[tuple[int, int, Any, np.dtype], ...]  # likewise, with its shape and dtype
    released: tuple[int, ...] = ()


class Totals(NamedTuple):
    flops: int
    largest_bytes: int  # of any array
    arena_bytes: int
    scratch_bytes: int  # per thread


@dataclass(frozen=True)
class Schedule:
    """The arguments of `sizes` are the thread count and the symbols' sizes.

    Its results are the `Totals`, each buffer's offset in the arena, the addend of each of `size_words`, and
    then the sizes that only steps need.
    """

    sizes: SizeFunction
    table: LaunchTable | None
    size_words: np.ndarray  # indices into `table`
    buffer_count: int
    offset_tables: tuple[tuple[int, Any], ...]  # each one's buffer index, and the fields of its OffsetTable
    size_steps: tuple[HostStep, ...]  # they depend on the sizes alone, so calls may share their results
    steps: tuple[HostStep | LaunchStep, ...]
    constants: Registers
    inputs: tuple[int, ...]  # the registers of the model's inputs
    results: tuple[tuple[int, bool], ...]  # each one's register, and whether no other array shares its memory
    is_last: bool  # otherwise the first result is the next symbol's value
    result_types: tuple[tuple[Layout, SymbolicShape], ...]  # of the last stage

    @functools.cached_property
    def linked_words(self) -> np.ndarray:
        return self.table.link() if self.table else np.zeros(0, np.int64)


@dataclass(frozen=True)
class Rejection:
    """The sizes that need an exact program: those that pass the guards of `sizes`."""

    sizes: SizeFunction
    reason: str


class SizedSchedule:
    """A schedule with the results of its size function filled in. Calls may run side by side."""

    def __init__(self, schedule: Schedule, sizes: list[int], thread_count: int) -> None:
        self.schedule, self._sizes, self._thread_count = schedule, sizes, thread_count
        first_offset = len(Totals._fields)
        first_word = first_offset + schedule.buffer_count
        self.totals = Totals(*sizes[:first_offset])
        self._arena_offsets = np.array(sizes[first_offset:first_word], np.int64)
        self._words = schedule.linked_words.copy()
        self._words[schedule.size_words] += np.array(sizes[first_word:][: len(schedule.size_words)], np.int64)
        self._offset_tables = [
            (index, OffsetTable(*self._resolve(fields)).compute()) for index, fields in schedule.offset_tables
        ]
        self._table_addresses = [(index, table.ctypes.data) for index, table in self._offset_tables]
        self._steps = [(step, self._prepare(step)) for step in schedule.steps]
        self._constants: Registers | None = None

    def _get_constants(self) -> Registers:
        """Return the schedule's constants and the results of its size steps, which are kept if small."""
        if self._constants is not None:
            return self._constants
        registers = dict(self.schedule.constants)
        for step in self.schedule.size_steps:
            _run_host_step(step, self._prepare(step), registers)
            for register in step.released:
                del registers[register]
        computed = registers.keys() - self.schedule.constants.keys()
        if sum(registers[register].nbytes for register in computed) <= _MAX_KEPT_BYTES:
            self._constants = registers
        return registers

    def _resolve(self, tree: Any) -> Any:
        if type(tree) is SizeIndex:
            return self._sizes[tree.index]
        return tuple([self._resolve(item) for item in tree]) if type(tree) is tuple else tree

    def _prepare(self, step: HostStep | LaunchStep) -> Any:
        """Return a host step's function, or the results of launches and the address of their entry."""
        if isinstance(step, LaunchStep):
            return self._resolve(step.results), self._words.ctypes.data + 8 * step.table_offset
        if not step.parameters and not step.size_parameters:
            return RULES[step.primitive]
        sized = {name: self._resolve(tree) for name, tree in step.size_parameters.items()}
        return functools.partial(RULES[step.primitive], **step.parameters, **sized)

    def run(self, registers: Registers) -> list[np.ndarray]:
        """Return the results. `registers` holds the inputs, and keeps what later stages read."""
        schedule, totals = self.schedule, self.totals
        arena = acquire_arena(totals.arena_bytes)
        pool = acquire_pool(self._thread_count, totals.scratch_bytes)
        buffers = self._arena_offsets + arena.address
        buffers[0] = 0  # the base of constants, whose offsets are addresses
        for index, address in self._table_addresses:
            buffers[index] = address
        buffers_address = get_address(buffers)
        run_launches = load_runner(schedule.table.runtime) if schedule.table else None
        with np.errstate(all="ignore"):
            registers.update(self._get_constants())
            for step, prepared in self._steps:
                if type(step) is HostStep:
                    _run_host_step(step, prepared, registers)
                elif run_launches:
                    for index, register in step.operands:  # type: ignore[misc]
                        registers[register] = array = np.asarray(registers[register], order="C")
                        buffers[index] = get_address(array)
                    for index, register, shape, dtype in prepared[0]:
                        registers[register] = array = np.empty(shape, dtype)
                        buffers[index] = get_address(array)
                    run_launches(pool.address, prepared[1], buffers_address)
                for register in step.released:
                    del registers[register]
        release_pool(pool)
        release_arena(arena)
        return [
            np.asarray(registers[register], order="C")
            if is_exclusive or not schedule.is_last
            else np.array(registers[register], order="C")
            for register, is_exclusive in schedule.results
        ]


def _run_host_step(step: HostStep, function: Callable[..., Any], registers: Registers) -> None:
    value = function(*[registers[register] for register in step.operands])
    if type(value) is list:
        registers.update(zip(step.results, value, strict=True))
    else:
        registers[step.results[0]] = value

"""Schedules one stage of a generic trace on example sizes, for all the sizes that pass the same guards."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from jax.core import Atom

from mnnjax.lowering.generic.host_primitives import get_rule_parameters
from mnnjax.lowering.generic.patterns import solve_symbol
from mnnjax.lowering.generic.schedule import HostStep, LaunchStep, Rejection, Schedule, SizeIndex, Totals
from mnnjax.lowering.generic.substitution import Substitution
from mnnjax.lowering.generic.tracing import GenericTrace
from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn, Literal, Var
from mnnjax.lowering.kernels import assembler
from mnnjax.lowering.kernels.expressions import Expression, Recorder, max_size
from mnnjax.lowering.kernels.jaxprs import get_aval, get_variables
from mnnjax.lowering.kernels.operations import Convolution, Deconvolution, Matmul, Scheduler, Temporary
from mnnjax.lowering.kernels.selection.arena_plan import plan_arena
from mnnjax.lowering.kernels.selection.calls import (
    Item,
    KernelCall,
    group_calls,
    list_launches,
    list_operands,
)
from mnnjax.lowering.kernels.selection.chains import chain_calls
from mnnjax.lowering.kernels.selection.dataflow import is_reshape
from mnnjax.lowering.kernels.selection.select import Selector
from mnnjax.lowering.kernels.target import Target
from mnnjax.lowering.kernels.view import OffsetTable


def schedule_stage(
    trace: GenericTrace, divisors: Sequence[int], thread_count: int, sizes: Sequence[int], target: Target
) -> Schedule | Rejection:
    """`sizes` are those of the pattern's symbols, and then the values that the earlier stages computed."""
    recorder = Recorder([thread_count, *sizes])
    try:
        return _schedule_stage(trace, divisors, recorder, target)
    except TypeError as error:  # an expression has reached code that needs an integer
        return Rejection(recorder.compile([]), f"a kernel needs a fixed size: {error}")


def _schedule_stage(
    trace: GenericTrace, divisors: Sequence[int], recorder: Recorder, target: Target
) -> Schedule | Rejection:
    threads, *symbols = recorder.symbols
    stage_index = len(symbols) - len(divisors)
    divisors = [*divisors, *[1] * stage_index]
    if not all(size > 1 for size in symbols):
        return Rejection(recorder.compile([]), "a length that depends on data is less than 2")
    substitution = Substitution([*map(solve_symbol, symbols, divisors, strict=True)])
    for constraint in trace.constraints:
        with suppress(NameError):  # it holds a symbol of a later stage
            if not substitution.evaluate(constraint):
                return Rejection(recorder.compile([]), f"the sizes violate the constraint {constraint!r}")

    stage, source = trace.stages[stage_index], trace.jaxpr
    jaxpr = Jaxpr(
        [*map(substitution.convert_atom, source.constvars)],
        [],
        [*map(substitution.convert_atom, stage.results)],
        [*map(substitution.convert_equation, stage.equations)],
        debug_info=source.debug_info.with_unknown_names(),
        consts=source.consts,
    )
    shapes = (get_aval(var).shape for var in substitution.variables.values())
    if not all(size > 0 for shape in shapes for size in shape if isinstance(size, Expression)):
        return Rejection(recorder.compile([]), "a tensor is empty")
    assembler.start_compiling_runtime(target)
    scheduler = Scheduler(target, threads, assembler.start_compiling_kernel)  # type: ignore[arg-type]
    items = chain_calls(Selector(jaxpr, scheduler, is_generic=True).select(), jaxpr.outvars, scheduler)
    variables = [*source.all_invars, *(var for equation in source.eqns for var in equation.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}
    registers = {converted: numbers[var] for var, converted in substitution.variables.items()}
    builder = _ScheduleBuilder(jaxpr, items, registers, len(variables), stage is trace.stages[-1])
    return builder.build(recorder, tuple(numbers[var] for var in source.invars[1:]), trace, target)


class _ScheduleBuilder:
    def __init__(
        self, jaxpr: Jaxpr, items: list[Item], registers: dict[Var, int], register_count: int, is_last: bool
    ) -> None:
        self._jaxpr, self._items, self._registers, self._is_last = jaxpr, items, registers, is_last
        self._register_count = register_count
        self._known = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        self._constants: dict[int, np.ndarray] = {}
        self._calls = [item for item in items if isinstance(item, KernelCall)]
        self._launches = list_launches(self._calls)
        views = [view for launch in self._launches for view in launch.get_views()]
        for view in views:
            view.check_bounds()
        # By buffer, or for an offset table by its contents. Index 0 is the base of constants.
        self._buffers: dict[Any, int] = {}
        self._offset_tables: dict[int, OffsetTable] = {}
        for buffer in (view.buffer for view in views if not isinstance(view.buffer, np.ndarray)):
            self._buffers.setdefault(buffer, len(self._buffers) + 1)
            if isinstance(buffer, OffsetTable):
                self._offset_tables[self._buffers[buffer]] = buffer
        read_by_host = [atom for item in items if isinstance(item, JaxprEqn) for atom in item.invars]
        visible = {atom for atom in (*read_by_host, *jaxpr.outvars) if isinstance(atom, Var)}
        self._in_arena = {call.result for call in self._calls} - visible
        self._sizes: list[Any] = []

    def build(
        self, recorder: Recorder, inputs: tuple[int, ...], trace: GenericTrace, target: Target
    ) -> Schedule:
        size_equations, items = self._split_size_equations()
        groups = [*size_equations, *group_calls(items)]
        locations = {buffer: (index, 0) for buffer, index in self._buffers.items()}
        words: list[Any] = []
        table_offsets = []
        for group in groups:
            table_offsets.append(len(words))
            if isinstance(group, list):
                words += assembler.encode_entry(list_launches(group), locations, target)
        addends = {index: word[1] if isinstance(word, tuple) else word for index, word in enumerate(words)}
        addends = {index: addend for index, addend in addends.items() if isinstance(addend, Expression)}
        for index in addends:
            words[index] = (words[index][0], 0) if isinstance(words[index], tuple) else 0

        arena = plan_arena(self._launches, lambda x: isinstance(x, Temporary) or x in self._in_arena)
        arena_offsets = [0, *(arena.offsets.get(buffer, 0) for buffer in self._buffers)]
        equations = self._jaxpr.eqns
        totals = Totals(
            sum(map(_count_flops, equations)),
            max_size(0, *(_count_bytes(var) for equation in equations for var in equation.outvars)),
            arena.byte_count,
            max_size(0, *(launch.scratch_bytes for launch in self._launches)),
        )
        self._sizes = [*totals, *arena_offsets, *addends.values()]
        steps = [*map(self._create_step, groups, table_offsets, strict=True)]
        results = [self._get_register(atom) for atom in self._jaxpr.outvars]
        tables = [(index, (x.shape, x.strides, x.step)) for index, x in self._offset_tables.items()]
        offset_tables = self._index_sizes(tuple(tables))
        ordered_steps = self._release_registers(steps, results)
        return Schedule(
            recorder.compile(self._sizes),
            assembler.create_table(words, 0, target) if words else None,
            np.array(list(addends), np.int64),
            len(arena_offsets),
            offset_tables,
            ordered_steps[: len(size_equations)],
            ordered_steps[len(size_equations) :],
            self._constants,
            inputs,
            tuple(zip(results, self._find_exclusive_results(), strict=True)),
            self._is_last,
            trace.result_types,
        )

    def _split_size_equations(self) -> tuple[list[Any], list[Any]]:
        """Return the equations that read only sizes and constants, and the other items."""
        known, size_equations, others = set(self._known), [], []
        for item in self._items:
            if isinstance(item, JaxprEqn) and known.issuperset(get_variables(item.invars)):
                known.update(item.outvars)
                size_equations.append(item)
            else:
                others.append(item)
        return size_equations, others

    def _index_sizes(self, tree: Any) -> Any:
        if isinstance(tree, Expression):
            self._sizes.append(tree)
            return SizeIndex(len(self._sizes) - 1)
        return tuple(map(self._index_sizes, tree)) if type(tree) is tuple else tree

    def _get_register(self, atom: Atom) -> int:
        if isinstance(atom, Literal):
            register, value = self._register_count + len(self._constants), atom.val
        elif atom in self._known:
            register, value = self._registers[atom], self._known[atom]
        else:
            return self._registers[atom]
        self._constants[register] = np.require(np.asarray(value), get_aval(atom).dtype, ["C", "ALIGNED"])
        return register

    def _create_step(self, run: JaxprEqn | list[KernelCall], table_offset: int) -> HostStep | LaunchStep:
        if not isinstance(run, list):
            equation = run
            parameters: dict[str, Any] = {}
            size_parameters: dict[str, Any] = {}
            for name, value in get_rule_parameters(equation).items():
                size_count = len(self._sizes)
                indexed = self._index_sizes(value)
                (size_parameters if len(self._sizes) > size_count else parameters)[name] = indexed
            operands, results = (
                tuple(map(self._get_register, x)) for x in (equation.invars, equation.outvars)
            )
            return HostStep(equation.primitive.name, operands, results, parameters, size_parameters)
        written = [call.result for call in run if call.result not in self._in_arena]
        read = [var for var in list_operands(run) if var not in self._in_arena]
        return LaunchStep(
            table_offset,
            tuple((self._buffers[var], self._registers[var]) for var in read),
            tuple(
                (
                    self._buffers[x],
                    self._registers[x],
                    self._index_sizes(get_aval(x).shape),
                    get_aval(x).dtype,
                )
                for x in written
            ),
        )

    def _release_registers(self, steps: list[Any], results: list[int]) -> tuple[Any, ...]:
        """A stage that is not the last keeps its inputs, which later stages may read."""
        computed = {self._registers[var] for equation in self._jaxpr.eqns for var in equation.outvars}
        kept, released_steps = set(results), []
        for step in reversed(steps):
            used = [*step.operands, *step.results]
            used = used if isinstance(step, HostStep) else [each[1] for each in used]
            released = {each for each in used if self._is_last or each in computed} - kept
            kept |= released
            released_steps.append(step._replace(released=tuple(released)))
        return tuple(reversed(released_steps))

    def _find_exclusive_results(self) -> list[bool]:
        """A kernel's result needs no copy to become an output, unless another output shares it."""
        reshapes = {
            x.outvars[0]: x.invars[0] for x in self._items if isinstance(x, JaxprEqn) and is_reshape(x)
        }
        unclaimed, flags = {id(call.result) for call in self._calls}, []
        for atom in self._jaxpr.outvars:
            while isinstance(atom, Var) and atom in reshapes:
                atom = reshapes[atom]
            flags.append(id(atom) in unclaimed)
            unclaimed.discard(id(atom))
        return flags


def _count_bytes(var: Var) -> Any:
    return get_aval(var).size * get_aval(var).dtype.itemsize


def _count_flops(equation: JaxprEqn) -> Any:
    match operation := equation.params.get("operation"):
        case Matmul():
            return math.prod(operation.shape) * (2 * get_aval(equation.invars[1]).shape[-1])
        case Convolution():
            return math.prod(operation.shape) * (2 * math.prod(operation.weight.shape[1:]))
        case Deconvolution():
            return get_aval(equation.invars[1]).size * (2 * math.prod(operation.weight.shape[1:]))
    return 0

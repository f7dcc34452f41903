"""Replaces a `scan` whose body is a recurrent cell with one operation, so that no XLA loop remains.

A cell multiplies states of [row, unit] by constant matrices, slices the products into gates, and is otherwise
elementwise. Its formulas are translated from the body, whichever op or subgraph that came from.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.control.induction import step_slice_p
from mnnjax.lowering.interpreter.core import use_default_jax_config
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn, Literal, Var, eval_jaxpr_p
from mnnjax.lowering.kernels.codegen.formula import FLOAT32, Formula, Step
from mnnjax.lowering.kernels.jaxprs import get_aval, inline_calls, is_rounding_guard
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.recurrent_cell import MAX_GATE_COUNT, Phase, schedule_recurrent_cell
from mnnjax.lowering.kernels.operations import Copy, Operation, Scheduler
from mnnjax.lowering.kernels.primitives import operation_p
from mnnjax.lowering.kernels.selection.dataflow import is_reshape
from mnnjax.lowering.kernels.selection.translation import is_translatable, translate_equation
from mnnjax.lowering.kernels.view import View

_MAX_EQUATION_COUNT = 256
_MAX_INPUT_COUNT = 12
_MAX_PHASE_COUNT = 4
_IDENTITY = Step("stop_gradient", (), FLOAT32)


@dataclass(frozen=True, eq=False)
class Recurrence(Operation):
    """[slot, step boundary, row, unit]: the states, and then the other values that the phases store.

    The inputs are the initial states, and then operands of [step, row, gate, unit]. The arrays that `phases`
    index are each state before a step, each gate of each operand, and each slot after the step.
    """

    phases: tuple[Phase, ...]
    state_count: int
    is_reverse: bool

    def schedule(self, scheduler: Scheduler, output: Output, *inputs: View) -> list[Launch]:
        slots, boundary_count = _unstack(output.destination, 0), self.shape[1]
        first, before, after = slice(1), slice(boundary_count - 1), slice(1, None)
        if self.is_reverse:
            first, before, after = slice(boundary_count - 1, None), after, before
        launches = [
            launch
            for state, slot in zip(inputs[: self.state_count], slots, strict=False)
            for launch in Copy(state.shape).schedule(scheduler, Output(slot[[first]]), state)
        ]
        arrays = [
            *(slot[[before]] for slot in slots[: self.state_count]),
            *(gate for operand in inputs[self.state_count :] for gate in _unstack(operand, 2)),
            *(slot[[after]] for slot in slots),
        ]
        target, thread_count = scheduler.target, scheduler.thread_count
        return [
            *launches,
            schedule_recurrent_cell(self.phases, arrays, self.is_reverse, target, thread_count),
        ]


def _unstack(view: View, axis: int) -> list[View]:
    shape = (*view.shape[:axis], *view.shape[axis + 1 :])
    return [view.slice_axis(axis, index, index + 1).reshape(shape) for index in range(view.shape[axis])]


class _UnsupportedCellError(Exception):
    """The scan stays with XLA."""


def _require(condition: object) -> None:
    if not condition:
        raise _UnsupportedCellError


@dataclass(frozen=True, eq=False)
class _Node:
    """A value of [row, unit] in one step: the result of `step` on `inputs`, or else a formula's parameter."""

    step: Step | None = None
    inputs: tuple[_Node, ...] = ()


class _Product(NamedTuple):
    weights: np.ndarray  # [gate, unit, term]
    source: _Node
    gates: list[_Node]


class _CellTracer:
    """Interprets a scan's body. A value that changes between steps is a list of gates: [row, gate, unit].

    Any other value is an array of the enclosing trace.
    """

    def __init__(self, scan: JaxprEqn) -> None:
        self._parameters, self._body = scan.params, inline_calls(scan.params["jaxpr"], keeps_metadata=False)
        operation = next((each for each in self._body.eqns if each.primitive is operation_p), None)
        if operation is None or len(self._body.eqns) > _MAX_EQUATION_COUNT or scan.effects:
            raise _UnsupportedCellError
        *row_shape, self._unit_count = get_aval(operation.invars[1]).shape
        self._step_count, self._row_count = scan.params["length"], math.prod(row_shape)
        _require(isinstance(self._unit_count, int) and self._step_count != 0)
        self._operands: list[Array] = []
        self._operand_gates: list[_Node] = []
        self._products: list[_Product] = []
        self._directions: set[bool] = set()  # whether each sequence is read from its end

    def trace(self, *inputs: Array) -> list[Array]:
        """Return the scan's results, and then its stacked results in the opposite order."""
        constants, states, sequences = map(list, self._parameters["ft_in"].update(inputs).unpack())
        _require(all(self._count_gates(state) == 1 for state in states))
        previous = [_Node() for _ in states]
        items = [None if x.dtype == np.int32 else self._add_sequence(x, False) for x in sequences]
        values = dict(zip(self._body.invars, [*constants, *([x] for x in previous), *items], strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

        for equation in self._body.eqns:
            values.update(zip(equation.outvars, self._apply(equation, read(equation.invars)), strict=True))
        results = read(self._body.outvars)
        _require(all(isinstance(each, list) and len(each) == 1 for each in results))
        _require(all(get_aval(atom).dtype == FLOAT32 for atom in self._body.outvars))
        # A sequence bounds the memory that the states of all steps take.
        _require(len(self._directions) == 1 and 0 < len(self._products) <= _MAX_PHASE_COUNT)
        _require(len(states) + len(self._operands) <= _MAX_INPUT_COUNT)

        nodes, (is_reverse,) = [node for (node,) in results], self._directions
        slots = nodes[: len(states)] + [x for x in nodes[len(states) :] if x not in nodes[: len(states)]]
        phases, slot_count = self._create_phases(previous, slots)
        state_shape = (1, self._row_count, self._unit_count)
        shape = (slot_count, self._step_count + 1, *state_shape[1:])
        history = operation_p.bind(
            self._context,
            *(state.reshape(state_shape) for state in states),
            *self._operands,
            operation=Recurrence(shape, phases, len(states), is_reverse),
        )

        def slice_steps(slot: int, start: int, count: int) -> Array:
            return jax.lax.slice(history, (slot, start, 0, 0), (slot + 1, start + count, *shape[2:]))

        last = 0 if is_reverse else self._step_count
        final = [slice_steps(slot, last, 1).reshape(state.shape) for slot, state in enumerate(states)]
        stacks = [
            slice_steps(slots.index(node), int(not is_reverse), self._step_count).reshape(
                self._step_count, *get_aval(atom).shape
            )
            for node, atom in list(zip(nodes, self._body.outvars, strict=True))[len(states) :]
        ]
        flipped = [jax.lax.rev(stack, [0]) for stack in stacks]
        return final + (stacks + flipped if is_reverse == self._parameters["reverse"] else flipped + stacks)

    def _count_gates(self, x: Any) -> int:
        gate_count = x.size // (self._row_count * self._unit_count)
        _require(isinstance(gate_count, int) and x.size == self._row_count * gate_count * self._unit_count)
        _require(x.dtype == FLOAT32 and 0 < gate_count <= MAX_GATE_COUNT)
        return gate_count

    def _add_operand(self, x: Array, item: Any) -> list[_Node]:
        """`x` holds an array of the type `item` for each step."""
        gates = [_Node() for _ in range(self._count_gates(item))]
        self._operands.append(x.reshape(self._step_count, self._row_count, len(gates), self._unit_count))
        self._operand_gates += gates
        return gates

    def _add_sequence(self, x: Array, is_descending: bool) -> list[_Node]:
        self._directions.add(is_descending != self._parameters["reverse"])
        return self._add_operand(x, jax.core.ShapedArray((x.size // self._step_count,), x.dtype))

    def _apply(self, equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        """The value of the scan's counter is None."""
        name, parameters = equation.primitive.name, equation.params
        if equation.primitive is step_slice_p and inputs[1] is None and not isinstance(inputs[0], list):
            axis, start = parameters["axis"], parameters["start"]
            _require(math.prod(inputs[0].shape[:axis]) == 1)
            stop = start + self._step_count * parameters["size"]
            sequence = jax.lax.slice_in_dim(inputs[0], start, stop, axis=axis)
            return [self._add_sequence(sequence, parameters["is_descending"])]
        _require(all(each is not None for each in inputs))
        if not any(isinstance(each, list) for each in inputs):
            results = equation.primitive.bind(*inputs, **parameters)
            return results if equation.primitive.multiple_results else [results]
        if equation.primitive is operation_p:
            return [self._multiply(equation, *inputs[:2])]
        x, result = get_aval(equation.invars[0]), get_aval(equation.outvars[0])
        if name == "transpose":
            axes = [axis for axis in parameters["permutation"] if x.shape[axis] != 1]
            _require(axes == sorted(axes))
            return inputs[:1]
        if is_reshape(equation) or is_rounding_guard(equation) or name == "copy":
            _require(isinstance(inputs[0], list) and x.size == result.size)
            return inputs[:1]
        if name == "split":
            bounds = pairwise(accumulate(parameters["sizes"], initial=0))
            return [self._slice(inputs[0], x.shape, parameters["axis"], *pair) for pair in bounds]
        if name == "slice":
            axes = [axis for axis, size in enumerate(x.shape) if size != result.shape[axis]] or [0]
            _require(len(axes) == 1 and set(parameters["strides"] or [1]) == {1})
            start, stop = (parameters[key][axes[0]] for key in ("start_indices", "limit_indices"))
            return [self._slice(inputs[0], x.shape, axes[0], start, stop)]
        _require(is_translatable(equation))
        for index, atom in enumerate(equation.invars):
            if isinstance(inputs[index], list):
                _require(get_aval(atom).shape == result.shape)
            else:
                repeated = jnp.broadcast_to(inputs[index], (self._step_count, *result.shape))
                inputs[index] = self._add_operand(repeated, result.update(dtype=get_aval(atom).dtype))
        step = translate_equation(equation, ())
        return [[_Node(step, gates) for gates in zip(*inputs, strict=True)]]

    def _slice(
        self, gates: list[_Node], shape: Sequence[int], axis: int, start: int, stop: int
    ) -> list[_Node]:
        start, stop = (bound * math.prod(shape[axis + 1 :]) for bound in (start, stop))
        _require(math.prod(shape[:axis]) == self._row_count and start != stop)
        _require(start % self._unit_count == stop % self._unit_count == 0)
        return gates[start // self._unit_count : stop // self._unit_count]

    def _multiply(self, equation: JaxprEqn, context: Array, x: Any) -> list[_Node]:
        x_shape, result = get_aval(equation.invars[1]).shape, get_aval(equation.outvars[0])
        _require(len(equation.invars) == 2 and len(x) == 1 and x_shape[-1] == self._unit_count)
        matrix = equation.params["operation"].load_matrix()
        _require(matrix is not None and matrix.shape[1] == x_shape[-1] and result.shape[:-1] == x_shape[:-1])
        gates = [_Node() for _ in range(self._count_gates(result))]
        self._products.append(_Product(matrix.reshape(len(gates), -1, self._unit_count), x[0], gates))
        self._context = context
        return gates

    def _create_phases(self, previous: list[_Node], results: list[_Node]) -> tuple[tuple[Phase, ...], int]:
        """Return the phases and the number of slots. The last phase stores `results` in the first slots."""
        _require(self._products[0].source in previous)
        *earlier, _ = self._products
        stored = [[*product.gates, self._products[index + 1].source] for index, product in enumerate(earlier)]
        arrays: list[_Node | None] = [*previous, *self._operand_gates, *[None] * len(results)]
        indices = range(len(arrays) - len(results), len(arrays))
        array_count, phases = len(arrays) + sum(map(len, stored)), []
        for product, nodes in zip(self._products, [*stored, results], strict=True):
            parameters = [*arrays, *[None] * (array_count - len(arrays)), *product.gates]
            formulas = [_create_formula(node, parameters) for node in nodes]
            destinations = indices if nodes is results else range(len(arrays), len(arrays) + len(nodes))
            outputs = tuple(zip(destinations, formulas, strict=True))
            phases.append(Phase(product.weights, arrays.index(product.source), outputs))
            arrays += nodes
        return tuple(phases), array_count - indices.start


def _create_formula(result: _Node, parameters: Sequence[_Node | None]) -> Formula:
    indices = {node: index for index, node in enumerate(parameters)}
    steps: list[Step] = []

    def add_node(node: _Node) -> int:
        if node not in indices:
            assert node.step is not None
            steps.append(node.step._replace(inputs=tuple(map(add_node, node.inputs))))
            indices[node] = len(parameters) + len(steps) - 1
        return indices[node]

    add_node(_Node(_IDENTITY, (result,)))
    return Formula(len(parameters), tuple(steps))


def replace_scans(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` has its calls inlined. The reversal that follows a backward layer cancels."""
    reversals = {
        each.invars[0]: each.outvars[0]
        for each in jaxpr.eqns
        if each.primitive.name == "rev" and each.params["dimensions"] == (0,) and type(each.invars[0]) is Var
    }
    equations, replaced = [], set()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "scan":
            with suppress(_UnsupportedCellError), use_default_jax_config():
                call = jax.make_jaxpr(_CellTracer(equation).trace)(*map(get_aval, equation.invars))
                stacks = equation.outvars[2 * len(equation.outvars) - len(call.outvars) :]
                flipped = [reversals.get(stack) or Var(stack.aval) for stack in stacks]
                replaced.update(flipped)
                outputs = [*equation.outvars, *flipped]
                equation = equation.replace(None, outputs, eval_jaxpr_p, {"call_jaxpr": call})
        if equation.primitive.name != "rev" or equation.outvars[0] not in replaced:
            equations.append(equation)
    return inline_calls(jaxpr.replace(eqns=equations)) if equations != jaxpr.eqns else jaxpr

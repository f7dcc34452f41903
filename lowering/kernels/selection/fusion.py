"""Grows an operation's epilogue over the elementwise equations that follow it.

The epilogue of a copy may also reduce along the last axes, which makes the operation `Rowwise`. So a softmax
or a normalization is one kernel, whether the file holds it as one op or as several.
"""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from jax.core import Atom

from mnnjax.lowering.jax_core import JaxprEqn, Var
from mnnjax.lowering.kernels.codegen.formula import STORABLE_DTYPES, Formula, Step
from mnnjax.lowering.kernels.jaxprs import get_aval, is_rounding_guard
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.rowwise import MAX_ROW_LENGTH, REDUCTIONS
from mnnjax.lowering.kernels.operations import Copy, Operation, Rowwise
from mnnjax.lowering.kernels.selection.dataflow import Dataflow, is_reshape
from mnnjax.lowering.kernels.selection.translation import is_translatable, translate_equation
from mnnjax.lowering.kernels.view import LayoutError, View

_MAX_EQUATION_COUNT = 48


@dataclass(frozen=True)
class Fusion:
    """An operation and its epilogue. Only `result` is used outside it."""

    operation: Operation
    inputs: list[Atom]
    anchor: JaxprEqn  # whose op the kernel is attributed to
    result: Var
    equation_indices: tuple[int, ...] = ()  # of the epilogue
    rearrangements: tuple[JaxprEqn, ...] = ()  # its reshapes and transposes
    operands: tuple[View, ...] = ()  # in the shape of the operation
    epilogue: Formula = field(default_factory=Formula)
    reduced_rank: int = 0  # of the last axes, if `result` has one element for all of them

    def to_operation_shape(self, view: View) -> View:
        """Undo the rearrangements. Raises LayoutError if the kernels can't address the outcome."""
        for equation in reversed(self.rearrangements):
            if is_reshape(equation):
                view = view.reshape(get_aval(equation.invars[0]).shape)
            else:
                view = view.transpose(np.argsort(equation.params["permutation"]).tolist())
        self.operation.check_output_view(view)
        return view

    def create_output(self, destination: View) -> Output:
        """`destination` has the shape of `result`. Raises LayoutError if the kernels can't write it."""
        if self.reduced_rank:
            shape = self.operation.shape
            view = destination.reshape((*shape[: -self.reduced_rank], *[1] * self.reduced_rank)).broadcast_to(
                shape
            )
        else:
            view = self.to_operation_shape(destination)
        if not (view.has_contiguous_rows or self.reduced_rank) or view.dtype not in STORABLE_DTYPES:
            raise LayoutError(f"can't store {view.dtype} with the strides {view.strides}")
        return Output(view, self.operands, self.epilogue)


def get_iteration_shape(equation: JaxprEqn) -> tuple[int, ...]:
    """Return the shape of a reduction's operand, or of an elementwise equation's result."""
    return get_aval(
        equation.invars[0] if equation.primitive.name in REDUCTIONS else equation.outvars[0]
    ).shape


def grow_epilogue(dataflow: Dataflow, fusion: Fusion, first_uses: list[int], claimed: set[int]) -> Fusion:
    """Return the longest extension of `fusion` over equations that are not `claimed`.

    `first_uses` are the equations that the epilogue may start with.
    """
    for candidate in _list_extensions(dataflow, fusion, first_uses, claimed):
        try:
            candidate.create_output(dataflow.get_buffer(candidate.result))
        except LayoutError:
            continue
        fusion = candidate
    return fusion


def _list_extensions(
    dataflow: Dataflow, fusion: Fusion, first_uses: list[int], claimed: set[int]
) -> Iterator[Fusion]:
    """Absorb users in program order, and yield the fusion whenever only its last value is still needed."""
    builder = _EpilogueBuilder(dataflow, fusion)
    pending, is_closed = sorted(first_uses), True
    indices: list[int] = []
    while pending and len(indices) < _MAX_EQUATION_COUNT:
        index = pending[0]
        if index == len(dataflow.equations) or index in claimed:
            return
        equation = dataflow.equations[index]
        try:
            builder.add(equation, is_only_use=is_closed and len(pending) == 1)
        except LayoutError:
            return
        while pending and pending[0] == index:
            heapq.heappop(pending)
        result, is_closed = equation.outvars[0], not pending
        indices.append(index)
        if is_closed and (extended := builder.build(result)):
            yield replace(extended, equation_indices=tuple(indices))
        if result in dataflow.materialized:
            return
        for use in dataflow.uses[result]:
            heapq.heappush(pending, use)


class _EpilogueBuilder:
    """Its values have the shape of the result, or else one element per row, with or without unit axes."""

    def __init__(self, dataflow: Dataflow, fusion: Fusion) -> None:
        self._dataflow, self._fusion = dataflow, fusion
        self._shape = get_aval(fusion.result).shape
        self._row_shapes: list[tuple[int, ...]] = []
        self._operands: list[View] = []
        self._steps: list[Step] = []
        # Parameters are numbered from 0, and steps from -1 downward until their number is known.
        self._indices: dict[Any, int] = {fusion.result: 0}

    def add(self, equation: JaxprEqn, is_only_use: bool) -> None:
        """Raises LayoutError if the epilogue can't hold `equation`."""
        name, shapes = equation.primitive.name, [self._shape, *self._row_shapes]
        if name in REDUCTIONS:
            self._start_reducing(equation)
            self._add_step(equation)
        elif is_reshape(equation) or name in ("transpose", "broadcast_in_dim"):
            self._add_rearrangement(equation, is_only_use)
        elif is_rounding_guard(equation) and get_aval(equation.outvars[0]).shape in shapes:
            self._indices[equation.outvars[0]] = self._get_index(equation.invars[0], equation)
        elif is_translatable(equation) and get_aval(equation.outvars[0]).shape in shapes:
            self._add_step(equation)
        else:
            raise LayoutError(f"can't fuse {name}")

    def _add_step(self, equation: JaxprEqn) -> None:
        inputs = [self._get_index(atom, equation) for atom in equation.invars]
        self._steps.append(translate_equation(equation, inputs))
        self._indices[equation.outvars[0]] = -len(self._steps)

    def _start_reducing(self, equation: JaxprEqn) -> None:
        x, axes, shape = get_aval(equation.invars[0]), equation.params["axes"], self._shape
        first, operation = min(axes, default=len(shape)), self._fusion.operation
        row_rank, row_length = len(shape) - first, math.prod(shape[axis] for axis in axes)
        has_same_rows = isinstance(operation, Rowwise) and operation.row_rank == row_rank
        if not (isinstance(operation, Copy) or has_same_rows) or self._fusion.rearrangements:
            raise LayoutError("expected a reduction in a copy's epilogue, along the axes of any earlier one")
        are_trailing = x.shape == shape and all(
            axis in axes or shape[axis] == 1 for axis in range(first, len(shape))
        )
        if not (x.dtype == np.float32 and are_trailing and 1 < row_length <= MAX_ROW_LENGTH):
            raise LayoutError(f"expected a reduction of float32 rows, got one along the axes {axes}")
        self._fusion = replace(self._fusion, operation=Rowwise(shape, row_rank))
        self._row_shapes = [(*shape[:first], *[1] * count) for count in range(row_rank + 1)]
        for operand in self._operands:
            self._fusion.operation.check_output_view(operand)

    def _add_rearrangement(self, equation: JaxprEqn, is_only_use: bool) -> None:
        (x,), (result,), name = equation.invars[:1], equation.outvars, equation.primitive.name
        old, new = get_aval(x).shape, get_aval(result).shape
        if name == "broadcast_in_dim":
            axes = equation.params["broadcast_dimensions"]
            keeps_rows = new in (self._shape, *self._row_shapes) and all(
                axis == index or old[index] == 1 for index, axis in enumerate(axes)
            )
        else:
            keeps_rows = name != "transpose" and new in self._row_shapes
        if keeps_rows and old in self._row_shapes:
            self._indices[result] = self._indices[x]
        elif is_only_use and old == self._shape and name != "broadcast_in_dim":
            self._fusion = replace(self._fusion, rearrangements=(*self._fusion.rearrangements, equation))
            self._indices, self._shape, self._row_shapes = {result: self._indices[x]}, new, []
        else:
            raise LayoutError(f"can't fuse {name}")

    def _get_index(self, atom: Atom, user: JaxprEqn) -> int:
        shape = get_iteration_shape(user)
        if isinstance(atom, Var) and (known := self._dataflow.skip_guards(atom, self._indices)) is not None:
            if len(get_aval(atom).shape) not in (0, len(shape)):
                raise LayoutError("can't broadcast a row's value along other axes")
            return self._indices[known]
        view = self._dataflow.find_view(atom)
        if view.dtype not in STORABLE_DTYPES:
            raise LayoutError(f"can't load {view.dtype}")
        is_scalar = isinstance(view.buffer, np.ndarray) and view.buffer_size == 1
        key = (view.dtype, view.buffer.tobytes()) if is_scalar else (atom, len(shape))
        if key not in self._indices:
            view = view.broadcast_to(shape)
            if len(shape) < len(self._shape):
                view = view.reshape(self._row_shapes[-1])
            self._operands.append(self._fusion.to_operation_shape(view.broadcast_to(self._shape)))
            self._indices[key] = len(self._operands)
        return self._indices[key]

    def build(self, result: Var) -> Fusion | None:
        """Return the fusion that ends with `result`, if that is the last value."""
        if self._indices[result] != -len(self._steps):
            return None
        count = 1 + len(self._operands)
        steps = (
            step._replace(inputs=tuple(index if index >= 0 else count - 1 - index for index in step.inputs))
            for step in self._steps
        )
        epilogue = Formula(count, tuple(steps))
        reduced_rank = 0 if get_aval(result).shape == self._shape else len(self._row_shapes) - 1
        return replace(
            self._fusion,
            result=result,
            operands=tuple(self._operands),
            epilogue=epilogue,
            reduced_rank=reduced_rank,
        )

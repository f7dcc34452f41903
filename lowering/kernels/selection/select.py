"""Chooses the kernel calls for a jaxpr. It decides the fusions in program order, and emits them in reverse.

Kernels also take the copies, concatenations and elementwise equations between them. That keeps the data on
the cores that produced it, and XLA would compile a loop for each.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate, pairwise, product

import numpy as np
from jax.core import Atom

from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn, Var
from mnnjax.lowering.kernels.codegen.formula import FLOAT32, STORABLE_DTYPES
from mnnjax.lowering.kernels.expressions import is_expression, min_size, truncate
from mnnjax.lowering.kernels.jaxprs import find_ancestors, get_aval, get_variables
from mnnjax.lowering.kernels.launch import Launch
from mnnjax.lowering.kernels.library.output import Output
from mnnjax.lowering.kernels.library.rowwise import REDUCTIONS
from mnnjax.lowering.kernels.operations import Copy, Rowwise, Scheduler
from mnnjax.lowering.kernels.primitives import operation_p
from mnnjax.lowering.kernels.selection.calls import Item, KernelCall
from mnnjax.lowering.kernels.selection.dataflow import Dataflow, is_reshape, is_view
from mnnjax.lowering.kernels.selection.fusion import Fusion, get_iteration_shape, grow_epilogue
from mnnjax.lowering.kernels.selection.interleaving import fuse_interleaving
from mnnjax.lowering.kernels.selection.translation import is_translatable
from mnnjax.lowering.kernels.view import LayoutError, View, merge_axes

_MIN_SIZE = 256  # of a transpose or an elementwise equation that is worth a kernel


def _has_kernel(equation: JaxprEqn) -> bool:
    """Return whether kernels compute such an equation, or read through it, in most layouts."""
    if not all(get_aval(atom).size for atom in (*equation.invars, *equation.outvars)):
        return False
    is_arithmetic = is_translatable(equation) or equation.primitive.name in REDUCTIONS
    return (
        equation.primitive is operation_p or is_arithmetic or is_view(equation) or bool(_list_parts(equation))
    )


class Selector:
    def __init__(self, jaxpr: Jaxpr, scheduler: Scheduler, is_generic: bool = False) -> None:
        """A generic program leaves equations to NumPy, not XLA, so its kernels take all that they can."""
        self._jaxpr, self._scheduler, self._is_generic = jaxpr, scheduler, is_generic
        self._dataflow = Dataflow(jaxpr)
        self._fusions: dict[Var, Fusion] = {}  # by result
        self._concatenations: set[Var] = set()
        self._claimed: set[int] = set()
        # Even tiny kernels save time if they leave nothing to XLA.
        self._takes_all = (
            not is_generic
            and any(equation.primitive is operation_p for equation in jaxpr.eqns)
            and all(map(_has_kernel, jaxpr.eqns))
        )
        # XLA fuses the arithmetic on coordinates into the gather that follows it.
        coordinates = [equation.invars[1] for equation in jaxpr.eqns if equation.primitive.name == "gather"]
        self._coordinate_equations = set(map(id, find_ancestors(jaxpr.eqns, coordinates)))
        for index, equation in enumerate(jaxpr.eqns):
            if equation.primitive is operation_p:
                self._fuse_operation(equation)
            elif index in self._claimed:
                continue
            elif is_translatable(equation) or equation.primitive.name in REDUCTIONS:
                self._fuse_elementwise(index, equation)
            elif _list_parts(equation) and any(map(self._suits_concatenation, equation.invars)):
                self._concatenations.add(equation.outvars[0])
            elif fusion := fuse_interleaving(self._dataflow, self._fusions, equation):
                self._add_fusion(fusion)

    def _is_large(self, size: int) -> bool:
        return is_expression(size) or size >= (1 if self._takes_all else _MIN_SIZE)

    def _is_kernel_result(self, atom: Atom) -> bool:
        buffer = self._dataflow.find_view(atom).buffer
        if (
            (self._is_generic or self._takes_all)
            and isinstance(buffer, Var)
            and self._is_large(get_aval(atom).size)
        ):
            return True
        return isinstance(buffer, Var) and (buffer in self._fusions or buffer in self._concatenations)

    def _suits_concatenation(self, atom: Atom) -> bool:
        """XLA would gather a transposed part one element at a time."""
        if self._is_kernel_result(atom):
            return True
        view = self._dataflow.find_elements(atom)
        return (
            isinstance(view.buffer, Var)
            and self._is_large(view.size)
            and view.strides[-1] > 1
            and 1 in view.strides
        )

    def _is_transposed(self, atom: Atom) -> bool:
        view = self._dataflow.find_view(atom)
        return not view.has_contiguous_rows and view.strides[-1] != 0

    def _add_fusion(self, fusion: Fusion) -> None:
        self._fusions[fusion.result] = fusion
        self._claimed.update(fusion.equation_indices)
        operands = (view.buffer for view in fusion.operands if isinstance(view.buffer, Var))
        self._dataflow.materialized.update([fusion.result, *operands])

    def _fuse_operation(self, equation: JaxprEqn) -> None:
        result = equation.outvars[0]
        uses = [] if result in self._dataflow.materialized else self._dataflow.uses[result]
        fusion = Fusion(equation.params["operation"], equation.invars[1:], equation, result)
        self._add_fusion(grow_epilogue(self._dataflow, fusion, uses, self._claimed))

    def _fuse_elementwise(self, index: int, equation: JaxprEqn) -> None:
        """Start a copy's epilogue at `equation`, and keep it if a kernel would be faster than XLA."""
        shape = get_iteration_shape(equation)
        sources = [
            atom
            for atom in equation.invars
            if isinstance(atom, Var)
            and get_aval(atom).shape == shape
            and get_aval(atom).dtype in STORABLE_DTYPES
            and (self._takes_all or get_aval(atom).dtype != np.int32)
        ]
        if not sources or not shape or not math.prod(shape):
            return
        # Only the copy's own input may be transposed.
        x = max(sources, key=lambda atom: (self._is_transposed(atom), self._is_kernel_result(atom)))
        fusion = grow_epilogue(self._dataflow, Fusion(Copy(shape), [x], equation, x), [index], self._claimed)
        if isinstance(fusion.operation, Rowwise) or (fusion.equation_indices and self._suits_kernel(fusion)):
            self._add_fusion(fusion)

    def _suits_kernel(self, copy: Fusion) -> bool:
        """Return whether the copy reads a large input or kernel result, in contiguous runs."""
        (x,), shape = copy.inputs, copy.operation.shape
        view = self._dataflow.find_view(x)
        is_input = isinstance(view.buffer, Var) and view.buffer not in self._dataflow.producers
        is_suitable_input = is_input and id(copy.anchor) not in self._coordinate_equations
        if not ((is_suitable_input or self._is_kernel_result(x)) and self._is_large(math.prod(shape))):
            return False
        merged = view.reshape(merge_axes([view, *copy.operands], range(len(shape))) or (1,))
        run_length = merged.shape[merged.strides.index(1) if 1 in merged.strides else -1]
        return is_expression(run_length) or run_length > 1 or (self._takes_all and view.size < _MIN_SIZE)

    def select(self) -> list[Item]:
        """Return the equations and kernel calls that the outputs need."""
        needed = get_variables(self._jaxpr.outvars)
        items: list[Item] = []
        for equation in reversed(self._jaxpr.eqns):
            if needed.isdisjoint(equation.outvars) and not equation.effects:
                continue
            call = self._create_call(equation)
            items.append(call or equation)
            for launch, _ in call.launches if call else ():
                self._scheduler.prepare(launch, self._scheduler.target)
            needed |= get_variables(call.operands if call else equation.invars)
        return items[::-1]

    def _create_call(self, equation: JaxprEqn) -> KernelCall | None:
        if len(equation.outvars) != 1:
            return None
        (result,) = equation.outvars
        if result in self._fusions:
            return KernelCall(
                self._schedule(self._fusions[result], self._dataflow.get_buffer(result)), result
            )
        try:
            if result in self._concatenations:
                return KernelCall(list(self._schedule_concatenation(equation)), result)
            if self._takes_all and is_view(equation) and not is_reshape(equation):
                if (source := self._dataflow.find_source_view(result)).dtype in STORABLE_DTYPES:
                    destination = self._dataflow.get_buffer(result)
                    return KernelCall(self._schedule_copy(source, destination, equation), result)
            elif get_aval(result).dtype == FLOAT32 and self._is_large(get_aval(result).size):
                x, destination = self._find_copied_view(equation), self._dataflow.get_buffer(result)
                if x and len(merge_axes([x, destination], range(len(x.shape)))) > 1:
                    return KernelCall(self._schedule_copy(x, destination, equation), result)
        except LayoutError:
            pass
        return None

    def _find_copied_view(self, equation: JaxprEqn) -> View | None:
        """Return the source of a transpose, or of a broadcast that repeats long rows of a kernel's result."""
        name, result = equation.primitive.name, equation.outvars[0]
        if name == "transpose":
            return self._dataflow.find_source_view(result)
        if name == "broadcast_in_dim" and self._is_kernel_result(result):
            x = self._dataflow.find_view(result)
            if x.buffer is not result and x.strides[-1] == 1 and x.shape[-1] >= self._scheduler.target.lanes:
                return x
        return None

    def _schedule(self, fusion: Fusion, destination: View) -> list[tuple[Launch, JaxprEqn]]:
        """Read the inputs in place where the operation can, and else from buffers of their own."""
        output = fusion.create_output(destination)
        choices = [
            (self._dataflow.find_view(atom), self._dataflow.get_buffer(atom)) for atom in fusion.inputs
        ]
        *attempts, row_major = product(*choices)
        for inputs in attempts:
            with suppress(LayoutError):
                return [
                    (each, fusion.anchor)
                    for each in fusion.operation.schedule(self._scheduler, output, *inputs)
                ]
        return [
            (each, fusion.anchor) for each in fusion.operation.schedule(self._scheduler, output, *row_major)
        ]

    def _schedule_copy(self, x: View, destination: View, equation: JaxprEqn) -> list[tuple[Launch, JaxprEqn]]:
        return [(each, equation) for each in Copy(x.shape).schedule(self._scheduler, Output(destination), x)]

    def _schedule_concatenation(self, equation: JaxprEqn) -> Iterator[tuple[Launch, JaxprEqn]]:
        """A kernel whose result has no other use writes its part directly."""
        result = self._dataflow.get_buffer(equation.outvars[0])
        for atom, axis, start, stop in _list_parts(equation):
            destination = result.slice_axis(axis, start, stop)
            if isinstance(atom, Var) and atom in self._fusions and len(self._dataflow.uses[atom]) == 1:
                with suppress(LayoutError):
                    yield from self._schedule(self._fusions[atom], destination)
                    continue
            x = self._dataflow.find_elements(atom)
            try:
                destination = destination.reshape(x.shape) if x.size == destination.size else destination
            except LayoutError:
                x = self._dataflow.find_view(atom)
            x = x.broadcast_to(destination.shape)
            yield from self._schedule_copy(x, destination, equation)


def _list_parts(equation: JaxprEqn) -> list[tuple[Atom, int, int, int]]:
    """Return each part of a concatenation, or of padding along one axis, with its axis and range."""
    match equation.primitive.name:
        case "concatenate":
            axis, atoms = equation.params["dimension"], equation.invars
            sizes = [get_aval(atom).shape[axis] for atom in atoms]
        case "pad":
            padded = [
                (axis, each) for axis, each in enumerate(equation.params["padding_config"]) if any(each)
            ]
            if len(padded) != 1 or min_size(*padded[0][1]) < 0 or padded[0][1][2]:
                return []
            ((axis, (low, high, _)),), (x, fill) = padded, equation.invars
            atoms, sizes = [fill, x, fill], [truncate(low), get_aval(x).shape[axis], truncate(high)]
        case _:
            return []
    if get_aval(equation.outvars[0]).dtype not in STORABLE_DTYPES or not all(
        get_aval(atom).size for atom in atoms
    ):
        return []
    ranges = pairwise(accumulate(sizes, initial=0))
    return [
        (atom, axis, start, stop) for atom, (start, stop) in zip(atoms, ranges, strict=True) if stop > start
    ]

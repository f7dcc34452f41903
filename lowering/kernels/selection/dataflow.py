"""The producers and users of a jaxpr's variables, and each variable as a strided view of an earlier one."""

from collections import defaultdict
from collections.abc import Container
from itertools import accumulate
from typing import Any

import numpy as np
from jax.core import Atom

from mnnjax.lowering.jax_core import Jaxpr, JaxprEqn, Literal, Var
from mnnjax.lowering.kernels.expressions import truncate
from mnnjax.lowering.kernels.jaxprs import get_aval, is_rounding_guard
from mnnjax.lowering.kernels.view import LayoutError, View

_MAX_VIEW_DEPTH = 16


class Dataflow:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.equations = jaxpr.eqns
        self.producers = {var: equation for equation in jaxpr.eqns for var in equation.outvars}
        self.constants = {
            var: np.asarray(value) for var, value in zip(jaxpr.constvars, jaxpr.consts, strict=True)
        }
        # The index of the equation, for each use. The jaxpr's outputs count as one past the last equation.
        self.uses: dict[Var, list[int]] = defaultdict(list)
        for index, atoms in enumerate([*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]):
            for atom in atoms:
                if isinstance(atom, Var):
                    self.uses[atom].append(index)
        self.materialized: set[Var] = set()  # variables that are certain to get a buffer

    def get_buffer(self, atom: Atom) -> View:
        """Return the row-major view of the buffer or constant that the atom is, or that it reshapes."""
        source, aval = self._skip_reshapes(atom), get_aval(atom)
        if isinstance(source, Literal):
            return View.of_constant(np.asarray(source.val, aval.dtype).reshape(aval.shape))
        buffer = np.asarray(self.constants[source], order="C") if source in self.constants else source
        return View.of_buffer(buffer, aval.shape, aval.dtype)

    def find_view(self, atom: Atom, depth: int = _MAX_VIEW_DEPTH) -> View:
        """Return the atom as a view of the earliest buffer or constant that holds its elements."""
        if isinstance(atom, Var) and atom in self.producers and atom not in self.materialized and depth:
            equation = self.producers[atom]
            if is_view(equation) and get_aval(equation.invars[0]).size:
                try:
                    return self.find_source_view(atom, depth)
                except LayoutError:
                    pass
        return self.get_buffer(atom)

    def find_source_view(self, var: Var, depth: int = _MAX_VIEW_DEPTH) -> View:
        """Like `find_view`, but never the variable's own buffer. Raises LayoutError if there is no other."""
        equation = self.producers[var]
        return _apply_view(equation, var, self.find_view(equation.invars[0], depth - 1))

    def skip_guards(self, var: Var, known: Container[Any]) -> Var | None:
        """Return the variable among `known` that is `var`, or that `var` holds behind rounding guards."""
        while var not in known:
            equation = self.producers.get(var)
            if not (equation and is_rounding_guard(equation) and isinstance(equation.invars[0], Var)):
                return None
            if get_aval(equation.invars[0]).shape != get_aval(var).shape:
                return None
            var = equation.invars[0]
        return var

    def find_elements(self, atom: Atom) -> View:
        """Like `find_view`, but in the shape before any final reshapes, which may need a copy."""
        return self.find_view(self._skip_reshapes(atom))

    def _skip_reshapes(self, atom: Atom) -> Atom:
        while isinstance(atom, Var) and atom in self.producers and atom not in self.materialized:
            if not is_reshape(self.producers[atom]):
                break
            atom = self.producers[atom].invars[0]
        return atom


_VIEW_PRIMITIVES = {
    "reshape",
    "squeeze",
    "transpose",
    "slice",
    "split",
    "broadcast_in_dim",
    "convert_element_type",
}


def is_view(equation: JaxprEqn) -> bool:
    """Return whether the equation's results can be views of its first operand, in some layouts."""
    return equation.primitive.name in _VIEW_PRIMITIVES or is_rounding_guard(equation)


def _apply_view(equation: JaxprEqn, result: Var, x: View) -> View:
    parameters, shape = equation.params, get_aval(result).shape
    match equation.primitive.name:
        case "reshape" | "squeeze" if is_reshape(equation):
            return x.reshape(shape)
        case "jit" if is_rounding_guard(equation):
            return x.broadcast_to(shape)
        case "transpose":
            return x.transpose(parameters["permutation"])
        case "slice":
            strides = parameters["strides"] or (1,) * len(shape)
            return x[
                [*map(slice, parameters["start_indices"], parameters["limit_indices"], strides, strict=True)]
            ]
        case "split":
            bounds, index = (
                [0, *accumulate(map(truncate, parameters["sizes"]))],
                equation.outvars.index(result),
            )
            return x.slice_axis(parameters["axis"], bounds[index], bounds[index + 1])
        case "broadcast_in_dim" if list(parameters["broadcast_dimensions"]) == sorted(
            parameters["broadcast_dimensions"]
        ):
            sizes = dict(zip(parameters["broadcast_dimensions"], x.shape, strict=True))
            return x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]).broadcast_to(shape)
        case "convert_element_type" if x.dtype == get_aval(result).dtype:
            return x
        case "convert_element_type" if isinstance(x.buffer, np.ndarray) and x.buffer_size == 1:
            if get_aval(result).dtype == np.float32:
                return View.of_constant(x.buffer.astype(np.float32).reshape(())).broadcast_to(shape)
    raise LayoutError(f"{equation.primitive.name} is no view here")


def is_reshape(equation: JaxprEqn) -> bool:
    """Return whether the equation keeps its operand's elements in their order."""
    match equation.primitive.name:
        case "reshape":
            return equation.params["dimensions"] is None
        case "squeeze":
            return True
    return False

"""Replaces JAX's symbolic sizes in equations with expressions, on which kernels can be scheduled."""

import copy
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import jax
import numpy as np
from jax.core import Atom

from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.interpreter.sizes import is_symbolic
from mnnjax.lowering.jax_core import JaxprEqn, Var
from mnnjax.lowering.kernels.expressions import max_size, min_size
from mnnjax.lowering.kernels.jaxprs import get_aval
from mnnjax.lowering.kernels.operations import Operation

_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "min": min_size, "max": max_size}


@dataclass(eq=False)
class _ArrayType(jax.core.AbstractValue):
    """JAX's own array type takes no expression as a size."""

    shape: tuple[Any, ...]
    dtype: np.dtype

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class Substitution:
    """Raises NameError for a size that holds a symbol beyond `symbols`."""

    def __init__(self, symbols: Sequence[Any]) -> None:
        self._names = {"__builtins__": {}, **_FUNCTIONS, **{f"s{i}": each for i, each in enumerate(symbols)}}
        self._sizes: dict[Any, Any] = {}
        self.variables: dict[Var, Var] = {}

    def evaluate(self, text: str) -> Any:
        """`text` is a size or a constraint as JAX prints it. It holds no text from a model."""
        return eval(text.replace("^", "**"), self._names)

    def convert_atom(self, atom: Atom) -> Any:
        if isinstance(atom, Var) and atom not in self.variables:
            self.variables[atom] = Var(_ArrayType(self._convert(get_aval(atom).shape), get_aval(atom).dtype))
        return self.variables[atom] if isinstance(atom, Var) else atom

    def convert_equation(self, equation: JaxprEqn) -> JaxprEqn:
        return equation.replace(
            [*map(self.convert_atom, equation.invars)],
            [*map(self.convert_atom, equation.outvars)],
            params={name: self._convert(value) for name, value in equation.params.items()},
        )

    def _convert(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return tuple(map(self._convert, value))
        if isinstance(value, Operation | Window):
            converted = copy.copy(value)
            vars(converted).update(
                {each.name: self._convert(getattr(value, each.name)) for each in fields(value)}
            )
            return converted
        if not is_symbolic(value):
            return value
        if (text := str(value)) not in self._sizes:
            self._sizes[text] = self.evaluate(text)
        return self._sizes[text]

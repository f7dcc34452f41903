"""Arithmetic and comparisons on sizes that may be symbolic. JAX's `==` returns False if it can't decide."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import InconclusiveDimensionOperation
from jax.interpreters import mlir

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.jax_core import Primitive

# An int, or an expression from `jax.export.symbolic_shape`.
Size = Any

# Multiples of 1/256 with a numerator this small scale an image's size without rounding in float32.
_EXACT_NUMERATOR, _EXACT_DENOMINATOR = 1024, 256


def _stack_sizes(*, sizes: tuple[Size, ...], shape: tuple[int, ...]) -> Any:
    return jnp.stack([jnp.asarray(size, np.int32) for size in sizes]).reshape(shape)


# An int32 array of symbolic sizes. As one equation, it is cheap to trace where nothing reads its value.
sizes_p = Primitive("sizes")
sizes_p.def_abstract_eval(lambda *, sizes, shape: jax.core.ShapedArray(shape, np.dtype(np.int32)))
mlir.register_lowering(sizes_p, mlir.lower_fun(_stack_sizes, multiple_results=False))


class MissingConstraintError(Exception):
    """The cause of an error that `constraint` on the symbols would prevent."""

    def __init__(self, constraint: str) -> None:
        super().__init__(constraint)
        self.constraint = constraint


def is_symbolic(*sizes: Any) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def is_provably_at_least(larger: Size, smaller: Size) -> bool:
    """Whether `larger >= smaller` for every value of the symbols."""
    try:
        return bool(larger >= smaller)
    except InconclusiveDimensionOperation:
        return False


def at_least(larger: Size, smaller: Size) -> bool:
    """Return `larger >= smaller`. If that is undecidable, raise an error that names the constraint."""
    try:
        return bool(larger >= smaller)
    except InconclusiveDimensionOperation:
        constraint = f"{smaller} <= {larger}" if isinstance(larger, int) else f"{larger} >= {smaller}"
        cause = MissingConstraintError(constraint)
        raise GraphError(f"its symbolic sizes need the constraint {constraint!r}") from cause


def equal(a: Size, b: Size) -> bool:
    """Return `a == b`, or raise GraphError where that depends on the symbols' values."""
    may_be_equal = a != b and is_symbolic(a, b)
    if may_be_equal and not (is_provably_at_least(a, b + 1) or is_provably_at_least(b, a + 1)):
        raise GraphError(f"the symbolic sizes don't decide whether {a} equals {b}")
    return bool(a == b)


def truncated_quotient(a: Size, b: Size) -> Size:
    """Return `a / b`, rounded toward zero."""
    if b < 0:
        a, b = -a, -b
    return -(-a // b) if is_provably_at_least(0, a) or not at_least(a, 0) else a // b


@dataclass(frozen=True)
class Ratio:
    """A float32 computed from symbolic sizes: this fraction, rounded at most once."""

    numerator: Size
    denominator: int = 1

    def __str__(self) -> str:
        return f"({self.numerator})/{self.denominator}"

    @staticmethod
    def exact(value: float | Ratio) -> Ratio:
        """An operand that float32 holds and multiplies without rounding."""
        ratio = value if isinstance(value, Ratio) else Ratio(*float(value).as_integer_ratio())
        large = isinstance(ratio.numerator, int) and abs(ratio.numerator) > _EXACT_NUMERATOR
        if large or _EXACT_DENOMINATOR % ratio.denominator:
            raise GraphError(f"float32 arithmetic with {value} rounds, so it has no symbolic form")
        return ratio

    def truncated(self) -> Size:
        return truncated_quotient(self.numerator, self.denominator)


def scaled_size(size: Size, factor: float) -> Size:
    """Return a symbolic size times a float, truncated."""
    ratio = Ratio.exact(factor)
    return truncated_quotient(size * ratio.numerator, ratio.denominator)


def as_float(size: Any) -> Any:
    """Return a size, which may be symbolic, as a float32 scalar."""
    return jnp.asarray(size).astype(np.float32) if is_symbolic(size) else np.float32(size)

"""JAX's elementwise primitives as vector code, so that no activation or normalization is written twice."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mnnjax.lowering.kernels.codegen import functions
from mnnjax.lowering.kernels.codegen.builder import (
    INT64,
    Value,
    call_intrinsic,
    get_builder,
    maximum,
    minimum,
    select,
    to_llvm_type,
)

FLOAT32 = np.dtype(np.float32)
STORABLE_DTYPES = (FLOAT32, *map(np.dtype, (np.int32, np.int16, np.int8, np.uint8)))


def _propagate_nan(choose: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: select(b.equals(b), choose(a, b), b) if b.is_float else choose(a, b)


maximum_or_nan, minimum_or_nan = _propagate_nan(maximum), _propagate_nan(minimum)


def _round(x: Value, to_even: bool) -> Value:
    return call_intrinsic("roundeven" if to_even else "round", x)


def _compute_remainder(a: Value, b: Value) -> Value:
    """Of integers. XLA gives `a` where `b` is 0, and a division by -1 could overflow."""
    divisor = select(b.equals(0) | b.equals(-1), 1, b)
    return select(b.equals(0), a, Value(get_builder().srem(a.ir, divisor.ir)))


def _join_pairs(first: Value, second: Value) -> Value:
    """Return the 64-bit lanes that each hold a lane of `first` and then one of `second`."""
    lanes = first.lanes or 1
    return first.shuffle([lane + side for lane in range(lanes) for side in (0, lanes)], second).reinterpret(
        INT64
    )


# By the name of the JAX primitive.
RULES: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "xor")},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shift_right_arithmetic": operator.rshift,
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "max": maximum_or_nan,
    "min": minimum_or_nan,
    "rem": _compute_remainder,
    "stop_gradient": lambda x: x,
    "square": lambda x: x * x,
    "select_n": lambda condition, if_false, if_true: select(condition, if_true, if_false),
}
FLOAT_RULES: dict[str, Callable[..., Value]] = {
    **{
        name: getattr(functions, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "logistic", "erf")
    },
    "div": operator.truediv,
    "abs": lambda x: call_intrinsic("fabs", x),
    "sqrt": lambda x: call_intrinsic("sqrt", x),
    "rsqrt": lambda x: 1.0 / call_intrinsic("sqrt", x),
    "floor": lambda x: call_intrinsic("floor", x),
    "ceil": lambda x: call_intrinsic("ceil", x),
    "round": _round,
    "sign": lambda x: select(x > 0.0, 1.0, select(x < 0.0, -1.0, x)),
}
CASTS = ("convert_element_type", "bitcast_convert_type")


class Step(NamedTuple):
    """One primitive. Its `inputs` index the formula's values: the parameters, then each step's result."""

    primitive: str
    inputs: tuple[int, ...]
    dtype: np.dtype
    attributes: tuple[Hashable, ...] = ()

    def emit(self, *operands: Value) -> Value:
        if self.primitive == "bitcast_convert_type":
            return operands[0].cast("bitcast", to_llvm_type(self.dtype))
        if self.primitive == "pair":
            return _join_pairs(*operands)
        if self.primitive == "convert_element_type":
            return _convert(operands[0], self.dtype)
        return (RULES | FLOAT_RULES)[self.primitive](*operands, *self.attributes)


@dataclass(frozen=True)
class Formula:
    """A function of `parameter_count` vectors. Its result is its last value."""

    parameter_count: int = 1
    steps: tuple[Step, ...] = ()

    def __str__(self) -> str:
        return " ".join(step.primitive for step in self.steps)

    @property
    def result_index(self) -> int:
        return self.parameter_count + len(self.steps) - 1

    def emit(self, parameters: Sequence[Value]) -> Value:
        values = list(parameters)
        for step in self.steps:
            values.append(step.emit(*(values[index] for index in step.inputs)))
        return values[-1]


def _convert(x: Value, dtype: np.dtype) -> Value:
    result_type = to_llvm_type(dtype)
    if x.element_type == result_type:
        return x
    if dtype == np.bool_:
        return ~x.equals(0)
    if x.is_float:  # saturates, and turns NaN into 0, as XLA does
        bounds = np.iinfo(dtype)
        integer = maximum(select(x.equals(x), x, 0.0), float(bounds.min)).cast("fptosi", result_type)
        return select(x >= float(bounds.max), bounds.max, integer)
    is_bool = x.element_type.width == 1
    if dtype == FLOAT32:
        return x.cast("uitofp" if is_bool else "sitofp", result_type)
    is_narrower = result_type.width < x.element_type.width
    return x.cast("trunc" if is_narrower else "zext" if is_bool else "sext", result_type)

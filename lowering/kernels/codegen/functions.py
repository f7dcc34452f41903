"""Elementary functions of float32 vectors, accurate to a few units in the last place."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT32,
    Value,
    maximum,
    minimum,
    multiply_add,
    select,
)

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS  # adding it rounds to an integer, held in the low mantissa bits
_LN2_HIGH = float(np.float32(math.log(2)))
_LN2_LOW = math.log(2) - _LN2_HIGH
_SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@functools.cache
def _fit_polynomial(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """Return the coefficients, constant first, of a near-minimax approximation on [low, high]."""
    angles = np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1)
    nodes = (low + high + (high - low) * np.cos(angles)) / 2  # Chebyshev's
    return np.linalg.solve(np.vander(nodes, increasing=True), [*map(function, nodes)]).tolist()


def _evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = multiply_add(result, x, coefficient)
    return result


def _compute_expm1_remainder(r: float) -> float:
    return sum(r**power / math.factorial(power + 2) for power in range(12))


def _split_exponential(x: Value, exponent_offset: Value | float = 0) -> tuple[Value, Value]:
    """Return `2 ** (n + exponent_offset)` and `fraction`, where `exp(x) = 2 ** n * (1 + fraction)`."""
    shift = _ROUNDING_SHIFT + _EXPONENT_BIAS + exponent_offset
    shifted = multiply_add(x, 1 / math.log(2), shift)
    n = shifted - shift
    r = multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x))
    remainder = _evaluate_polynomial(_fit_polynomial(_compute_expm1_remainder, 4, -0.35, 0.35), r)
    power = (shifted.cast("bitcast", INT32) << _MANTISSA_BITS).cast("bitcast", FLOAT32)
    return power, multiply_add(remainder, r * r, r)


def exp(x: Value) -> Value:
    # Halving a large power keeps it finite up to the overflow threshold. Subnormal results become 0.
    offset = select(x > 0.0, x.coerce(-1.0), 0.0)
    power, fraction = _split_exponential(minimum(maximum(x, -88.0), 89.0), offset)
    factor = 1.0 - offset
    return multiply_add(fraction, factor, factor) * power


def expm1(x: Value) -> Value:
    power, fraction = _split_exponential(maximum(x, -20.0))
    return select(x > 80.0, exp(x), multiply_add(power, fraction, power - 1.0))


def logistic(x: Value) -> Value:
    return 1.0 / (1.0 + exp(-x))


def _compute_log_ratio(square: float) -> float:
    return 2 * math.atanh(math.sqrt(square)) / math.sqrt(square)


def log(x: Value) -> Value:
    # x = 2 ** exponent * mantissa, with the mantissa between sqrt(1/2) and sqrt(2).
    bits = x.cast("bitcast", INT32)
    exponent = (bits - int(np.float32(math.sqrt(0.5)).view(np.int32))) >> _MANTISSA_BITS
    mantissa = (bits - (exponent << _MANTISSA_BITS)).cast("bitcast", FLOAT32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * _evaluate_polynomial(_fit_polynomial(_compute_log_ratio, 3, 0, 0.03), ratio * ratio)
    result = multiply_add(exponent.cast("sitofp", FLOAT32), _LN2_HIGH, series)
    special = select(x < 0.0, math.nan, select(x < _SMALLEST_NORMAL, -math.inf, x))
    return select((x >= _SMALLEST_NORMAL) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0  # the quotient below corrects its rounding error
    result = log(rounded) * select(x < math.inf, x / (rounded - 1.0), 1.0)
    return select(rounded.equals(1.0), x, result)


def _evaluate_sigmoidal(
    x: Value, limit: float, numerator: Sequence[float], denominator: Sequence[float]
) -> Value:
    """Return `x * numerator(x ** 2) / denominator(x ** 2)`, an odd function that is 1 beyond `limit`.

    The coefficients minimize the greatest relative error up to `limit`, by Lawson's reweighted least squares.
    """
    square = minimum(x * x, limit * limit)
    quotient = x * _evaluate_polynomial(numerator, square) / _evaluate_polynomial(denominator, square)
    return minimum(maximum(quotient, -1.0), 1.0)


def tanh(x: Value) -> Value:
    numerator = 1, 0.13428353, 0.0035520834, 2.155528e-05, 1.471139e-08
    return _evaluate_sigmoidal(x, 8.3, numerator, (1, 0.4676168, 0.026091123, 0.00033786628, 8.3212745e-07))


def erf(x: Value) -> Value:
    numerator = 1.1283791, 0.1862496, 0.052310735, 0.0036150771, 0.0002865094, 2.1510396e-06
    denominator = 1, 0.49839237, 0.112491965, 0.014667272, 0.001135102, 3.921357e-05
    return _evaluate_sigmoidal(x, 3.8, numerator, denominator)

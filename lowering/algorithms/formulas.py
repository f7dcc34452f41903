"""Scalar formulas that several ops share. Each takes NumPy or JAX arrays."""

import math
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.interpreter import Array, namespace

SMALLEST_NORMAL = np.finfo(np.float32).smallest_normal


def is_subnormal(value: Any) -> bool:
    """Return whether `value` is a float constant of one element that XLA's arithmetic would read as zero."""
    if not isinstance(value, float | np.ndarray | np.generic) or np.size(value) != 1:
        return False
    return 0 < abs(np.asarray(value).item()) < float(SMALLEST_NORMAL)


def round_up_subnormal(value: Any) -> Any:
    """Return `value`, or the nearest normal float if it is subnormal, so that an epsilon stays nonzero."""
    return np.copysign(SMALLEST_NORMAL, value, dtype=np.float32) if is_subnormal(value) else value


def erf(x: Array) -> Array:
    return _apply_elementwise(math.erf, x) if namespace(x) is np else jax.lax.erf(x)


def erfc(x: Array) -> Array:
    return _apply_elementwise(math.erfc, x) if namespace(x) is np else jax.lax.erfc(x)


def erfinv(x: Array) -> Array:
    from statistics import NormalDist  # slow to import, and rarely needed

    def invert(y: float) -> float:
        if not abs(y) < 1:
            return y * math.inf if abs(y) == 1 else math.nan
        # Near 0, `1 + y` would lose the digits of `y`.
        return y * math.sqrt(math.pi) / 2 if abs(y) < 1e-4 else NormalDist().inv_cdf((1 + y) / 2) / 2**0.5

    return _apply_elementwise(invert, x) if namespace(x) is np else jax.lax.erf_inv(x)


def _apply_elementwise(function: Callable[[float], float], x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(function, x.ravel().tolist()), x.dtype).reshape(x.shape)


def clip(x: Array, low: float | None = None, high: float | None = None) -> Array:
    """Keeps NaN, as `maximum` does, but compiles to one instruction per bound."""
    if low is not None:
        x = _replace_where(x, operator.lt, x.dtype.type(low))
    return x if high is None else _replace_where(x, operator.gt, x.dtype.type(high))


def _replace_where(x: Array, compare: Callable[[Array, Array], Array], value: np.number) -> Array:
    if namespace(x) is np:
        return np.where(compare(x, value), value, x)
    return jax.lax.select(getattr(jax.lax, compare.__name__)(x, value), jax.lax.broadcast(value, x.shape), x)


def add(a: Array, b: Array) -> Array:
    return jax.lax.add(a, b) if _suits_lax(a, b) else a + b


def multiply(a: Array, b: Array) -> Array:
    return jax.lax.mul(a, b) if _suits_lax(a, b) else a * b


def _suits_lax(a: Array, b: Array) -> bool:
    """`jax.numpy` traces a function for each new shape, which takes four times as long as `lax` does."""
    return a.dtype == b.dtype == np.float32 and b.ndim in (0, a.ndim) and namespace(a, b) is not np


@jax.jit
def guard_rounding(x: Array, operand: Array) -> Array:
    """Return `x` through a select that XLA can't see past. Kernels rewrite no arithmetic, and skip it.

    It is NaN where `operand` is, so it must lead to a result that `operand` would make NaN anyway.
    """
    if x.shape not in ((), operand.shape) or x.dtype != np.float32:
        return jnp.where(operand == operand, x, np.nan)
    nan = jax.lax.broadcast(np.float32(np.nan), operand.shape)
    return jax.lax.select(
        jax.lax.eq(operand, operand), x if x.shape else jax.lax.broadcast(x, operand.shape), nan
    )


def divide(a: Array, b: Array) -> Array:
    """Return the correctly rounded float quotient `a / b`.

    XLA would rewrite a division by a constant or a square root as a multiplication, so that 41 / 41 < 1.
    """
    if namespace(a, b) is np:
        return a / b
    guarded = guard_rounding(b, b if namespace(a) is np else a)
    return jax.lax.div(a, guarded) if _suits_lax(a, guarded) else a / guarded


def prevent_contraction(x: Array) -> Array:
    """Return `x`, rounded to float32 even if it is a product that an addition reads.

    LLVM would emit a fused multiply-add, under which `a * a - a * a` is the rounding error instead of 0.
    The select stays in the same loop, whereas an optimization barrier would store `x` in memory.
    """
    return x if namespace(x) is np or x.dtype.kind != "f" else guard_rounding(x, x)


def relu(x: Array) -> Array:
    return clip(x, 0)


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x)) if namespace(x) is np else jax.lax.logistic(x)


def silu(x: Array) -> Array:
    """`x * sigmoid(x)`. XLA's tanh is much cheaper than its exp."""
    half = 0.5 * x
    return half + half * namespace(x).tanh(half)


def hard_swish(x: Array) -> Array:
    return multiply(x, clip(add(multiply(x, x.dtype.type(1 / 6)), x.dtype.type(0.5)), 0, 1))


def round_half_away(x: Array) -> Array:
    if namespace(x) is not np:
        return jax.lax.round(x, jax.lax.RoundingMethod.AWAY_FROM_ZERO)
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def get_min_value(dtype: np.dtype) -> Any:
    return -np.inf if dtype.kind == "f" else np.iinfo(dtype).min


def get_max_value(dtype: np.dtype) -> Any:
    return np.inf if dtype.kind == "f" else np.iinfo(dtype).max

"""Numerically stable logarithms of tensors whose float32 values may overflow or underflow.

MNN's converter decomposes Softplus, Mish and LogSumExp into `log` of `exp`, and XLA flushes a subnormal
softmax to zero. An op that can compute the logarithm of its result from its own inputs attaches that
function to the result. Only LOG and LOG1P call it, so other graphs compile to the same program.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

from mnnjax.lowering.algorithms.formulas import SMALLEST_NORMAL, clip
from mnnjax.lowering.interpreter import Array, Call, Tensor, namespace

_MAX_OPERATION_COUNT = 64  # bounds the recursion depth and the work of one logarithm
_LARGEST = float(np.finfo(np.float32).max)
_LOG_SMALLEST_SUBNORMAL = -149 * math.log(2)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LogDomainTensor(Tensor):
    """A tensor with a function that returns its natural logarithm without reading `data`."""

    compute_logarithm: Callable[[], Tensor]
    operation_count: int


def attach_logarithm(x: Tensor, compute_logarithm: Callable[[], Tensor], operation_count: int = 1) -> Tensor:
    if x.dtype.kind != "f" or operation_count > _MAX_OPERATION_COUNT:
        return x
    return LogDomainTensor(
        x.data, x.layout, x.order, compute_logarithm=compute_logarithm, operation_count=operation_count
    )


def propagate_logarithm(result: Tensor, operands: Sequence[Tensor], combine: Callable[..., Tensor]) -> Tensor:
    """Attach `combine(*logarithms of operands)` if each operand has a logarithm or is a constant >= 0."""
    counts = [x.operation_count for x in operands if isinstance(x, LogDomainTensor)]
    others = (x for x in operands if not isinstance(x, LogDomainTensor))
    if not counts or not all(x.is_constant and (x.data >= 0).all() for x in others):
        return result
    return attach_logarithm(result, lambda: combine(*map(take_logarithm, operands)), 1 + sum(counts))


def preserves_logarithm(lowering: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Decorate the lowering of an op that only moves the elements of its first input."""

    @wraps(lowering)
    def lower(call: Call, x: Tensor, *others: Tensor) -> Tensor:
        return propagate_logarithm(lowering(call, x, *others), [x], lambda log: lowering(call, log, *others))

    return lower


def take_logarithm(x: Tensor) -> Tensor:
    if isinstance(x, LogDomainTensor):
        return x.compute_logarithm().with_layout(x.layout)
    return x.like(compute_log(x.data.astype(np.float32)))


def compute_log(x: Array) -> Array:
    """Return `log(x)`, also for subnormal inputs, which XLA's arithmetic reads as zero."""
    xp = namespace(x)
    if xp is np:
        with np.errstate(divide="ignore"):
            return np.log(x)
    bits = jax.lax.bitcast_convert_type(x, np.int32)
    is_subnormal = (bits > 0) & (bits < SMALLEST_NORMAL.view(np.int32))
    logarithm = xp.log(xp.where(is_subnormal, bits.astype(np.float32), x))
    return xp.where(is_subnormal, logarithm + _LOG_SMALLEST_SUBNORMAL, logarithm)


def attach_epsilon_logarithm(result: Tensor, epsilon: Any) -> Tensor:
    """Attach the logarithm of a `result` that holds `SMALLEST_NORMAL` for the subnormal `epsilon` > 0."""
    xp, data = namespace(result.data), result.data
    return attach_logarithm(
        result, lambda: result.like(xp.where(data == SMALLEST_NORMAL, math.log(epsilon), compute_log(data)))
    )


def log_add_exp(a: Array, b: Array) -> Array:
    """Return `log(exp(a) + exp(b))`. The last term restores the digits that `1 + ratio` rounds away."""
    xp = namespace(a, b)
    high, low = xp.where(a > b, a, b), xp.where(a > b, b, a)
    ratio = xp.exp(xp.where(abs(low) == np.inf, -np.inf, low - high))
    total = 1 + ratio
    return high + (xp.log(total) + (ratio - (total - 1)))


softplus = partial(log_add_exp, np.float32(0))


def log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    """Return `log(sum(exp(x)))` over `axes`, which are kept with size 1."""
    xp = namespace(x)
    shift = clip(xp.max(x, axes, keepdims=True, initial=-np.inf), -_LARGEST, _LARGEST)
    shift = shift if xp is np else jax.lax.stop_gradient(shift)
    return shift + xp.log(xp.sum(xp.exp(x - shift), axes, keepdims=True))

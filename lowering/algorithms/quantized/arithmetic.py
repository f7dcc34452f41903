"""Arithmetic on 8-bit values that the int8 and the uint8 ops share."""

from functools import reduce
from operator import add
from typing import TYPE_CHECKING

import numpy as np

from mnnjax.lowering.interpreter import Array, namespace

if TYPE_CHECKING:
    from mnnjax.lowering.algorithms.windows import Window

_LAST_BIT_IS_ONE = np.float32(1.5 * 2**23)  # float32 has no fraction near this value


def round_to_int8(x: Array, low: int = -128, high: int = 127) -> Array:
    """The nearest integer within `low` and `high`, ties away from zero. NaN gives `low`.

    Setting the last bit moves exact ties outward and carries no other value across one. The addition then
    rounds, and leaves the integer in the low byte. XLA's own rounding and conversion cost several times more.
    """
    xp = namespace(x)
    x = xp.where(x > low, x, np.float32(low))
    x = xp.where(x < high, x, np.float32(high))
    untied = (x.view(np.int32) | 1).view(np.float32)
    return (untied + _LAST_BIT_IS_ONE).view(np.int32).astype(np.int8)


def to_signed(x: Array) -> Array:
    """uint8 values as int8 values 128 lower. XLA multiplies int8 matrices several times faster."""
    return x.view(np.int8) ^ np.int8(-128)


def subtract_zero_point(values: np.ndarray, zero_point: int) -> np.ndarray:
    """uint8 values as int16 values `zero_point` lower."""
    return values.view(np.uint8).astype(np.int16) - zero_point


def input_sums(x: Array, zero: int, kernel: tuple[int, ...], window: Window) -> Array:
    """The sum of `x - zero` under each filter, which an offset common to its weights multiplies."""
    outputs, per_group = kernel[:2]
    xp, groups = namespace(x), x.shape[-1] // per_group
    totals = x.astype(np.int32).reshape(*x.shape[:-1], groups, per_group).sum(-1, np.int32) - zero * per_group
    sums = reduce(add, window.taps(window.padded(totals)))
    return sums if groups == 1 else xp.repeat(sums, outputs // groups, -1)

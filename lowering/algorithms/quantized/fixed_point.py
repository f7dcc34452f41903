"""The integer-only rescaling of TensorFlow Lite and the Arm Compute Library, in 32-bit arithmetic."""

import math

import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.interpreter import Array, namespace

_INT32 = np.iinfo(np.int32)


def split_multiplier(real: float) -> tuple[int, int]:
    """(mantissa, exponent) with `real = mantissa / 2**31 * 2**exponent`, the mantissa rounded to 31 bits."""
    if not 0 <= real < math.inf:
        raise GraphError(f"expected scales that give a finite multiplier >= 0, got {real}")
    fraction, exponent = math.frexp(real)
    mantissa = math.floor(fraction * 2**31 + 0.5)
    return (mantissa // 2, exponent + 1) if mantissa == 2**31 else (mantissa, exponent)


def high_multiply(x: Array, mantissa: int) -> Array:
    """`x * mantissa / 2**31` with ties upward, from 16-bit halves so that no product passes 32 bits."""
    x_high, x_low = x >> 16, x & 0xFFFF
    high, low = mantissa >> 16, mantissa & 0xFFFF
    carry = (x_low * low >> 16) & 0xFFFF  # the product may wrap
    first = x_high * low + carry
    second = x_low * high + (first & 0xFFFF) + (1 << 14)
    return 2 * (x_high * high + (first >> 16)) + (second >> 15)


def rounding_shift(x: Array, bits: int) -> Array:
    """`x / 2**bits` with ties away from zero, for `x` above the lowest int32."""
    if bits == 0:
        return x
    if bits > 31:
        return x * 0
    halves = (x - (x < 0).astype(np.int32)) >> (bits - 1)
    return (halves >> 1) + (halves & 1)


def saturating_shift(x: Array, bits: int) -> Array:
    """`x * 2**bits`, or the nearest int32."""
    xp, bits = namespace(x), min(bits, 31)
    shifted = xp.where(x > _INT32.max >> bits, np.int32(_INT32.max), x << bits)
    return xp.where(x < _INT32.min >> bits, np.int32(_INT32.min), shifted)


def rescale(x: Array, real: float) -> Array:
    """int32 values times a non-negative number, rounded twice."""
    mantissa, exponent = split_multiplier(real)
    if exponent > 0:
        return high_multiply(saturating_shift(x, exponent), mantissa)
    return rounding_shift(high_multiply(x, mantissa), -exponent)


def requantize(sums: Array, multiplier: float, zero_point: int, low: int = 0, high: int = 255) -> Array:
    """int32 sums as uint8 values on the output's scale."""
    clipped = namespace(sums).clip(rescale(sums, multiplier), low - zero_point, high - zero_point)
    return (clipped + zero_point).astype(np.int8).view(np.uint8)  # kernels convert only signed integers

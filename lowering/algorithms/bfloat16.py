"""Layers whose operands are rounded to bfloat16, on the kernels' dot product for that type."""

import math

import ml_dtypes
import numpy as np

from mnnjax.frontend.graph import Weight
from mnnjax.frontend.io.derivation import derive
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.interpreter.tensor import Array, namespace
from mnnjax.lowering.kernels.primitives import KernelBinder

_MIN_CHANNEL_COUNT = 32  # with fewer inputs or filters per group, rounding costs more than it saves
_INFINITY_BITS, _NAN_BITS = 0x7F800000, 0x7FC0  # of float32, and of bfloat16


def convolve_bfloat16(kernels: KernelBinder, x: Array, weight: Weight, window: Window) -> Array | None:
    """Return the float32 sums, or None where the target's float32 kernels are at least as fast.

    That includes larger windows with stride 1, for which Winograd's algorithm saves as much.
    """
    dot_product, (filter_count, group_width) = kernels.target.bfloat16_product, weight.shape[:2]
    group_filter_count = filter_count * group_width // x.shape[-1]
    if not dot_product or group_width % 2 or min(group_width, group_filter_count) < _MIN_CHANNEL_COUNT:
        return None
    if len(window.kernel) != 2 or (window.strides == (1, 1) and max(window.kernel) > 1):
        return None
    rounded = Weight.of(derive(_round_weight, weight.load()))
    return kernels.convolve_words(_round_to_bits(x), rounded, window, 0, dot_product)


def multiply_bfloat16(kernels: KernelBinder, x: Array, matrix: np.ndarray) -> Array | None:
    """Return `x @ matrix` as `convolve_bfloat16` does."""
    row_count, weight = math.prod(x.shape[:-1]), Weight.of(matrix.T[..., None, None])
    window = Window((1, 1), (1, 1), (1, 1), (0, 0), (row_count, 1))
    product = convolve_bfloat16(kernels, x.reshape(1, row_count, 1, x.shape[-1]), weight, window)
    return None if product is None else product.reshape(*x.shape[:-1], matrix.shape[1])


def _round_weight(weight: np.ndarray) -> np.ndarray:
    return weight.astype(ml_dtypes.bfloat16, order="C").view(np.int16)


def _round_to_bits(x: Array) -> Array:
    """Round to nearest, ties to even, in operations that the epilogue of the previous kernel can hold."""
    bits = x.view(np.int32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    is_nan = (bits & 0x7FFFFFFF) > _INFINITY_BITS
    return namespace(x).where(is_nan, np.int32(_NAN_BITS), rounded).astype(np.int16)

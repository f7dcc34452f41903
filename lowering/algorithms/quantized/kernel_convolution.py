"""Chooses the kernel that convolves int8 values exactly, and converts the input for it."""

import numpy as np

from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.windows import Window, pad_or_crop
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.kernels.codegen.dot_product import DotProduct
from mnnjax.lowering.kernels.primitives import KernelBinder

_MAX_EXACT_INTEGER = 1 << 24  # in float32
_BYTE_RANGE = 255


def convolve_int8(kernels: KernelBinder, x: Array, weight: Weight, window: Window, fill: int) -> Array | None:
    """Return the sums, in int32 or else in float32 where that holds them exactly. Padding holds `fill`.

    Return None where no kernel applies.
    """
    if x.dtype != np.int8 or not -128 <= fill <= 127:
        return None
    filters = weight.load().reshape(weight.shape[0], -1)
    for dot_product in kernels.target.dot_products:
        if _suits_layer(dot_product, filters, group_width=weight.shape[1], channel_count=x.shape[-1]):
            return _convolve_integers(kernels, x, weight, window, fill, dot_product)
    if _BYTE_RANGE * abs(filters.astype(np.int32)).sum(1).max() > _MAX_EXACT_INTEGER:
        return None
    if not fill or not window.pads(x):
        return kernels.convolve(x.astype(np.float32), weight, window, is_exact=True)
    sums = kernels.convolve(x.astype(np.float32) - np.float32(fill), weight, window, is_exact=True)
    return sums + (fill * filters.sum(1, np.int32)).astype(np.float32)


def _suits_layer(dot_product: DotProduct, filters: np.ndarray, group_width: int, channel_count: int) -> bool:
    """A layer of one group may be padded to whole words, if they then hold two terms or more on average."""
    word_count = ceil_div(group_width, dot_product.terms_per_word)
    needs_padding = group_width % dot_product.terms_per_word != 0
    if needs_padding and (group_width < channel_count or group_width < 2 * word_count):
        return False
    return np.array_equal(filters.astype(dot_product.weight_dtype, copy=False), filters)


def _convolve_integers(
    kernels: KernelBinder, x: Array, weight: Weight, window: Window, fill: int, dot_product: DotProduct
) -> Array:
    # An instruction that reads unsigned bytes gets each input plus 128, which inverts its sign bit.
    offset, values = 128 * (dot_product.input_dtype.kind == "u"), weight.load()
    x = x ^ np.int8(-128) if offset else x.astype(dot_product.input_dtype)
    if missing_count := -weight.shape[1] % dot_product.terms_per_word:
        x = pad_or_crop(x, [(0, 0), (0, 0), (0, 0), (0, missing_count)])
        weight = Weight.of(np.pad(values, [(0, 0), (0, missing_count), (0, 0), (0, 0)]))
    sums = kernels.convolve_words(x, weight, window, fill + offset, dot_product)
    return sums - offset * values.sum((1, 2, 3), np.int32) if offset else sums

"""Winograd's transforms in integers, for int8 convolutions whose sums must be exact.

Inputs and weights are transformed in int16. The transforms' divisions are deferred to the int32 products,
whose arithmetic is modulo 2 ** 32: an odd divisor has an inverse there, and a power of two is shifted out of
the final sum.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import FLOAT32, INT16, INT32, Value
from mnnjax.lowering.kernels.library.tiling import Panel
from mnnjax.lowering.kernels.library.toom_cook import Transform
from mnnjax.lowering.kernels.library.weights import pack_panels, to_words

_MAX_SPAN = 6  # a larger one has fractional points, and its transformed inputs would overflow
_MAX_INPUT = 128


class IntegerTransform(Transform):
    """Its arguments and results are words, typed as floats. The outputs are `2 ** shift` times too large."""

    @functools.cached_property
    def _divisors(self) -> list[int]:
        """The first factor in each row of the filter matrix is the reciprocal of that row's divisor."""
        return [round(1 / row[row != 0][0]) for row in self.filter_matrix]

    @property
    def shift(self) -> int:
        return max(map(_count_trailing_zeros, self._divisors))

    @property
    def integer_filter_matrix(self) -> np.ndarray:
        return np.rint(self.filter_matrix * np.c_[self._divisors])

    def transform_inputs(self, x: Sequence[Value]) -> list[Value]:
        transformed = super().transform_inputs([each.reinterpret(INT16) for each in x])
        return [each.reinterpret(FLOAT32) for each in transformed]

    def transform_products(self, products: Sequence[Value]) -> list[Value]:
        quotients = []
        for product, divisor in zip(products, self._divisors, strict=True):
            zero_count = _count_trailing_zeros(divisor)
            factor = pow(divisor >> zero_count, -1, 1 << 32) << (self.shift - zero_count)
            quotients.append(product.reinterpret(INT32) * (factor % (1 << 32)))
        return [each.reinterpret(FLOAT32) for each in super().transform_products(quotients)]


def _count_trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1


def to_sums(outputs: Value, *transforms: Transform) -> Value:
    """Return the int32 sums for the `outputs` of integer `transforms`."""
    shift = sum(each.shift for each in transforms if isinstance(each, IntegerTransform))
    return outputs.reinterpret(INT32) >> shift


def list_exact_transforms(
    weight: np.ndarray, candidates: Sequence[Sequence[Transform]]
) -> list[list[Transform]]:
    """Return the integer form of each pair of `candidates` that no input can overflow with `weight`."""
    magnitudes = abs(weight.reshape(len(weight), -1).astype(np.int16))
    max_weight, max_sum = int(magnitudes.max()), _MAX_INPUT * int(magnitudes.sum(1).max())

    def is_exact(pair: Sequence[IntegerTransform]) -> bool:
        gain = math.prod(abs(each.integer_filter_matrix).sum(1).max() for each in pair)
        return gain * max_weight < 1 << 15 and max_sum << sum(each.shift for each in pair) < 1 << 31

    pairs = (
        [IntegerTransform(each.output_count, each.tap_count) for each in pair]
        for pair in candidates
        if all(each.span <= _MAX_SPAN for each in pair)
    )
    return [list(pair) for pair in pairs if is_exact(pair)]


def pack_transformed_integers(
    weight: np.ndarray, panel: Panel, lanes: int, *transforms: IntegerTransform
) -> np.ndarray:
    """Return [position, panel, word, lane] for [filter, channel, row tap, column tap]."""
    matrix = np.kron(*(each.integer_filter_matrix for each in transforms)).astype(np.float32)
    transformed = matrix @ weight.reshape(-1, matrix.shape[1]).T.astype(np.float32)  # exact below 2 ** 24
    return pack_panels(to_words(transformed.reshape(-1, *weight.shape[:2]), np.dtype(np.int16)), panel, lanes)

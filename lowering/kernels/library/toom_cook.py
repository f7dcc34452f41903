"""The matrices of Winograd's minimal filtering algorithm along one axis, and code that applies them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import Value, multiply_add

_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)  # and infinity; more would cost float32 its accuracy
MAX_SPAN = len(_POINTS) + 1


@dataclass(frozen=True)
class Transform:
    """Computes a filter's outputs as `output_matrix @ ((filter_matrix @ taps) * (input_matrix @ x))`."""

    output_count: int
    tap_count: int

    @property
    def span(self) -> int:
        """The number of inputs, and of products."""
        return self.output_count + self.tap_count - 1

    @property
    @functools.cache  # noqa: B019  (there are few transforms)
    def _matrices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if self.output_count == 1:
            return np.eye(self.span), np.eye(self.span), np.ones((1, self.span))
        points = np.array(_POINTS[: self.span - 1], float)
        others = [np.delete(points, index) for index in range(len(points))]
        polynomials = [np.append(0, np.poly(roots))[::-1] for roots in others] + [np.poly(points)[::-1]]
        scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)] + [1]

        def get_powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

        return (
            np.array(polynomials),
            get_powers(self.tap_count) / np.c_[scales],
            get_powers(self.output_count).T,
        )

    @property
    def filter_matrix(self) -> np.ndarray:
        return self._matrices[1]

    def transform_inputs(self, x: Sequence[Value]) -> list[Value]:
        butterflies, rest = _factor_row_pairs(self._matrices[0])
        return _multiply(butterflies, _multiply(rest, x))

    def transform_products(self, products: Sequence[Value]) -> list[Value]:
        butterflies, rest = _factor_row_pairs(self._matrices[2].T)
        return _multiply(rest.T, _multiply(butterflies.T, products))


def _factor_row_pairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two sparser matrices whose product is `matrix`.

    The rows of the points p and -p differ only in signs, so they are the sum and the difference of two parts.
    """
    butterflies = np.eye(len(matrix))
    for row in range(1, len(matrix) - 2, 2):
        if np.array_equal(abs(matrix[row]), abs(matrix[row + 1])) and (matrix[row] != matrix[row + 1]).any():
            butterflies[row : row + 2, row : row + 2] = [[1, 1], [1, -1]]
    return butterflies, np.linalg.solve(butterflies, matrix)


def _multiply(matrix: np.ndarray, values: Sequence[Value]) -> list[Value]:
    """Return `matrix @ values`, with no instruction for a factor of 0 and no multiplication for 1 or -1."""
    results = []
    for row in matrix.tolist():
        terms = [
            (factor if value.is_float else round(factor), value)
            for factor, value in zip(row, values, strict=True)
            if factor
        ]
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else total * factor
        for factor, value in others:
            if abs(factor) == 1:
                total = total + value if factor == 1 else total - value
            else:
                total = multiply_add(value, factor, total)
        results.append(total)
    return results

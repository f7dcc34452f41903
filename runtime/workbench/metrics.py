"""The error of a tensor against a reference, accumulated over batches."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class ErrorSums:
    products: np.ndarray = field(default_factory=lambda: np.zeros(4))  # a·a, b·b, a·b and (a-b)·(a-b)
    largest: float = 0.0
    mismatch: str | None = None
    is_reshaped: bool = False  # the shapes differ, but not the sizes

    def add(self, actual: np.ndarray, expected: np.ndarray) -> None:
        if actual.shape != expected.shape:
            self.mismatch = f"shape {list(actual.shape)}, not {list(expected.shape)}"
            self.is_reshaped = actual.size == expected.size
            return
        finite = np.isfinite(actual) & np.isfinite(expected)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            self.mismatch = "NaN or infinity on one side only"
        a, b = actual[finite].astype(np.float64), expected[finite].astype(np.float64)
        self.products += [(x * y).sum() for x, y in ((a, a), (b, b), (a, b), (a - b, a - b))]
        self.largest = float(np.abs(a - b).max(initial=self.largest))

    def summarize(self) -> dict[str, Any]:
        """The relative error is the norm of the difference over the norm of the reference."""
        if self.mismatch:
            return {"relative": math.inf, "mismatch": self.mismatch}
        actual, expected, product, difference = self.products.tolist()
        return {
            "relative": math.sqrt(difference / (expected or actual or 1)),
            "largest": self.largest,
            "cosine": product / math.sqrt(actual * expected) if actual and expected else None,
            "mismatch": None,
        }

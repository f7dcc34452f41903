"""Dot products: instructions that multiply the two or four numbers in each 32-bit word."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT32,
    Value,
    call,
    forbid_reassociation,
    multiply_add,
    to_llvm_type,
)


@dataclass(frozen=True)
class DotProduct:
    """Adds to each lane the products of one word of inputs and one word of signed weights."""

    name: str
    input_dtype: np.dtype
    intrinsic: str | None = None  # without one, LLVM selects the instructions for portable code
    is_bfloat16: bool = False  # the integers are the bits of such numbers

    @property
    def sum_dtype(self) -> np.dtype:
        return np.dtype(np.float32 if self.is_bfloat16 else np.int32)

    @property
    def terms_per_word(self) -> int:
        return 4 // self.input_dtype.itemsize

    @property
    def weight_dtype(self) -> np.dtype:
        return np.dtype(f"i{self.input_dtype.itemsize}")

    def multiply_add(self, inputs: Value, weights: Value, sums: Value) -> Value:
        """All three are vectors with one word per lane."""
        if self.is_bfloat16:
            return self._multiply_add_bfloat16(inputs.reinterpret(INT32), weights.reinterpret(INT32), sums)
        inputs, weights = (each.reinterpret(to_llvm_type(self.input_dtype)) for each in (inputs, weights))
        if self.intrinsic:
            return call(self.intrinsic, sums.ir.type, sums, inputs, weights)
        extension = "zext" if self.input_dtype.kind == "u" else "sext"
        products = inputs.cast(extension, INT32) * weights.cast("sext", INT32)
        lanes, step = range(products.lanes or 1), self.terms_per_word
        terms = (products.shuffle(lanes[first::step]) for first in range(step))
        return forbid_reassociation(sums + reduce(operator.add, terms))

    def _multiply_add_bfloat16(self, inputs: Value, weights: Value, sums: Value) -> Value:
        if self.intrinsic:
            return call(self.intrinsic, sums.ir.type, sums, inputs, weights)
        for a, b in (inputs & -65536, weights & -65536), (inputs << 16, weights << 16):
            sums = multiply_add(a.reinterpret(FLOAT32), b.reinterpret(FLOAT32), sums)
        return sums

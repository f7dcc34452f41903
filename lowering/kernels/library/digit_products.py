"""Dot products of float32 inputs and narrow codes, with x86's byte multiplications.

Each *run* of inputs becomes 24-bit integers times one power of two, so an input changes by at most one unit
in the last place of the run's largest. The three signed bytes of those integers, their *digits*, multiply the
codes exactly. That takes fewer instructions than converting each code to a float.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir

from mnnjax.lowering.kernels.codegen.builder import (
    FLOAT32,
    INT8,
    INT32,
    Pointer,
    Value,
    call,
    constant,
    forbid_reassociation,
    maximum,
    multiply_add,
    reduce_lanes,
)
from mnnjax.lowering.kernels.target import Target

RUN_LENGTH = 32  # terms; their products with 4-bit codes add up within 16 bits
_DIGIT_COUNT, _WORD_BYTES = 3, 4
_UNIT_WORD = 3
_INT16 = ir.IntType(16)
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_DIGIT_BIAS = 0x808080
_HEADROOM = 0x20000  # in the mantissa of the largest input, so that its integer is below 0x7F7F7F


def can_multiply_digits(bits: int, block_size: int, target: Target) -> bool:
    has_instructions = target.architecture == "x86_64" and target.lanes >= 8
    return has_instructions and bits in (2, 4) and block_size % RUN_LENGTH == 0


def split_run(values: Value, bits: int, destination: Pointer) -> None:
    """Store one run of `values` as [step, digit, byte], in as many words.

    A *step* is the four terms whose codes have the same position in the bytes of one word. Its fourth word
    is free, and that of the first step holds the run's power of two.
    """
    largest = reduce_lanes(values.reinterpret(INT32) & 0x7FFFFFFF, maximum)
    # The biased exponent of the integers' unit, which is a normal number.
    exponent = maximum(((largest + _HEADROOM) >> _MANTISSA_BITS) - (_MANTISSA_BITS - 1), 1)
    unit, inverse = (
        (each << _MANTISSA_BITS).reinterpret(FLOAT32) for each in (exponent, 2 * _EXPONENT_BIAS - exponent)
    )
    terms = np.arange(RUN_LENGTH).reshape(bits, _WORD_BYTES, -1)[:, ::-1].mT
    scaled = values.shuffle(terms.ravel().tolist()) * inverse.shuffle([0] * RUN_LENGTH)
    integers = call(f"llvm.lrint.v{RUN_LENGTH}i32.v{RUN_LENGTH}f32", ir.VectorType(INT32, RUN_LENGTH), scaled)
    digits = ((integers + _DIGIT_BIAS) ^ _DIGIT_BIAS).reinterpret(INT8)
    by_digit = np.arange(RUN_LENGTH * _WORD_BYTES).reshape(-1, _WORD_BYTES, _WORD_BYTES).mT
    destination.store(digits.shuffle(by_digit.ravel().tolist()))
    destination[_UNIT_WORD] = unit


def _multiply_pairs(a: Value, b: Value, target: Target) -> Value:
    """Return `a[::2] * b[::2] + a[1::2] * b[1::2]` at twice the width. Bytes of `a` are unsigned."""
    count, width = a.ir.type.count, a.element_type.width
    has_avx512 = "avx512bw" in target.required_features
    if count * width > 256 and not has_avx512:
        halves = range(count // 2), range(count // 2, count)
        low, high = (_multiply_pairs(a.shuffle(half), b.shuffle(half), target) for half in halves)
        return low.shuffle(range(count // 2), high)
    names = (
        ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
        if has_avx512
        else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
    )
    return call(f"llvm.x86.{names[width == 16]}", ir.VectorType(ir.IntType(2 * width), count // 2), a, b)


def multiply_run(
    columns: Sequence[Sequence[Value]], bits: int, run: Pointer, totals: Sequence[Value], target: Target
) -> list[Value]:
    """Return `totals` plus `sum(x * code)`, for each vector's words and a `run` that `split_run` stored."""
    lanes, codes_per_byte = target.lanes, 8 // bits
    sums = [[constant(0, _INT16, 2 * lanes)] * _DIGIT_COUNT for _ in columns]
    for step in range(RUN_LENGTH // _WORD_BYTES):
        word, position = divmod(step, codes_per_byte)
        shift, mask = 8 - (position + 1) * bits, ((1 << bits) - 1) * 0x01010101
        codes = [((words[word] >> shift) & mask).reinterpret(INT8) for words in columns]
        for digit in range(_DIGIT_COUNT):
            digits = run.reinterpret(INT32)[step * _WORD_BYTES + digit].broadcast(lanes)
            for by_digit, vector in zip(sums, codes, strict=True):
                products = _multiply_pairs(vector, digits.reinterpret(INT8), target)
                by_digit[digit] = forbid_reassociation(by_digit[digit] + products)
    unit, results = run[_UNIT_WORD].broadcast(lanes), []
    for by_digit, total in zip(sums, totals, strict=True):
        low, middle, high = (
            _multiply_pairs(part, part.coerce(weight), target)
            for part, weight in zip(by_digit, (1, 256, 1), strict=True)
        )
        upper, lower = (each.cast("sitofp", FLOAT32) for each in (high, low + middle))
        results.append(multiply_add(multiply_add(upper, 65536.0, lower), unit, total))
    return results

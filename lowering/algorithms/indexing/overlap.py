"""The transpose of a sliding window: each window's values are added back where they came from."""

import math
from functools import reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, is_symbolic, namespace

_UNROLLED_TERMS = 16


def _find_source_taps(call: Call, window: Window, axis: int, size: int) -> tuple[Array, Array, Array]:
    """Along one axis, each as [terms, outputs]: the position and tap that land there, and whether any do."""
    taps, stride, dilation = window.kernel[axis], window.strides[axis], window.dilations[axis]
    count, common = window.outputs[axis], math.gcd(stride, dilation)
    period = stride // common  # taps this far apart land on the same outputs
    terms = ceil_div(taps, period)
    call.check_size((terms, count, 16), what="its table of positions")
    xp: Any = jnp if is_symbolic(size, count, window.padding_low[axis]) else np
    indices = xp.arange(count) + window.padding_low[axis]
    first = indices // common % period * pow(dilation // common, -1, period) % period
    tap = first + period * xp.arange(terms)[:, None]
    position = (indices - tap * dilation) // stride
    is_valid = (indices % common == 0) & (tap < taps) & (position >= 0) & (position < size)
    position, tap = xp.clip(position, 0, size - 1), xp.minimum(tap, taps - 1)
    return position.astype(np.int32), tap.astype(np.int32), is_valid


def overlap_add(call: Call, columns: Array, window: Window) -> Array:
    """[N, positions..., kernel..., C] to [N, `window.outputs`..., C].

    Tap `k` of position `i` lands on `i * stride + k * dilation - before`. Each output gathers the few
    rows that land on it, which is much faster in XLA than scattering, or padding between positions.
    """
    xp, rank = namespace(columns), len(window.kernel)
    batch, sizes, channels = columns.shape[0], columns.shape[1 : rank + 1], columns.shape[-1]
    shape = (batch, *window.outputs, channels)
    call.check_size(shape)
    if 0 in columns.shape:
        return xp.zeros(shape, columns.dtype)
    rows = columns.reshape(math.prod(columns.shape[:-1]), channels)
    steps = [math.prod(columns.shape[axis + 1 : -1]) for axis in range(columns.ndim - 1)]
    tables = [_find_source_taps(call, window, axis, size) for axis, size in enumerate(sizes)]
    counts = [len(is_valid) for _, _, is_valid in tables]

    def term(number: Any) -> Array:
        index = xp.arange(batch, dtype=np.int32).reshape(batch, *[1] * rank) * steps[0]
        present = xp.ones((), bool)
        for axis, (position, tap, is_valid) in enumerate(tables):
            row = number // math.prod(counts[axis + 1 :]) % counts[axis]
            along = (..., *[None] * (rank - axis - 1))
            offsets = position * steps[1 + axis] + tap * steps[1 + rank + axis]
            index = index + xp.asarray(take_rows(offsets, row))[along]
            present = present & xp.asarray(take_rows(is_valid, row))[along]
        return xp.where(present[..., None], take_rows(rows, index), 0)

    if xp is np or math.prod(counts) <= _UNROLLED_TERMS:
        return reduce(add, map(term, np.arange(math.prod(counts))))
    zeros = xp.zeros(shape, rows.dtype)
    return jax.lax.fori_loop(0, math.prod(counts), lambda number, total: total + term(number), zeros)

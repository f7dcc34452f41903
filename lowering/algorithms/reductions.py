"""Sums along axes, and the formulas that are built on them. Each keeps the summed axes, with size 1."""

import math

import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.algorithms.formulas import divide
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, is_symbolic, namespace

Axes = tuple[int, ...]  # none negative

_MAX_SEQUENTIAL_TERMS = 1024  # a longer sum would lose digits
_BLOCK_TERMS = 32  # of each partial sum of such a long one


def reduce_sum(call: Call, x: Array, axes: Axes) -> Array:
    """A sum over adjacent axes that are not the last is a pooling."""
    first, stop = min(axes, default=0), max(axes, default=x.ndim) + 1
    is_pooling = x.dtype == np.float32 and stop - first == len(axes) and math.prod(x.shape[stop:]) != 1
    if is_pooling and (kernels := call.get_kernels(x)):
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        width, height = x.shape[stop - 1], math.prod(x.shape[first : stop - 1])
        if not is_symbolic(height, width) and max(height, width) > _MAX_SEQUENTIAL_TERMS:
            terms = x.reshape(math.prod(x.shape[:first]), height * width, 1, math.prod(x.shape[stop:]))
            block, block_count = (_BLOCK_TERMS, 1), ceil_div(height * width, _BLOCK_TERMS)
            partial_sums = kernels.pool(terms, Window(block, block, (1, 1), (0, 0), (block_count, 1)), "sum")
            return reduce_sum(call, partial_sums, (1,)).reshape(shape)
        if all(kernels.assume_at_most(size, _MAX_SEQUENTIAL_TERMS) for size in (height, width)):
            sums = x.reshape(math.prod(x.shape[:first]), height, width, math.prod(x.shape[stop:]))
            for kernel in [(height, width)] if 1 in (height, width) else [(1, width), (height, 1)]:
                sums = kernels.pool(
                    sums, Window(kernel, (1, 1), (1, 1), (0, 0), (sums.shape[1] // kernel[0], 1)), "sum"
                )
            return sums.reshape(shape)
    return namespace(x).sum(x, axes, keepdims=True)


def reduce_mean(call: Call, x: Array, axes: Axes) -> Array:
    """Return the mean of the floats `x` over `axes`."""
    size = math.prod(x.shape[axis] for axis in axes)
    count = (jnp if is_symbolic(size) else np).asarray(size, x.dtype)
    return divide(reduce_sum(call, x, axes), count)


def _subtract_max(x: Array, axis: int) -> Array:
    return x - namespace(x).max(x, axis, keepdims=True, initial=-np.inf)


def softmax(call: Call, x: Array, axis: int) -> Array:
    weights = namespace(x).exp(_subtract_max(x, axis))
    return weights * (1 / reduce_sum(call, weights, (axis,)))


def log_softmax(call: Call, x: Array, axis: int) -> Array:
    xp, shifted = namespace(x), _subtract_max(x, axis)
    return shifted - xp.log(reduce_sum(call, xp.exp(shifted), (axis,)))


def normalize(call: Call, x: Array, axes: Axes, epsilon: float, rms: bool = False) -> Array:
    """Zero mean and unit variance over `axes`; with `rms`, unit mean square."""
    centered = x if rms else x - reduce_mean(call, x, axes)
    return centered * (1 / namespace(x).sqrt(reduce_mean(call, centered * centered, axes) + epsilon))

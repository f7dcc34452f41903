"""Depthwise convolution as a sum of shifted inputs, and as a JAX primitive with gradients of the same form.

Differentiating the sum itself would store a copy of the input for each tap, and reduce each one separately.
`jax.custom_vjp` could avoid that too, but it rules out forward-mode differentiation.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from operator import add
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir

from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.integers import compute_dilated_size
from mnnjax.lowering.interpreter.tensor import Array
from mnnjax.lowering.jax_core import Primitive

# The primitive computes one of these three from the other two, which it takes in this order.
_INPUT, _WEIGHT, _OUTPUT = range(3)


def sum_products(taps: Iterable[Array], weight: Array) -> Array:
    """Return the sum of each tap times its row of `weight` [taps, channels]."""
    return reduce(add, (tap.astype(weight.dtype) * weight[index] for index, tap in enumerate(taps)))


def convolve_differentiably(padded: Array, weight: Array, window: Window) -> Array:
    """Return `sum_products(window.taps(padded), weight)` for float operands."""
    # Inside `shard_map`, both operands must vary over the same mesh axes.
    axes = [jax.typeof(array).manual_axis_type.varying for array in (padded, weight)]
    padded = jax.lax.pcast(padded, tuple(axes[1] - axes[0]), to="varying")
    weight = jax.lax.pcast(weight, tuple(axes[0] - axes[1]), to="varying")
    return _depthwise_p.bind(padded, weight, window=window, result=_OUTPUT, vmap_depth=0)


def _compute_input_gradient(weight: Array, cotangent: Array, window: Window) -> Array:
    """Convolve the cotangent, dilated by the strides, with the reversed kernel."""
    margins = [compute_dilated_size(*pair) - 1 for pair in zip(window.kernel, window.dilations, strict=True)]
    amounts = [(margin, margin, stride - 1) for margin, stride in zip(margins, window.strides, strict=True)]
    padded = jax.lax.pad(cotangent, np.float32(0), [(0, 0, 0), *amounts, (0, 0, 0)])
    sizes = tuple(size - margin for size, margin in zip(padded.shape[1:-1], margins, strict=True))
    return sum_products(replace(window, strides=(1,) * len(sizes), outputs=sizes).taps(padded), weight[::-1])


def _compute_weight_gradient(padded: Array, cotangent: Array, window: Window) -> Array:
    """Reduce all taps in one loop."""
    sums = jax.lax.reduce(
        [tap * cotangent for tap in window.taps(padded)],
        [np.float32(0)] * math.prod(window.kernel),
        lambda left, right: jax.tree.map(add, left, right),
        range(padded.ndim - 1),
    )
    return jnp.stack(sums)


def _compute_output(padded: Array, weight: Array, window: Window) -> Array:
    return sum_products(window.taps(padded), weight)


def _evaluate(first: Any, second: Any, *, window: Window, result: int, vmap_depth: int) -> Array:
    function = (_compute_input_gradient, _compute_weight_gradient, _compute_output)[result]
    mapped: Any = partial(function, window=window)
    for _ in range(vmap_depth):
        mapped = jax.vmap(mapped)
    return mapped(first, second)


def _infer_type(first: Any, second: Any, **params: Any) -> Any:
    return jax.make_jaxpr(partial(_evaluate, **params))(first, second).out_avals[0]


def _transpose(index: int, cotangent: Array, *operands: Any, result: int, **params: Any) -> Array:
    """Return the cotangent of `operands[index]`."""
    arrays, target = list(operands), index + (index >= result)
    arrays.insert(result, cotangent)
    del arrays[target]
    return _depthwise_p.bind(*arrays, result=target, **params)


def _batch(operands: Any, axes: Any, *, vmap_depth: int, **params: Any) -> tuple[Array, int]:
    size = next(array.shape[axis] for array, axis in zip(operands, axes, strict=True) if axis is not None)
    operands = [batching.bdim_at_front(array, axis, size) for array, axis in zip(operands, axes, strict=True)]
    return _depthwise_p.bind(*operands, vmap_depth=vmap_depth + 1, **params), 0


_depthwise_p = Primitive("mnnjax_depthwise_convolution")
_depthwise_p.def_impl(_evaluate)
_depthwise_p.def_abstract_eval(_infer_type)
ad.defbilinear(_depthwise_p, partial(_transpose, 0), partial(_transpose, 1))
batching.primitive_batchers[_depthwise_p] = _batch
mlir.register_lowering(_depthwise_p, mlir.lower_fun(_evaluate, multiple_results=False))

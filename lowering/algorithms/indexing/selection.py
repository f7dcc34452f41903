"""Where the largest elements of an array are, in forms that are fast in XLA. Ties go to the first."""

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.algorithms.formulas import get_min_value
from mnnjax.lowering.algorithms.windows import pad_or_crop
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, is_symbolic, namespace
from mnnjax.lowering.kernels.library.rowwise import MAX_ROW_LENGTH

_MIN_ROW_LENGTH = 4  # XLA is faster than a kernel on shorter rows
_UNROLLED_LENGTH = 96
_BLOCK = 32
_BLOCKED_LENGTH = 1 << 16
_EXACT_IN_FLOAT32 = 1 << 24


def reversed_order(x: Array) -> Array:
    """The smallest elements become the largest."""
    return -x if x.dtype.kind == "f" else ~x


def argmax(x: Array, axis: int, call: Call | None = None) -> Array:
    """`argmax` with the axis kept, where NaN never wins. XLA's own `argmax` is not vectorized."""
    xp, length = namespace(x), x.shape[axis]
    x = xp.where(x == x, x, -np.inf) if x.dtype.kind == "f" else x
    is_row = axis == x.ndim - 1 and not is_symbolic(length) and _MIN_ROW_LENGTH <= length <= MAX_ROW_LENGTH
    if is_row and x.dtype == np.float32 and call and call.get_kernels(x):
        # This is one `rowwise` kernel, which finds maxima but no minima.
        candidates = jnp.where(x == x.max(axis, keepdims=True), -np.arange(length, dtype=np.float32), -np.inf)
        return (-candidates.max(axis, keepdims=True)).astype(np.int32)
    is_generic = call and call.interpreter.bind_size
    if xp is np or is_generic or is_symbolic(length) or length > _EXACT_IN_FLOAT32:
        return xp.argmax(x, axis, keepdims=True)
    if length > _UNROLLED_LENGTH:
        positions = jax.lax.broadcasted_iota(np.float32, x.shape, axis)
        candidates = jnp.where(x == x.max(axis, keepdims=True), positions, np.inf)
        return candidates.min(axis, keepdims=True).astype(np.int32)
    best, *others = (jax.lax.slice_in_dim(x, position, position + 1, axis=axis) for position in range(length))
    chosen = jnp.zeros(best.shape, np.int32)
    for position, other in enumerate(others, 1):
        wins = other > best
        best, chosen = jnp.where(wins, other, best), jnp.where(wins, position, chosen)
    return chosen


def find_top_k(call: Call, x: Array, k: int) -> tuple[Array, Array]:
    """Return the `k` largest elements along the last axis, largest first, and their indices."""
    if (kernels := call.get_kernels(x)) and kernels.can_rank(x, k) and k > 1:
        return kernels.find_top_k(x, k)
    indices = top_k_indices(x, k)
    return namespace(x).take_along_axis(x, indices, -1), indices


def top_k_indices(x: Array, k: int) -> Array:
    """Along the last axis, largest first."""
    if k == 1:
        return argmax(x, x.ndim - 1)
    if namespace(x) is np:
        return np.argsort(reversed_order(x), kind="stable")[..., :k]
    length = x.shape[-1]
    if is_symbolic(length, k) or length < max(_BLOCKED_LENGTH, 8 * _BLOCK * k):
        return jax.lax.top_k(_as_floats(x), k)[1]
    # The k largest elements lie in the k blocks with the largest maxima, which take one vectorized pass.
    outer, count = x.shape[:-1], ceil_div(length, _BLOCK)
    padded = pad_or_crop(x, [(0, 0)] * len(outer) + [(0, -length % _BLOCK)], get_min_value(x.dtype))
    blocks = padded.reshape(*outer, count, _BLOCK)
    chosen = jnp.sort(top_k_indices(blocks.max(-1), k))
    candidates = jnp.take_along_axis(blocks, chosen[..., None], -2, mode="clip").reshape(*outer, k * _BLOCK)
    within = top_k_indices(candidates, k)
    return jnp.take_along_axis(chosen, within // _BLOCK, -1, mode="clip") * _BLOCK + within % _BLOCK


def _as_floats(x: Array) -> Array:
    """Floats in the same total order. XLA selects among floats, but would sort all of a row of integers."""
    if x.dtype.kind == "f":
        return x
    bits = x.astype(np.int32)
    return jax.lax.bitcast_convert_type(jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits), np.float32)

"""Slices whose bounds may be symbolic."""

from collections.abc import Sequence

import jax
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.interpreter.sizes import Size, at_least, is_provably_at_least, is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, Tensor

_TO_THE_END = 1 << 30  # what the converter makes of a larger bound


def slice_strided(array: Array, slices: Sequence[slice]) -> Array:
    """Return `array[slices]`, always as a slice: JAX's own indexing turns some strides into a slow gather."""
    if isinstance(array, np.ndarray) and not any(is_symbolic(each.start, each.stop) for each in slices):
        return np.asarray(array[tuple(slices)])
    backward = [axis for axis, each in enumerate(slices) if each.step is not None and each.step < 0]
    bounds = [_forward_bounds(axis_slice, size) for size, axis_slice in zip(array.shape, slices, strict=True)]
    starts, ends, steps = ([each[field] for each in bounds] for field in range(3))
    return jax.lax.slice(jax.lax.rev(array, backward) if backward else array, starts, ends, steps)


def _forward_bounds(axis_slice: slice, size: Size) -> tuple[Size, Size, Size]:
    """Start, end and step, within the axis. Those of a backward slice apply to the reversed axis."""
    start, end, step = axis_slice.start, axis_slice.stop, 1 if axis_slice.step is None else axis_slice.step
    if step == 0:
        raise GraphError("expected a nonzero step, got 0")
    if step < 0:
        start, end, step = (None if start is None else -1 - start), (None if end is None else -1 - end), -step
    start = 0 if start is None else _clamp_bound(start, size)
    end = size if end is None else _clamp_bound(end, size)
    return start, jax.core.max_dim(start, end), step if is_symbolic(size, step) else min(step, size + 1)


def _clamp_bound(bound: Size, size: Size) -> Size:
    """A bound as Python reads it. A symbolic one must be known to lie inside the axis, or beyond it."""
    if is_symbolic(bound):
        position = bound if not is_provably_at_least(-1, bound) and at_least(bound, 0) else bound + size
        return 0 if not at_least(position, 0) else position if at_least(size, position) else size
    if abs(bound) >= _TO_THE_END - 1:
        return size if bound > 0 else 0
    return jax.core.min_dim(bound, size) if bound >= 0 else jax.core.max_dim(bound + size, 0)


def slice_tensor(x: Tensor, slices: dict[int, slice]) -> Tensor:
    """Slices by logical axis."""
    slices = {x.axis(axis): axis_slice for axis, axis_slice in slices.items()}
    return x.like(slice_strided(x.data, [slices.get(axis, slice(None)) for axis in x.order]))


def checked_slice(x: Tensor, axis: int, start: int, size: int) -> slice:
    """`size` elements from `start`, which must lie inside the axis."""
    if not (at_least(start, 0) and at_least(size, 0) and at_least(x.shape[axis], start + size)):
        raise GraphError(f"expected a slice within axis {axis} of {x}, got {size} elements from {start}")
    return slice(start, start + size)

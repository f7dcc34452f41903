"""Boxes as corners or as centers and sizes, and their anchors."""

import numpy as np

from mnnjax.lowering.interpreter import Array, as_float, namespace


def box_corners(centers: Array, sizes: Array) -> Array:
    return namespace(centers, sizes).concatenate([centers - sizes / 2, centers + sizes / 2], -1)


def apply_deltas(centers: Array, sizes: Array, deltas: Array) -> Array:
    """The corners of anchors after a shift, in units of their size, and a logarithmic change of size."""
    return box_corners(centers + deltas[..., :2] * sizes, sizes * namespace(deltas).exp(deltas[..., 2:4]))


def apply_deltas_to_corners(corners: Array, deltas: Array) -> Array:
    low, high = corners[..., :2], corners[..., 2:]
    return apply_deltas((low + high) / 2, high - low, deltas)


def cell_centers(sizes: tuple[int, ...], offset: float, steps: Array) -> Array:
    """[H, W, 1, 2], as (x, y)."""
    xp = namespace(steps, *map(as_float, sizes))
    cells = xp.meshgrid(*(xp.arange(size, dtype=np.float32) for size in sizes[::-1]))
    return ((xp.stack(cells, -1) + offset) * steps)[:, :, None]

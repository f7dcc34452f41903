"""Reading rows at computed indices, which XLA fuses into one vectorized loop."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add

import jax.numpy as jnp
import numpy as np

from mnnjax.lowering.interpreter import Array, as_float, namespace

Tap = tuple[Array, Array]  # integer positions, held as floats, and their weights


def take_rows(data: Array, indices: Array, axis: int = 0) -> Array:
    """`take` for indices that are known to be in range."""
    if namespace(data, indices) is np:
        return data.take(indices, axis)
    index = (*[slice(None)] * axis, indices)
    return jnp.asarray(data).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def clamp_indices(floor: Array, size: int) -> Array:
    """Integers held as floats, as indices into an axis. NaN gives 0."""
    xp = namespace(floor, as_float(size))
    return xp.where(floor > 0, xp.minimum(floor, as_float(size - 1)), 0).astype(np.int32)


def linear_taps(positions: Array) -> list[Tap]:
    floor = namespace(positions).floor(positions)
    fraction = positions - floor
    return [(floor, 1 - fraction), (floor + 1, fraction)]


def cubic_taps(positions: Array, a: float) -> list[Tap]:
    """Keys' cubic convolution with the coefficient `a`."""

    def near(d: Array) -> Array:
        return ((a + 2) * d - (a + 3)) * d * d + 1

    def far(d: Array) -> Array:
        return a * (d - 1) * (d - 2) * (d - 2)

    (floor, _), (_, t) = linear_taps(positions)
    return [(floor - 1, far(1 + t)), (floor, near(t)), (floor + 1, near(1 - t)), (floor + 2, far(2 - t))]


def nearest_even_taps(positions: Array) -> list[Tap]:
    return [(namespace(positions).rint(positions), np.float32(1))]


def nearest_taps(positions: Array) -> list[Tap]:
    return [(namespace(positions).floor(positions + 0.5), np.float32(1))]


def interpolate(
    image: Array, batch: Array, taps: Sequence[Sequence[Tap]], zeros_outside: bool = False
) -> Array:
    """Weighted sums of the pixels of `image` [N, spatial..., C], given the taps along each spatial axis.

    `batch` and the taps broadcast together. Outside the image lie its edge's pixels, or zeros.
    """
    xp, sizes = namespace(image, *(axis[0][0] for axis in taps)), image.shape[1:-1]
    if 0 in image.shape[:-1]:
        shape = [1 if size == 0 else size for size in image.shape[:-1]]
        return interpolate(xp.zeros((*shape, image.shape[-1]), image.dtype), batch, taps)
    rows = image.reshape(math.prod(image.shape[:-1]), image.shape[-1])

    def corner(choice: Sequence[Tap]) -> Array:
        index, inside = batch, True
        for (floor, _), size in zip(choice, sizes, strict=True):
            index = index * size + clamp_indices(floor, size)
            inside = inside & (floor >= 0) & (floor < as_float(size))
        pixels = take_rows(rows, index) * xp.asarray(math.prod(weight for _, weight in choice))[..., None]
        return xp.where(xp.asarray(inside)[..., None], pixels, 0) if zeros_outside else pixels

    return reduce(add, map(corner, product(*taps)))

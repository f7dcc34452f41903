"""Pooling of regions of interest. A region's size decides how many samples each of its bins takes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.formulas import divide, round_half_away
from mnnjax.lowering.algorithms.indexing.sampling import interpolate, linear_taps
from mnnjax.lowering.interpreter import Array, Call, Tensor, as_float, op

_CHUNK_SIZE = 32  # regions per call where their number depends on data, so that one program serves all

# For one region and axis: how many samples a bin takes, and the taps and validity of the nth in each bin.
Bins = tuple[Any, Callable[[Any], tuple[list, Array]]]


def _aligned_bins(params: s.Roi, low: Array, high: Array, bins: int, size: int) -> Bins:
    low, high = (edge * params.spatial_scale - 0.5 * params.aligned for edge in (low, high))
    step = divide(high - low if params.aligned else jnp.maximum(high - low, 1), as_float(bins))
    count: Any = params.sampling_ratio
    if count <= 0:  # the upper bound keeps a region far larger than the image from running for ever
        count = jnp.clip(jnp.ceil(step), 1, as_float(size + 64)).astype(np.int32).clip(1)

    def sample(index: Any) -> tuple[list, Array]:
        positions = low + jnp.arange(bins, dtype=np.float32) * step + (index + 0.5) * (step / count)
        inside = (positions >= -1) & (positions <= as_float(size))
        return linear_taps(jnp.clip(positions, 0, as_float(size - 1))), inside

    return count, sample


def _quantized_bins(params: s.Roi, low: Array, high: Array, bins: int, size: int) -> Bins:
    low, high = (round_half_away(edge * params.spatial_scale) for edge in (low, high))
    step = divide(jnp.maximum(high - low + 1, 1), as_float(bins))
    # MNN adds the step bin by bin, and that rounding decides which pixels a bin holds.
    _, edges = jax.lax.scan(
        lambda edge, _: (edge + step, (edge, edge + step)), np.float32(0), length=bins, unroll=16
    )
    starts, ends = (jnp.clip(low + e, 0, as_float(size)) for e in (jnp.floor(edges[0]), jnp.ceil(edges[1])))

    def sample(index: Any) -> tuple[list, Array]:
        return [(jnp.minimum(starts + index, ends - 1), np.float32(1))], ends > starts

    return jnp.max(ends - starts).astype(np.int32).clip(1), sample


class _Region:
    """One row of (image, left, top, right, bottom)."""

    def __init__(self, kind: str, params: s.Roi, shape: tuple[int, ...], row: Array) -> None:
        bins = partial(_aligned_bins if kind == "ROIAlign" else _quantized_bins, params)
        self.averages = kind == "ROIAlign" and params.pool_type == s.PoolType.AVERAGE
        self.exists = (row[0] >= 0) & (row[0] < as_float(shape[0]))
        self.batch = jnp.where(self.exists, row[0], 0).astype(np.int32)
        down, self.rows = bins(row[2], row[4], params.pooled_height, shape[1])
        self.across, self.columns = bins(row[1], row[3], params.pooled_width, shape[2])
        self.samples = down * self.across

    def sample(self, image: Array, index: Any) -> Array:
        """One sample of every bin."""
        row = index // self.across
        (rows, rows_inside), (columns, inside) = self.rows(row), self.columns(index - row * self.across)
        rows = [(whole[:, None], jnp.asarray(weight)[..., None]) for whole, weight in rows]
        valid = self.exists & rows_inside[:, None] & inside
        return jnp.where(valid[..., None], interpolate(image, self.batch, [rows, columns]), 0)

    def pool(self, image: Array) -> Array:
        combine = jnp.add if self.averages else jnp.maximum

        def step(index: Any, total: Array) -> Array:
            return combine(total, self.sample(image, index))

        total = jax.lax.fori_loop(1, self.samples, step, self.sample(image, 0))
        return total / self.samples if self.averages else total

    def add_gradient(self, image: Array, gradient: Array, total: Array) -> Array:
        """A maximum's gradient goes to the first sample that reaches it."""

        def update_argmax(index: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
            value = self.sample(image, index)
            return jnp.maximum(value, state[0]), jnp.where(value > state[0], index, state[1])

        start = jnp.full(gradient.shape, -np.inf, np.float32), jnp.zeros(gradient.shape, np.int32)
        _, max_indices = jax.lax.fori_loop(0, self.samples, update_argmax, start)

        def step(index: Any, total: Array) -> Array:
            share = gradient / self.samples if self.averages else jnp.where(max_indices == index, gradient, 0)
            return total + jax.vjp(lambda data: self.sample(data, index), image)[1](share)[0]

        return jax.lax.fori_loop(0, self.samples, step, total)


def _pool(kind: str, params: s.Roi, image: Array, rows: Array) -> Array:
    return jax.lax.map(lambda row: _Region(kind, params, image.shape, row).pool(image), rows)


_compiled_pool = jax.jit(_pool, static_argnums=(0, 1))


def _pool_in_chunks(kind: str, params: s.Roi, image: Array, rows: np.ndarray) -> np.ndarray:
    padded, image = np.pad(rows, [(0, -len(rows) % _CHUNK_SIZE), (0, 0)]), jax.device_put(image)
    chunks = [_compiled_pool(kind, params, image, chunk) for chunk in padded.reshape(-1, _CHUNK_SIZE, 5)]
    return np.concatenate(chunks)[: len(rows)]


def _gradient(kind: str, params: s.Roi, image: Array, rows: Array, gradients: Array) -> Array:
    def add(total: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
        return _Region(kind, params, image.shape, pair[0]).add_gradient(image, pair[1], total), None

    return jax.lax.scan(add, jnp.zeros_like(image), (rows, gradients))[0]


@op("ROIAlign", "ROIPooling", params=s.Roi, folds=False)
def pool_regions(call: Call[s.Roi], x: Tensor, regions: Tensor, *operands: Tensor) -> Tensor:
    """Further inputs are each region's image, if its row lacks it, then the result's gradient, if flagged."""
    params, kind, count = call.params, call.node.op, regions.shape[0]
    images = operands[:-1] if params.output_gradient else operands
    bins, columns = (params.pooled_height, params.pooled_width), 4 if images else 5
    if x.ndim != 4 or min(bins) < 1 or regions.size != count * columns:
        raise GraphError(
            f"expected an image, bins and {columns} values per region, got {x}, {bins}, {regions}"
        )
    image, rows = x.channels_last.astype(np.float32), regions.dense.reshape(count, columns)
    shape = (count, *bins, image.shape[-1])
    call.check_size(shape)
    call.options.limits.check("loop_iterations", max(params.sampling_ratio, 0) ** 2, "its sampling ratio")
    if images:
        rows = call.xp.concatenate([images[0].dense.reshape(count, 1), rows], 1)
    rows = rows.astype(np.float32)
    if params.output_gradient:
        result = _gradient(kind, params, jnp.asarray(image), rows, operands[-1].channels_last)
    elif count == 0:
        result = call.xp.zeros(shape, np.float32)
    else:
        result = (_pool_in_chunks if call.interpreter.on_host else _pool)(kind, params, image, rows)
    return x.from_channels_last(result)

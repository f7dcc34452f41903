"""Max and average pooling."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.formulas import divide, get_min_value
from mnnjax.lowering.algorithms.fusion import call_without_inlining, insert_fusion_barrier
from mnnjax.lowering.algorithms.reductions import reduce_mean
from mnnjax.lowering.algorithms.windows import Window, check_window_sizes
from mnnjax.lowering.integers import ceil_div
from mnnjax.lowering.interpreter import Array, Call, Tensor, at_least, batch_rules, namespace, op
from mnnjax.lowering.interpreter.sizes import is_provably_at_least, is_symbolic
from mnnjax.lowering.ops.convolution import as_image, from_image

_FUSED_TAPS = 16  # a larger window is reduced one axis at a time
_UNROLLED_TAPS = 32


def make_pooling_window(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int],
    mode: s.PadMode,
    ceil: bool = False,
) -> Window:
    """Return a pool's geometry. `pads` lists the leading amounts, then the trailing ones."""
    ones = (1,) * len(sizes)
    check_window_sizes(kernel, strides, ones)
    padding_low, outputs = [], []
    for axis, (size, k, stride) in enumerate(zip(sizes, kernel, strides, strict=True)):
        padded = size + pads[axis] + pads[len(sizes) + axis]
        if mode == s.PadMode.SAME:
            outputs.append(ceil_div(padded, stride))
            padding_low.append(jax.core.max_dim((outputs[-1] - 1) * stride + k - size, 0) // 2)
        else:
            slack = padded - k if at_least(padded, k) else 0
            rounds_up = ceil and mode == s.PadMode.CAFFE
            outputs.append((ceil_div(slack, stride) if rounds_up else slack // stride) + 1)
            padding_low.append(pads[axis] if mode == s.PadMode.CAFFE else 0)
    return Window(tuple(kernel), tuple(strides), ones, tuple(padding_low), tuple(outputs))


def _reduce_windows(call: Call, x: Array, window: Window, maximum: bool) -> Array:
    """Return the maximum or the sum of each window, without its padding."""
    if x.dtype in (np.float32, np.int8) and len(window.kernel) == 2 and (kernels := call.get_kernels(x)):
        return kernels.pool(x.astype(np.float32), window, "max" if maximum else "sum").astype(x.dtype)
    overlaps = any(size > stride for size, stride in zip(window.kernel, window.strides, strict=True))
    if overlaps and not window.pads(x):
        x = insert_fusion_barrier(call, x)
    xp, padded = namespace(x), window.padded(x, get_min_value(x.dtype) if maximum else 0)
    combine = xp.maximum if maximum else xp.add
    if math.prod(window.kernel) <= _FUSED_TAPS:
        return reduce(combine, window.taps(padded))

    def along(axis: int, x: Array) -> Array:
        kernel, stride = window.kernel[axis], window.strides[axis]
        if kernel <= _UNROLLED_TAPS:
            return reduce(combine, (window.shifted(x, axis, index) for index in range(kernel)))
        span, steps = ([size if a == axis + 1 else 1 for a in range(x.ndim)] for size in (kernel, stride))
        if xp is np:
            views = np.lib.stride_tricks.sliding_window_view(x, kernel, axis + 1)
            return combine.reduce(views[tuple(slice(None, None, step) for step in steps)], -1)
        start, reducer = (get_min_value(x.dtype), jax.lax.max) if maximum else (0, jax.lax.add)
        return jax.lax.reduce_window(x, x.dtype.type(start), reducer, span, steps, "VALID")

    for axis in range(len(window.kernel)):
        padded = call_without_inlining(partial(along, axis), padded)
    return padded


def max_pool(call: Call, x: Array, window: Window) -> Array:
    """A window that lies wholly in the padding takes the edge's value, as in MNN."""
    amounts = window.padding(x.shape[1:-1])
    if all(
        call.assume_at_most(pad, k - 1) if call.interpreter.kernels else is_provably_at_least(k - 1, pad)
        for pair, k in zip(amounts, window.kernel, strict=True)
        for pad in pair
    ):
        return _reduce_windows(call, x, window, maximum=True)
    for axis, (low, high) in enumerate(amounts, 1):
        size, xp = x.shape[axis], jax.numpy if is_symbolic(x.shape[axis], low, high) else np
        indices = xp.clip(xp.arange(low + size + high, dtype=np.int32) - low, 0, size - 1)
        x = namespace(x, indices).take(x, indices, axis, mode="clip")
    return _reduce_windows(call, x, window.without_padding(), maximum=True)


def sum_windows(call: Call, x: Array, window: Window) -> Array:
    return _reduce_windows(call, x, window, maximum=False)


def count_window_elements(
    window: Window, sizes: Sequence[int], counted_pads: Sequence[int] | None = None
) -> Array:
    """Return how many elements of the input, and of `counted_pads`, each window holds; at least 1."""
    xp: Any = np if all(isinstance(size, int) for size in sizes) else jax.numpy
    pads, counts = counted_pads or (0,) * 2 * len(sizes), xp.ones((), np.int32)
    for axis, size in enumerate(sizes):
        starts = window.get_starts(axis, xp)
        ends = xp.minimum(starts + window.kernel[axis], size + pads[len(sizes) + axis])
        counts = counts[..., None] * xp.maximum(ends - xp.maximum(starts, -pads[axis]), 1)
    return counts[..., None]


def _pool(call: Call, x: Array, window: Window, counted_pads: Sequence[int] | None) -> Array:
    call.flops = x.shape[0] * math.prod(window.outputs) * x.shape[-1] * math.prod(window.kernel)
    if call.params.type == s.PoolType.MAX:
        return max_pool(call, x, window)
    counts = count_window_elements(window, x.shape[1:-1], counted_pads)
    return divide(sum_windows(call, x, window), counts.astype(np.float32))


def _pool_globally(call: Call, x: Tensor) -> Tensor:
    call.flops = x.size
    spatial = tuple(map(x.get_physical_axis, x.spatial_axes))
    if call.params.type == s.PoolType.MAX:
        return x.like(call.xp.max(x.data, spatial, keepdims=True))
    return x.like(reduce_mean(call, x.data, spatial))


def _find_max_indices(image: Array, window: Window, maxima: Array) -> Array:
    """Return where each maximum first occurs, as `row * width + column`."""
    xp, (height, width) = namespace(image), image.shape[1:3]
    positions = window.padded(xp.arange(height * width, dtype=np.int32).reshape(1, height, width, 1), -1)
    found = xp.zeros(maxima.shape, np.int32)
    taps = list(zip(window.taps(window.padded(image)), window.taps(positions), strict=True))
    for values, at in reversed(taps):
        found = xp.where((values == maxima) & (at >= 0), at, found)
    return found


def _drop_padding_windows(window: Window, sizes: Sequence[int]) -> Window:
    """Drop each last window that starts past the input. Ceil mode keeps it in MNN only."""
    axes = zip(window.outputs, sizes, window.padding_low, window.strides, strict=True)
    outputs = (jax.core.min_dim(count, ceil_div(size + pad, stride)) for count, size, pad, stride in axes)
    return replace(window, outputs=tuple(outputs))


@op("Pooling", params=s.Pool, batch_rule=batch_rules.first_axis)
def pooling(call: Call[s.Pool], x: Tensor) -> Tensor | list[Tensor]:
    params, returns_indices = call.params, len(call.node.outputs) > 1
    if params.is_global and not returns_indices:
        return _pool_globally(call, x)
    image = as_image(x)
    sizes = image.shape[1:3]
    if params.is_global:
        params = replace(params, kernel_y=sizes[0], kernel_x=sizes[1], stride_y=1, stride_x=1, pads=(0,) * 4)
    pads = (params.pad_y, params.pad_x) * 2 if params.pads is None else params.pads
    if len(pads) != 4:
        pads = (pads[0], 0, pads[1], 0) if len(pads) == 2 else (0, 0, 0, 0)
    kernel = params.kernel_y, params.kernel_x
    strides = params.stride_y or 1, params.stride_x or 1  # the ONNX importer stores an omitted stride as 0
    window = make_pooling_window(sizes, kernel, strides, pads, params.pad_mode, params.ceil)
    source, rounds_up = call.source, params.ceil and params.pad_mode == s.PadMode.CAFFE
    if rounds_up and source and (source != s.Source.CAFFE or any(pads)):  # Caffe clips only padded layers
        window = _drop_padding_windows(window, sizes)
    if params.count == s.PoolCount.DEFAULT:
        counts_padding = params.pad_mode == s.PadMode.CAFFE and params.pads is None
    else:
        counts_padding = params.count == s.PoolCount.INCLUDE_PADDING
    if params.pad_mode != s.PadMode.CAFFE:
        pads = (*window.padding_low, *(jax.core.max_dim(after, 0) for _, after in window.padding(sizes)))
    result = _pool(call, image, window, pads if counts_padding else None)
    if returns_indices:
        return [from_image(x, result), from_image(x, _find_max_indices(image, window, result))]
    return from_image(x, result)


@op("Pooling3D", params=s.Pool3D, batch_rule=batch_rules.first_axis)
def pooling_3d(call: Call[s.Pool3D], x: Tensor) -> Tensor:
    params = call.params
    if params.is_global:
        return _pool_globally(call, x)
    volume = x.channels_last
    sizes, caffe = volume.shape[1:-1], params.pad_mode == s.PadMode.CAFFE
    if len(params.kernels or ()) != len(sizes):
        raise GraphError(f"expected a kernel of {len(sizes)} sizes for {x}, got {params.kernels}")
    pads = params.pads if caffe and params.pads else (0,) * len(sizes)
    pads = pads if len(pads) == 2 * len(sizes) else pads[: len(sizes)] * 2
    strides = params.strides or (1,) * len(sizes)
    window = make_pooling_window(sizes, params.kernels or (), strides, pads, params.pad_mode)
    # MNN's mean excludes the padding of the depth axis.
    counted = (0, *pads[1:3], 0, *pads[4:]) if len(sizes) == 3 else pads
    return x.from_channels_last(_pool(call, volume, window, counted if caffe else None))

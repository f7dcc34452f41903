"""Ops on the patches of a sliding window: Im2Col and its inverse, morphology, and two gradients."""

import math
from dataclasses import replace
from functools import reduce

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.lowering.algorithms.indexing.overlap import overlap_add
from mnnjax.lowering.algorithms.indexing.sampling import take_rows
from mnnjax.lowering.algorithms.matmul import matmul
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.interpreter import Array, Call, Tensor, as_float, batch_rules, op
from mnnjax.lowering.ops.convolution import as_image, from_image, make_window_2d, move_taps_first
from mnnjax.lowering.ops.pooling import make_pooling_window


def _extract_patches(call: Call, image: Array, window: Window, fill: float = 0) -> Array:
    """[N, rows, columns, kernel height, kernel width, C]."""
    xp, (batch, *sizes, channels) = call.xp, image.shape
    call.check_size((batch, *window.outputs, *window.kernel, channels), what="its patches")
    inside = []
    for axis in (1, 0):
        starts = window.get_starts(axis, xp)
        indices = starts[:, None] + xp.arange(window.kernel[axis], dtype=np.int32) * window.dilations[axis]
        image = take_rows(image, xp.clip(indices, 0, sizes[axis] - 1), axis + 1)
        inside.append((indices >= 0) & (indices < sizes[axis]))
    valid = inside[1][:, :, None, None, None] & inside[0][:, :, None]
    return xp.where(valid, image, image.dtype.type(fill)).transpose(0, 1, 3, 2, 4, 5)


@op("Im2Col", params=s.Convolution2D, arithmetic=False)
def image_to_columns(call: Call[s.Convolution2D], x: Tensor) -> Array:
    """[C * taps, N * positions]."""
    image = as_image(x)
    patches = _extract_patches(call, image, make_window_2d(call.params.common, image.shape[1:3]))
    row_count, column_count = math.prod(patches.shape[3:]), math.prod(patches.shape[:3])
    return patches.transpose(5, 3, 4, 0, 1, 2).reshape(row_count, column_count)


@op("Col2Im", params=s.Convolution2D)
def columns_to_image(call: Call[s.Convolution2D], x: Tensor, size: Tensor) -> Tensor:
    """From [N, C * taps, positions], where N may be left out."""
    sizes = tuple(size.ints())
    if len(sizes) != 2 or x.ndim not in (2, 3):
        raise GraphError(f"expected an input of rank 2 or 3 and two image sizes, got {x} and {list(sizes)}")
    window = make_window_2d(call.params.common, sizes)
    batch, channels = x.shape[0] if x.ndim == 3 else 1, x.shape[-2] // math.prod(window.kernel)
    patches = x.reshaped((batch, channels, *window.kernel, *window.outputs))
    columns = patches.get_data_in_order((0, 4, 5, 2, 3, 1))
    call.flops = x.size
    return Tensor(overlap_add(call, columns, replace(window, outputs=sizes)), s.Layout.NCHW, (0, 2, 3, 1))


@op("Dilation2D", params=s.Convolution2D, batch_rule=batch_rules.first_axis)
def dilation(call: Call[s.Convolution2D], x: Tensor) -> Tensor:
    """Greyscale dilation: the maximum of each window plus the weights."""
    image = as_image(x)
    rows = call.prepare_weight(call.get_lazy_weight("weight"), move_taps_first, np.dtype(np.float32))
    window = make_window_2d(call.params.common, image.shape[1:3])
    if rows.shape != (math.prod(window.kernel), image.shape[-1]):
        raise GraphError(f"expected {rows.shape[1]} input channels, got {image.shape[-1]} in input {x}")
    call.check_size((image.shape[0], *window.outputs, image.shape[-1]))
    taps = window.taps(window.padded(image, -np.inf))
    result = reduce(call.xp.maximum, (tap + rows[i] for i, tap in enumerate(taps)))
    call.flops = 2 * result.size * math.prod(window.kernel)
    return from_image(x, result)


@op("Conv2DBackPropFilter", params=s.Convolution2D)
def filter_gradient(call: Call[s.Convolution2D], x: Tensor, gradient: Tensor) -> Tensor:
    image, output_gradient, groups = as_image(x), as_image(gradient), max(call.params.common.group, 1)
    window = make_window_2d(call.params.common, image.shape[1:3])
    if output_gradient.shape[:3] != (image.shape[0], *window.outputs):
        raise GraphError(f"expected a gradient of {list(window.outputs)} pixels for {x}, got {gradient}")
    rows, taps = math.prod(output_gradient.shape[:3]), math.prod(window.kernel)
    inputs = image.shape[-1] // groups
    patches = _extract_patches(call, image, window).reshape(rows, taps, groups, inputs).transpose(2, 0, 3, 1)
    by_group = output_gradient.reshape(rows, groups, output_gradient.shape[-1] // groups).transpose(1, 2, 0)
    product = matmul(call, by_group, patches.reshape(groups, rows, inputs * taps))
    call.flops = 2 * rows * product.size
    return Tensor(product.reshape(output_gradient.shape[-1], inputs, *window.kernel), s.Layout.NCHW)


@op("PoolGrad", params=s.Pool)
def pool_gradient(call: Call[s.Pool], x: Tensor, pooled: Tensor, gradient: Tensor) -> Tensor:
    """As in MNN, tied maxima each get the whole gradient, and an average counts its padding."""
    params, image, output_gradient = call.params, as_image(x), as_image(gradient)[:, :, :, None, None]
    sizes = image.shape[1:3]
    if params.is_global:
        window = make_pooling_window(sizes, sizes, (1, 1), (0, 0, 0, 0), s.PadMode.VALID)
    else:
        kernel, strides = (params.kernel_y, params.kernel_x), (params.stride_y, params.stride_x)
        pads = params.pads if params.pads and len(params.pads) == 4 else (params.pad_y, params.pad_x) * 2
        window = make_pooling_window(sizes, kernel, strides, pads, params.pad_mode)
    window = replace(window, outputs=output_gradient.shape[1:3])
    patches = _extract_patches(call, image, window)
    if params.type == s.PoolType.MAX:
        columns = call.xp.where(patches >= as_image(pooled)[:, :, :, None, None], output_gradient, 0)
    else:
        columns = call.xp.broadcast_to(output_gradient / as_float(math.prod(window.kernel)), patches.shape)
    call.flops = columns.size
    return from_image(x, overlap_add(call, columns, replace(window, outputs=sizes)))

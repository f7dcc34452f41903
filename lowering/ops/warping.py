"""Ops that sample an image at positions given at run time."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.formulas import clip, divide
from mnnjax.lowering.algorithms.indexing import sampling
from mnnjax.lowering.interpreter import Array, Call, Tensor, as_float, batch_rules, namespace, op

_TAPS = {s.Sampling.BILINEAR: sampling.linear_taps, s.Sampling.NEAREST: sampling.nearest_taps}


def _pixel_positions(params: s.GridSample, coordinates: Array, size: int) -> Array:
    if params.border == s.Border.REFLECTION:
        coordinates = 1 - abs((coordinates + 1) % 4 - 2)
    positions = coordinates * (as_float(size - params.align_corners) / 2) + as_float(size - 1) / 2
    if params.border == s.Border.ZEROS:
        return positions
    return namespace(positions).minimum(clip(positions, 0), as_float(size - 1))


def _sample_grid(call: Call[s.GridSample], image: Array, grid: Array) -> Array:
    params, rank = call.params, image.ndim - 2
    if grid.ndim != image.ndim or grid.shape[-1] != rank or grid.shape[0] != image.shape[0]:
        raise GraphError(
            f"expected a grid [{image.shape[0]}, ..., {rank}] of rank {rank + 2}, got {grid.shape}"
        )
    positions = [
        _pixel_positions(params, grid[..., rank - 1 - axis], size)
        for axis, size in enumerate(image.shape[1:-1])
    ]
    zeros_outside = params.border == s.Border.ZEROS
    is_bilinear = params.mode == s.Sampling.BILINEAR and rank == 2 and grid.dtype == np.float32
    if is_bilinear and not params.backward and (kernels := call.get_kernels(image, grid)):
        return kernels.sample_bilinearly(image, positions[0], positions[1], zeros_outside)
    compute_taps = _TAPS[params.mode]
    if params.mode == s.Sampling.NEAREST and call.source in (s.Source.ONNX, s.Source.TORCH):
        compute_taps = sampling.nearest_even_taps
    taps = list(map(compute_taps, positions))
    batch = namespace(image, grid).arange(grid.shape[0], dtype=np.int32)
    batch = batch.reshape(grid.shape[0], *[1] * rank)
    return sampling.interpolate(image, batch, taps, zeros_outside=zeros_outside)


@op("GridSample", params=s.GridSample, batch_rule=batch_rules.first_axis)
def grid_sample(
    call: Call[s.GridSample], x: Tensor, grid: Tensor, image_shape: Tensor | None = None
) -> Tensor:
    """With `backward`, `x` is the gradient of the samples, and the result is that of the image."""
    params, data = call.params, x.channels_last.astype(np.float32)
    if params.border == s.Border.CUBE:
        raise UnsupportedError("cube maps belong to MNN's render ops")
    if not params.backward:
        result = _sample_grid(call, data, grid.dense)
    elif image_shape is None:
        raise GraphError("expected the image's shape as a third input with backward=True, got 2 inputs")
    else:
        shape = image_shape.ints()
        shape.append(shape.pop(x.channel_axis))
        call.check_size(shape)
        _, transposed = jax.vjp(partial(_sample_grid, call, grid=grid.dense), jnp.zeros(shape, np.float32))
        (result,) = transposed(data)
    call.flops = result.size * (2 ** (x.ndim - 2) if params.mode == s.Sampling.BILINEAR else 1)
    return x.from_channels_last(result)


def _crop_positions(low: Array, high: Array, size: int, count: int) -> Array:
    """[boxes, count]."""
    last = as_float(size - 1)
    if count == 1:
        return (low + high) / 2 * last
    step = divide((high - low) * last, as_float(count - 1))
    return low * last + namespace(low).arange(count, dtype=np.float32) * step


@op("CropAndResize", params=s.CropAndResize, folds=False)
def crop_and_resize(
    call: Call[s.CropAndResize], x: Tensor, boxes: Tensor, images: Tensor, size: Tensor
) -> Array:
    """As in MNN, the image and the crops are [N, H, W, C] whatever their layout."""
    xp, counts = call.xp, size.ints()
    if x.ndim != 4 or len(counts) != 2 or boxes.shape != (images.size, 4):
        raise GraphError(
            f"expected an image, [{images.size}, 4] boxes and 2 sizes, got {x}, {boxes}, {counts}"
        )
    call.check_size((images.size, *counts, x.shape[3]))
    (total, height, width, _), corners = x.shape, xp.asarray(boxes.dense)
    rows = _crop_positions(corners[:, 0:1], corners[:, 2:3], height, counts[0])[:, :, None]
    columns = _crop_positions(corners[:, 1:2], corners[:, 3:4], width, counts[1])[:, None, :]
    batch, taps = images.dense.reshape(images.size, 1, 1), _TAPS[call.params.method]
    exists = (batch >= 0) & (batch < total)
    crops = sampling.interpolate(x.dense, xp.where(exists, batch, 0), [taps(rows), taps(columns)])
    outside = (rows < 0) | (rows > as_float(height - 1)) | (columns < 0) | (columns > as_float(width - 1))
    crops = xp.where(outside[..., None], call.params.extrapolation_value, crops)
    return xp.where(exists[..., None], crops, 0)

"""Resizing, one axis at a time."""

import math
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError, UnsupportedError
from mnnjax.lowering.algorithms.formulas import round_half_away
from mnnjax.lowering.algorithms.fusion import call_without_inlining
from mnnjax.lowering.algorithms.indexing.sampling import clamp_indices, cubic_taps, linear_taps, take_rows
from mnnjax.lowering.interpreter import Array, Call, Tensor, as_float, batch_rules, is_symbolic, namespace, op
from mnnjax.lowering.interpreter.sizes import is_provably_at_least, scaled_size

if TYPE_CHECKING:
    from mnnjax.lowering.kernels.primitives import KernelBinder

FLOOR, LINEAR, CUBIC, ROUND = 1, 2, 3, 4  # values of `resize_type`
_VECTOR = 16  # with rows this long, redoing an earlier pass costs less than storing it
_POSITION_ERROR = 2**-22  # bounds the relative rounding error of a float32 position

type Taps = list[tuple[Array, Array | None]]  # the indices that each result reads, with their weights


@dataclass(frozen=True)
class SamplingGrid:
    """Along one axis, result `i` of `count` is sampled at `i * step + offset`, in float32 as in MNN."""

    count: int
    step: Any
    offset: Any = 0.0

    def positions(self) -> Array:
        xp: Any = jnp if is_symbolic(self.count) else namespace(self.step)
        return xp.arange(self.count, dtype=np.float32) * self.step + self.offset

    def copies(self, size: int) -> bool:
        return not is_symbolic(size) and self.count == size and self.step == 1 and self.offset == 0


def _get_resizable_axes(x: Tensor) -> list[int]:
    if not 3 <= x.ndim <= 5:
        raise GraphError(f"expected rank 3 to 5, or a size or scale for each axis, got {x}")
    return x.spatial_axes


def _per_spatial_axis(x: Tensor, depth: Any, height: Any, width: Any) -> dict[int, Any]:
    axes = _get_resizable_axes(x)
    return dict(zip(axes, (depth, height, width) if len(axes) == 3 else (height, width), strict=False))


@np.errstate(over="ignore")
def _scale_size(size: int, scale: float) -> int:
    """Files depend on the product being truncated in float32."""
    return scaled_size(size, scale) if is_symbolic(size) else int(np.float32(size) * np.float32(scale))


def _get_target_sizes(
    call: Call[s.Interp], x: Tensor, target: Tensor | None
) -> tuple[dict[int, int], dict[int, float]]:
    """The new size of each axis, and the scales if they, and not the sizes, determine the step."""
    params = call.params
    if target is None:
        sizes = _per_spatial_axis(x, params.output_depth, params.output_height, params.output_width)
        if all(sizes.values()):
            return sizes, {}
        scales = _per_spatial_axis(x, params.depth_scale, params.height_scale, params.width_scale)
        sizes = {axis: _scale_size(x.shape[axis], scale) for axis, scale in scales.items()}
        return sizes, scales if call.source in (s.Source.ONNX, s.Source.TORCH) else {}
    if target.size == x.ndim and target.dtype.kind == "f":
        scales = dict(enumerate(target.require_constant().ravel()))
        return {axis: _scale_size(x.shape[axis], scale) for axis, scale in scales.items()}, scales
    if target.size == x.ndim:
        return dict(enumerate(target.ints())), {}
    if target.size != 2 or x.ndim > 4:
        raise GraphError(f"expected a value per axis of {x}, or a height and a width, got {target}")
    return _per_spatial_axis(x, None, *target.ints()), {}


def _get_coordinate_mode(call: Call[s.Interp]) -> s.Coordinates:
    params, source = call.params, call.source
    if params.coordinates == s.Coordinates.TENSORFLOW_CROP_AND_RESIZE:
        raise UnsupportedError("the file lacks the region that crop-and-resize coordinates need")
    has_half_pixels = params.half_pixel_centers or params.coordinates == s.Coordinates.HALF_PIXELS
    if call.is_from_tensorflow and params.resize_type == FLOOR and has_half_pixels:
        return s.Coordinates.TENSORFLOW_HALF_PIXELS
    if params.coordinates != s.Coordinates.NOT_SET:
        return params.coordinates
    if source == s.Source.TORCH and params.resize_type != FLOOR and not params.align_corners:
        return s.Coordinates.HALF_PIXELS
    if params.half_pixel_centers and params.resize_type != FLOOR:
        return s.Coordinates.HALF_PIXELS
    return s.Coordinates.ALIGN_CORNERS if params.align_corners else s.Coordinates.ASYMMETRIC


def _make_grid(coordinates: s.Coordinates, size: int, count: int, scale: float | None = None) -> SamplingGrid:
    if coordinates == s.Coordinates.ALIGN_CORNERS:
        return SamplingGrid(count, as_float(size - 1) / as_float(jax.core.max_dim(count - 1, 1)))
    step = as_float(size) / as_float(count) if scale is None else 1 / np.float32(scale)
    if coordinates == s.Coordinates.TENSORFLOW_HALF_PIXELS:
        return SamplingGrid(count, step, step / 2)
    if coordinates == s.Coordinates.PYTORCH_HALF_PIXELS:
        return SamplingGrid(count, step, (step / 2 - 0.5) * (as_float(count) > 1))
    return SamplingGrid(count, step, step / 2 - 0.5 if coordinates == s.Coordinates.HALF_PIXELS else 0.0)


def _read_static_grids(call: Call[s.Interp], x: Tensor) -> dict[int, SamplingGrid]:
    """A static model stores the steps and offsets themselves, and the result's shape apart from the op."""
    params, described = call.params, call.graph.described.get(call.node.outputs[0])
    shape = described.blob.dims if described and described.blob else None
    if not shape or len(shape) != x.ndim:
        raise GraphError("the static model doesn't store the shape of its result")
    steps = _per_spatial_axis(x, params.depth_scale, params.height_scale, params.width_scale)
    offsets = _per_spatial_axis(x, params.depth_offset, params.height_offset, params.width_offset)
    return {axis: SamplingGrid(shape[axis], np.float32(step), offsets[axis]) for axis, step in steps.items()}


def _compute_taps(positions: Array, size: int, mode: int, cubic_coefficient: float) -> Taps:
    xp = namespace(positions)
    floor = xp.floor(positions)
    if mode == ROUND:  # ties round down
        floor += positions - floor > 0.5 + _POSITION_ERROR * (abs(positions) + 1)
    exact = positions == floor
    if mode in (FLOOR, ROUND) or size == 1 or (xp is np and exact.all()):
        return [(clamp_indices(floor, size), None)]
    taps = linear_taps(positions) if mode == LINEAR else cubic_taps(positions, cubic_coefficient)
    # A zero weight would let in a neighbor's NaN, so at a whole position the taps share one element.
    return [
        (clamp_indices(xp.where(exact, floor, at), size), xp.where(exact, 1 / len(taps), weight))
        for at, weight in taps
    ]


def _count_repeats(indices: Array, size: int) -> int:
    """Return how often `indices` repeat each element of an axis, or 0 if they are of another form."""
    if not isinstance(indices, np.ndarray) or is_symbolic(size) or len(indices) % size:
        return 0
    repeat_count = len(indices) // size
    return repeat_count if np.array_equal(indices, np.arange(len(indices)) // repeat_count) else 0


def _gather_along(data: Array, axis: int, indices: Array) -> Array:
    size = data.shape[axis]
    if repeat_count := _count_repeats(indices, size):
        return data if repeat_count == 1 else namespace(data).repeat(data, repeat_count, axis)
    # One gather of whole rows keeps the result in row-major order, which a gather along `axis` would not.
    leading, trailing = data.shape[:axis], data.shape[axis + 1 :]
    starts = namespace(data).arange(math.prod(leading), dtype=np.int32).reshape(*leading, 1) * size
    return take_rows(data.reshape(math.prod(leading) * size, *trailing), starts + indices)


def _resample_axis(data: Array, axis: int, taps: Taps) -> Array:
    trailing = (1,) * (data.ndim - axis - 1)
    terms = []
    for indices, weight in taps:
        picked = _gather_along(data, axis, indices)
        terms.append(picked if weight is None else picked * weight.reshape(weight.size, *trailing))
    return reduce(add, terms)


def _resample_with_kernels(
    kernels: KernelBinder, x: Tensor, taps: dict[int, Taps], order: tuple[int, ...]
) -> Array:
    """Resample the axes in the order of `taps`. The last pass runs in the result's physical `order`."""
    for pass_number, (axis, axis_taps) in enumerate(taps.items(), 1):
        indices, weights = zip(*axis_taps, strict=True)
        pass_order = order if pass_number == len(taps) else x.order
        if len(indices) == 1 and _count_repeats(indices[0], x.shape[axis]):
            data = _gather_along(x.get_data_in_order(pass_order), pass_order.index(axis), indices[0])
        else:
            # The kernel's vectors lie along the last axis, so that must be another one, and longer than 1.
            inner = [each for each in pass_order if each != axis and x.shape[each] != 1][-1:]
            pass_order = (*(each for each in pass_order if each not in inner), *inner)
            data = x.get_data_in_order(pass_order)
            data = kernels.resample(
                data, indices, weights if len(indices) > 1 else (), pass_order.index(axis)
            )
        x = Tensor(data, x.layout, pass_order)
    return x.get_data_in_order(order)


def _check_counts(call: Call, x: Tensor, counts: dict[int, int]) -> None:
    shape = [counts.get(axis, size) for axis, size in enumerate(x.shape)]
    changes = ((old, new) for old, new in zip(x.shape, shape, strict=True) if old != new)
    if any(old == 0 or (not is_symbolic(new) and new <= 0) for old, new in changes):
        raise GraphError(f"{x} can't be resized to {shape}")
    call.check_size(shape)
    for count in counts.values():
        call.check_size((count, 16), what="its table of positions")


def _find_output_order(call: Call, x: Tensor) -> tuple[int, ...] | None:
    """The order in which the result leaves the model, if it does: reordering is cheaper before it grows."""
    name, graph, logical = call.node.outputs[0], call.graph, tuple(range(x.ndim))
    if name in graph.outputs:
        return logical
    for node in graph.nodes:
        if node.op == "ConvertTensor" and name in node.inputs and set(node.outputs) <= set(graph.outputs):
            to_nhwc = getattr(node.params, "target", None) == s.Layout.NHWC
            return logical if x.layout != s.Layout.NHWC and not to_nhwc else None
    return None


def _resize(call: Call, x: Tensor, grids: dict[int, SamplingGrid], mode: int) -> Tensor:
    if mode not in (FLOOR, LINEAR, CUBIC, ROUND):
        raise UnsupportedError(f"expected resize_type from 1 to 4, got {mode}")
    shape = [grids[axis].count if axis in grids else x.shape[axis] for axis in x.order]
    call.flops = math.prod(shape) * ({LINEAR: 1, CUBIC: 4}.get(mode, 0) << max(x.ndim - 2, 0) or 1)
    if call.interpreter.shapes_only and call.xp is jnp:
        return x.like(jnp.zeros(shape, x.dtype))
    if 0 in shape:
        return x.like(call.xp.zeros(shape, x.dtype))
    grids = {axis: grid for axis, grid in grids.items() if not grid.copies(x.shape[axis])}
    grows = not is_symbolic(x.size, *shape) and math.prod(shape) > x.size
    order = (_find_output_order(call, x) if grows else None) or x.order
    coefficient = call.params.cubic_coefficient if mode == CUBIC else 0
    # Inner axes go first, so that the last and largest pass combines whole rows.
    axes = [axis for axis in reversed(order) if axis in grids]
    taps = {axis: _compute_taps(grids[axis].positions(), x.shape[axis], mode, coefficient) for axis in axes}
    if x.dtype == np.float32 and (kernels := call.get_kernels(x)):
        if not is_symbolic(x.size, *shape) and not grows:
            taps = dict(reversed(taps.items()))
        return Tensor(_resample_with_kernels(kernels, x, taps, order), x.layout, order)
    data = x.get_data_in_order(order).astype(x.dtype if mode in (FLOOR, ROUND) else np.float32)
    passes = [partial(_resample_axis, axis=order.index(axis), taps=taps[axis]) for axis in axes]
    is_vectorized = order[-1] not in grids and is_provably_at_least(data.shape[-1], _VECTOR) and mode != CUBIC
    for resample in passes:
        kept = grows and not is_vectorized and resample is not passes[-1]
        data = call_without_inlining(resample, data) if kept else resample(data)
    if data.dtype != x.dtype:
        data = call.xp.clip(round_half_away(data), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return Tensor(data.astype(x.dtype), x.layout, order)


@op("Interp", "Interp3D", params=s.Interp, batch_rule=batch_rules.resize)
def interp(call: Call[s.Interp], x: Tensor, target: Tensor | None = None) -> Tensor:
    params = call.params
    if call.interpreter.graph.static:
        grids = _read_static_grids(call, x)
        _check_counts(call, x, {axis: grid.count for axis, grid in grids.items()})
        return _resize(call, x, grids, params.resize_type)
    if any(offsets := (params.depth_offset, params.height_offset, params.width_offset)):
        raise UnsupportedError(f"expected coordinate offsets only in a static model, got {offsets}")
    counts, scales = _get_target_sizes(call, x, target)
    _check_counts(call, x, counts)
    coordinates = _get_coordinate_mode(call)
    grids = {
        axis: _make_grid(coordinates, x.shape[axis], count, scales.get(axis))
        for axis, count in counts.items()
        if count != x.shape[axis] or (x.ndim > 2 and axis in _get_resizable_axes(x) and count != 0)
    }
    is_aligned_nearest = coordinates == s.Coordinates.ALIGN_CORNERS and params.resize_type == FLOOR
    if is_aligned_nearest and call.is_from_tensorflow:  # TensorFlow rounds half up
        grids = {axis: replace(grid, offset=0.5) for axis, grid in grids.items()}
    return _resize(call, x, grids, params.resize_type)


@op("Resize", params=s.Resize, batch_rule=batch_rules.first_axis)
def resize(call: Call[s.Resize], x: Tensor) -> Tensor:
    scales = _per_spatial_axis(x, 1, call.params.y_scale, call.params.x_scale)
    counts = {axis: _scale_size(x.shape[axis], scale) for axis, scale in scales.items()}
    _check_counts(call, x, counts)
    grids = {axis: _make_grid(s.Coordinates.ASYMMETRIC, x.shape[axis], n) for axis, n in counts.items()}
    return _resize(call, x, grids, LINEAR)

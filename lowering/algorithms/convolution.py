"""Convolution of channels-last arrays: the reference implementations, and where a kernel replaces them."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import Weight
from mnnjax.lowering.algorithms.bfloat16 import convolve_bfloat16
from mnnjax.lowering.algorithms.depthwise import convolve_differentiably, sum_products
from mnnjax.lowering.algorithms.fusion import call_without_inlining, insert_fusion_barrier
from mnnjax.lowering.algorithms.matmul import get_accumulator_dtype, get_operand_dtype, matmul
from mnnjax.lowering.algorithms.quantized.kernel_convolution import convolve_int8
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.interpreter.call import Call
from mnnjax.lowering.interpreter.sizes import is_symbolic
from mnnjax.lowering.interpreter.tensor import Array, namespace
from mnnjax.lowering.kernels.library.packed_weights import can_pack

_MAX_UNROLLED_TAPS = 128
_MAX_PIXELS_PER_FILTER = 4  # up to this ratio, gathering patches costs less than transposing the weight


def convolve(call: Call, x: Array, weight: Weight | Array, window: Window, fill: int = 0) -> Array:
    """Convolve `x` [N, spatial..., C] with `weight` [out, C / groups, kernel...], without bias.

    Integer operands are accumulated in int32, or in float32 where that is exact. Padding holds `fill`.
    """
    filter_count, group_width, channel_count = weight.shape[0], weight.shape[1], x.shape[-1]
    if (
        not 0 < group_width <= channel_count
        or channel_count % group_width
        or filter_count % (channel_count // group_width)
    ):
        raise GraphError(
            f"its {filter_count} filters take {group_width} channels per group, "
            f"but the input has {channel_count}"
        )
    if weight.shape[2:] != window.kernel or (x.dtype.kind == "f") != (weight.dtype.kind == "f"):
        raise GraphError(
            f"{weight.dtype} weights {list(weight.shape)} don't fit its kernel and its {x.dtype} input"
        )
    shape = (x.shape[0], *window.outputs, filter_count)
    call.flops = 2 * math.prod(shape) * math.prod(weight.shape[1:])
    if call.interpreter.shapes_only and call.xp is jnp:
        return jnp.zeros(shape, get_accumulator_dtype(x.dtype))
    if is_depthwise := group_width == 1 < channel_count:
        x = namespace(x).repeat(x, filter_count // channel_count, -1) if filter_count > channel_count else x
    if (result := _convolve_with_kernel(call, x, weight, window, fill)) is not None:
        return result

    tap_count = math.prod(window.kernel[1:] if is_depthwise else window.kernel)
    is_dense_float = get_operand_dtype(call, x.dtype) == np.float32 and group_width == channel_count
    # JAX can't prove that a symbolic pixel count such as (h - 2) * (w - 2) is positive.
    has_symbolic_pixels = x.dtype.kind == "f" and is_symbolic(*window.outputs)
    is_fast_natively = is_dense_float and tap_count > 1 and not _is_smaller_than_kernel(x, window)
    prefers_native = not is_depthwise and (is_fast_natively or has_symbolic_pixels)
    if call.xp is jnp and is_dense_float and not fill and _has_large_variable_weight(call, x, weight, window):
        call.algorithm, implementation = "native", _convolve_small_image
    elif call.xp is not np and (tap_count > _MAX_UNROLLED_TAPS or prefers_native):
        call.algorithm, implementation = "native", _convolve_natively
    elif is_depthwise:
        call.algorithm, implementation = "depthwise", _sum_shifted_inputs
    else:
        call.algorithm, implementation = "shifted_dot", _multiply_patches
    return implementation(call, x, weight, window, fill).reshape(shape)


def _convolve_with_kernel(
    call: Call, x: Array, weight: Weight | Array, window: Window, fill: int
) -> Array | None:
    """Return None where no kernel applies."""
    if not isinstance(weight, Weight | np.ndarray) or not (kernels := call.get_kernels(x, weight)):
        return None
    weight = weight if isinstance(weight, Weight) else Weight.of(weight)
    if x.dtype == np.float32:
        if fill:
            return None
        if _is_linear_layer(x, weight, window) and can_pack(weight):
            rows = kernels.multiply_packed(x.reshape(x.shape[0], x.shape[-1]), weight, weight.shape[0])
            return rows.reshape(*x.shape[:-1], weight.shape[0])
        rounded = convolve_bfloat16(kernels, x, weight, window) if call.kernels_may_round else None
        return kernels.convolve(x, weight, window) if rounded is None else rounded
    return convolve_int8(kernels, x, weight, window, fill)


def _is_linear_layer(x: Array, weight: Weight, window: Window) -> bool:
    has_one_pixel = all(size == 1 for size in (*x.shape[1:-1], *window.kernel, *window.outputs))
    return has_one_pixel and not any(window.padding_low) and weight.shape[1] == x.shape[-1]


def _to_matrices(weight: Array, group_count: int, dtype: np.dtype) -> Array:
    """Return [group, tap and channel, filter], with channels and filters counted per group."""
    filter_count, group_width = weight.shape[:2]
    grouped = weight.reshape(group_count, filter_count // group_count, group_width, -1).transpose(0, 3, 2, 1)
    return grouped.reshape(group_count, -1, filter_count // group_count).astype(dtype, copy=False)


def _move_taps_first(weight: Array) -> Array:
    return weight.transpose(*range(2, weight.ndim), 1, 0)


def _convolve_natively(call: Call, x: Array, weight: Weight | Array, window: Window, fill: int) -> Array:
    spatial, padding = "DHW"[-len(window.kernel) :], window.padding(x.shape[1:-1])
    # XLA fuses an explicit pad with its producer, and JAX takes no symbolic padding here.
    if fill or not call.interpreter.traced_weights or any(is_symbolic(*pair) for pair in padding):
        x, padding = insert_fusion_barrier(call, window.padded(x, fill)), [(0, 0)] * len(spatial)
    return jax.lax.conv_general_dilated(
        x.astype(weight.dtype),
        call.prepare_weight(weight, _move_taps_first),
        window.strides,
        padding,
        rhs_dilation=window.dilations,
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=x.shape[-1] // weight.shape[1],
        preferred_element_type=get_accumulator_dtype(x.dtype),
    )


def _is_smaller_than_kernel(x: Array, window: Window) -> bool:
    """XLA swaps the operands of such a convolution, which makes it 40 times slower on a CPU."""
    sizes = x.shape[1:-1]
    return not is_symbolic(*sizes) and any(size < k for size, k in zip(sizes, window.kernel, strict=True))


def _has_large_variable_weight(call: Call, x: Array, weight: Weight | Array, window: Window) -> bool:
    """Return whether `weight` is an argument of the JAX function, and large relative to the output."""
    return (
        call.interpreter.traced_weights
        and not is_symbolic(*x.shape)
        and math.prod(window.kernel) <= _MAX_UNROLLED_TAPS
        and x.shape[0] * math.prod(window.outputs) <= _MAX_PIXELS_PER_FILTER * weight.shape[0]
        and isinstance(call.prepare_weight(weight), jax.Array)
    )


def _convolve_small_image(call: Call, x: Array, weight: Weight | Array, window: Window, fill: int) -> Array:
    """On a CPU, order the patches as `weight` is, since XLA's convolution would transpose it in each call."""

    def multiply_patches(x: Array) -> Array:
        padded = call_without_inlining(window.padded, x) if window.pads(x) else x
        patches = jnp.stack(list(window.taps(padded)), -1)
        filters = call.prepare_weight(weight).reshape(weight.shape[0], -1)
        rows = jax.lax.dot_general(patches.reshape(-1, filters.shape[1]), filters, (((1,), (1,)), ((), ())))
        return rows.reshape(*patches.shape[:-2], weight.shape[0])

    if math.prod(window.kernel) == 1:
        return multiply_patches(x)
    return jax.lax.platform_dependent(
        x, cpu=multiply_patches, default=lambda x: _convolve_natively(call, x, weight, window, fill)
    )


def _multiply_patches(call: Call, x: Array, weight: Weight | Array, window: Window, fill: int) -> Array:
    """Multiply each pixel's inputs, gathered one axis at a time, by one matrix per group."""
    group_count, dtype = x.shape[-1] // weight.shape[1], get_operand_dtype(call, weight.dtype)
    patches = window.padded(x, fill).astype(dtype)
    patches = patches.reshape(*patches.shape[:-1], group_count, weight.shape[1])
    for axis, tap_count in reversed(list(enumerate(window.kernel))):
        patches = insert_fusion_barrier(call, patches) if tap_count > 1 else patches
        patches = namespace(patches).concatenate(
            [window.shifted(patches, axis, i) for i in range(tap_count)], -1
        )
    patches = patches.reshape(x.shape[0] * math.prod(window.outputs), *patches.shape[-2:])
    matrices = call.prepare_weight(weight, _to_matrices, group_count, dtype)
    if group_count == 1:
        return matmul(call, patches[:, 0], matrices[0])
    return matmul(call, patches.transpose(1, 0, 2), matrices).transpose(1, 0, 2)


def _sum_shifted_inputs(call: Call, x: Array, weight: Weight | Array, window: Window, fill: int) -> Array:
    """Depthwise convolution, for which XLA's own is 30 times slower on a CPU."""
    padded, factors = (
        insert_fusion_barrier(call, window.padded(x, fill)),
        call.prepare_weight(weight, _to_matrices, 1, get_accumulator_dtype(x.dtype))[0],
    )
    is_unrolled = math.prod(window.kernel) <= _MAX_UNROLLED_TAPS
    if is_unrolled and call.interpreter.traced_weights and call.xp is not np and x.dtype == np.float32:
        return convolve_differentiably(padded, factors, window)
    if is_unrolled or call.xp is np:
        return sum_products(window.taps(padded), factors)
    row_window, height = replace(window, kernel=(1, *window.kernel[1:])), window.get_tap_slice(0, 0).stop
    factors_by_row = jnp.asarray(factors).reshape(window.kernel[0], -1, x.shape[-1])

    def add_row(index: Array, total: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(padded, index * window.dilations[0], height, 1)
        return total + sum_products(row_window.taps(rows), factors_by_row[index])

    zeros = jnp.zeros((x.shape[0], *window.outputs, x.shape[-1]), factors.dtype)
    return jax.lax.fori_loop(0, window.kernel[0], add_row, zeros)

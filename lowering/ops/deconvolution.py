"""Transposed convolution in two and three dimensions."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.errors import GraphError
from mnnjax.frontend.graph import Weight
from mnnjax.frontend.passes.convolution_folding import get_pads
from mnnjax.lowering.algorithms.indexing.overlap import overlap_add
from mnnjax.lowering.algorithms.matmul import get_accumulator_dtype, get_operand_dtype, matmul
from mnnjax.lowering.algorithms.windows import Window
from mnnjax.lowering.integers import compute_dilated_size
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, is_symbolic, op
from mnnjax.lowering.interpreter.sizes import truncated_quotient
from mnnjax.lowering.ops.convolution import add_bias_and_activate, as_image, from_image, move_taps_first


def _make_transposed_window(
    common: s.ConvCommon | s.Conv3DCommon,
    sizes: Sequence[int],
    steps: tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]],
    pads: Sequence[int],
    output_sizes: Sequence[int] | None = None,
) -> Window:
    """`steps` holds the kernel, strides and dilations. `output_sizes` overrides the computed sizes."""
    padding_low, outputs, extra = [], [], common.out_pads or (0,) * len(sizes)
    same = common.pad_mode == s.PadMode.SAME
    for axis, (size, k, stride, dilation) in enumerate(zip(sizes, *steps, strict=True)):
        full = (size - 1) * stride + compute_dilated_size(k, dilation)
        natural = size * stride if same else full - pads[axis] - pads[len(sizes) + axis] + extra[axis]
        outputs.append(output_sizes[axis] if output_sizes else natural)
        surplus = (size - 1) * stride + k - outputs[-1]  # MNN leaves the dilation out of this
        padding_low.append(truncated_quotient(surplus, 2) if same else pads[axis])
    return Window(*steps, tuple(padding_low), tuple(outputs))


def _to_group_matrices(weight: Array, groups: int, dtype: np.dtype) -> Array:
    """[groups, inputs, taps * outputs], with inputs and outputs counted per group."""
    inputs, outputs = weight.shape[0] // groups, weight.shape[1]
    moved = weight.reshape(groups, inputs, outputs, -1).transpose(0, 1, 3, 2)
    return moved.reshape(groups, inputs, -1).astype(dtype, copy=False)


def _compute_columns(call: Call, x: Array, weight: Weight | Array, groups: int) -> Array:
    """Return each input position's contribution to each tap, as [N, spatial..., taps, outputs]."""
    dtype = get_operand_dtype(call, weight.dtype)
    if groups == 1:
        return matmul(call, x, call.prepare_weight(weight, _to_group_matrices, 1, dtype)[0])
    if groups == weight.shape[0] and weight.shape[1] == 1:
        dtype = get_accumulator_dtype(x.dtype)
        return x[..., None, :].astype(dtype) * call.prepare_weight(weight, move_taps_first, dtype)
    rows, taps = math.prod(x.shape[:-1]), math.prod(weight.shape[2:])
    parts = x.reshape(rows, groups, x.shape[-1] // groups).transpose(1, 0, 2)
    product = matmul(call, parts, call.prepare_weight(weight, _to_group_matrices, groups, dtype))
    return product.reshape(groups, rows, taps, weight.shape[1]).transpose(1, 2, 0, 3)


def deconvolve(call: Call, x: Array, weight: Weight | Array, window: Window, groups: int) -> Array:
    """`x` [N, spatial..., C] with `weight` [C, out / groups, kernel...], without bias."""
    if weight.shape[0] != x.shape[-1] or x.shape[-1] % groups or len(window.kernel) != x.ndim - 2:
        raise GraphError(f"expected an input for {groups} groups of weights {weight.shape}, got {x.shape}")
    outputs = weight.shape[1] * groups
    shape = (x.shape[0], *window.outputs, outputs)
    call.check_size(shape)
    call.flops = 2 * math.prod(x.shape[:-1]) * math.prod(weight.shape)
    if call.interpreter.shapes_only and call.xp is jnp:
        return jnp.zeros(shape, get_accumulator_dtype(x.dtype))
    kernels = call.get_kernels(x, weight) if x.dtype == np.float32 else None
    if kernels and isinstance(weight, Weight) and kernels.can_deconvolve(window):
        # Few filters would leave most lanes idle, whereas one product for all taps fills them.
        column_count, output_count = math.prod(weight.shape[1:]), outputs * math.prod(window.strides)
        is_narrow = outputs < kernels.target.lanes and column_count <= 4 * max(x.shape[-1], output_count)
        if not is_narrow or groups > 1 or is_symbolic(*x.shape):
            return kernels.deconvolve(x, weight, window, groups)
    columns = _compute_columns(call, x, weight, groups).reshape(*x.shape[:-1], *window.kernel, outputs)
    return overlap_add(call, columns, window)


@op("Deconvolution", "DeconvolutionDepthwise", params=s.Convolution2D, batch_rule=batch_rules.first_axis)
def deconvolution(call: Call[s.Convolution2D], x: Tensor, *operands: Tensor) -> Tensor:
    """Further inputs are the weight and bias, if computed, then the result's shape as NHWC, if flagged."""
    image, common, output_sizes = as_image(x), call.params.common, None
    if common.has_output_shape and operands:
        output_sizes, operands = operands[-1].ints()[1:3], operands[:-1]
        if any(not is_symbolic(size) and size <= 0 for size in output_sizes):
            output_sizes = None
    channels, kernel = image.shape[-1], (common.kernel_y, common.kernel_x)
    steps = kernel, (common.stride_y, common.stride_x), (common.dilate_y, common.dilate_x)
    window = _make_transposed_window(common, image.shape[1:3], steps, get_pads(common), output_sizes)
    depthwise = call.node.op == "DeconvolutionDepthwise"
    groups = max(channels if depthwise else common.group, 1)
    if operands:
        weight = operands[0].dense.reshape(channels, -1, *kernel)
    else:
        weight = call.get_lazy_weight("weight", (channels, common.output_count // groups, *kernel))
    result = deconvolve(call, image, weight, window, groups)
    return from_image(x, add_bias_and_activate(call, result, *operands[1:2]))


@op("ConvTranspose3D", params=s.Convolution3D, batch_rule=batch_rules.first_axis)
def deconvolution_3d(
    call: Call[s.Convolution3D], x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    common, volume = call.params.common, x.channels_last
    groups, kernel, ones = max(common.group, 1), common.kernels or (), (1,) * (x.ndim - 2)
    pads = common.pads or (0,) * len(ones)
    steps = kernel, common.strides or ones, common.dilates or ones
    pads = pads * 2 if len(pads) == len(ones) else pads
    window = _make_transposed_window(common, volume.shape[1:-1], steps, pads)
    shape = (volume.shape[-1], common.output_count // groups, *kernel)
    filters = call.get_lazy_weight("weight", shape) if weight is None else weight.dense.reshape(shape)
    result = deconvolve(call, volume, filters, window, groups)
    return x.from_channels_last(add_bias_and_activate(call, result, bias))

"""Reductions and Softmax."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mnnjax.frontend import schema as s
from mnnjax.frontend.schema import Reduce
from mnnjax.lowering.algorithms import logarithms, reductions
from mnnjax.lowering.algorithms.formulas import get_max_value, get_min_value
from mnnjax.lowering.interpreter import Array, Call, Tensor, batch_rules, elementwise_op, namespace
from mnnjax.lowering.ops.binary import apply_binary
from mnnjax.lowering.ops.reshaping import remove_axes


def _mean(call: Call, x: Array, axes: reductions.Axes) -> Array:
    if x.dtype.kind == "f":
        return reductions.reduce_mean(call, x, axes)
    total = reductions.reduce_sum(call, x, axes)
    count = call.xp.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype)
    return apply_binary(s.Binary.REALDIV, total, count)


def _log_mean_exp(x: Array, axes: reductions.Axes) -> Array:
    count = namespace(x).asarray(math.prod(x.shape[axis] for axis in axes), np.float32)
    return logarithms.log_sum_exp(x, axes) - namespace(x).log(count)


_REDUCERS: dict[Reduce, Callable[[Call, Array, reductions.Axes], Array]] = {
    Reduce.SUM: reductions.reduce_sum,
    Reduce.ASUM: lambda call, x, axes: reductions.reduce_sum(call, abs(x), axes),
    Reduce.SUMSQ: lambda call, x, axes: reductions.reduce_sum(call, x * x, axes),
    Reduce.MEAN: _mean,
    Reduce.MAXIMUM: lambda call, x, axes: call.xp.max(x, axes, keepdims=True, initial=get_min_value(x.dtype)),
    Reduce.MINIMUM: lambda call, x, axes: call.xp.min(x, axes, keepdims=True, initial=get_max_value(x.dtype)),
    Reduce.PROD: lambda call, x, axes: call.xp.prod(x, axes, keepdims=True),
    Reduce.ANY: lambda call, x, axes: call.xp.any(x != 0, axes, keepdims=True),
    Reduce.ALL: lambda call, x, axes: call.xp.all(x != 0, axes, keepdims=True),
}


def _resolve_axes(call: Call[s.Reduction], x: Tensor, listed: Sequence[int]) -> list[int]:
    """Return the sorted, non-negative axes to reduce. An empty list selects all."""
    if not listed or not x.ndim:
        return list(range(x.ndim))
    if call.params.axes:
        # The Caffe importer lists the axes from the first one up to 3, whatever the rank or the sign.
        is_caffe = call.source == s.Source.CAFFE
        if is_caffe and listed[0] < 0 and list(listed) == list(range(listed[0], 4)):
            listed = range(listed[0], 0)
        elif is_caffe or min(listed) < x.ndim:
            listed = [axis for axis in listed if axis < x.ndim]
    return sorted({x.axis(axis) for axis in listed})


@elementwise_op("Reduction", params=s.Reduction, batch_rule=batch_rules.any_axis)
def reduction(call: Call[s.Reduction], x: Tensor, axes: Tensor | None = None) -> Tensor:
    listed = call.params.axes or (axes.ints() if axes is not None else ())
    if axes is not None and not listed and call.is_from_tensorflow:
        return x  # no axes means none in TensorFlow, and all in ONNX
    params, reduced = call.params, _resolve_axes(call, x, listed)
    call.flops = x.size

    def reduce_axes(reducer: Callable[[Array, reductions.Axes], Array], operand: Tensor) -> Tensor:
        physical_axes = tuple(map(operand.get_physical_axis, reduced))
        result = operand.like(reducer(operand.data, physical_axes).astype(x.dtype))
        return result if params.keep_dims else remove_axes(result, reduced)

    result = reduce_axes(partial(_REDUCERS[params.operation], call), x)
    if params.coefficient not in (0, 1):  # 0 is the default of an omitted field
        return result.like((result.data * params.coefficient).astype(x.dtype))
    if params.operation not in (Reduce.SUM, Reduce.MEAN):
        return result
    reducer = logarithms.log_sum_exp if params.operation == Reduce.SUM else _log_mean_exp
    return logarithms.propagate_logarithm(result, [x], partial(reduce_axes, reducer))


@elementwise_op("Softmax", params=s.Axis, batch_rule=batch_rules.except_axis_attribute)
def softmax(call: Call[s.Axis], x: Tensor) -> Tensor:
    call.flops = 5 * x.size
    axis = x.get_physical_axis(call.params.axis)
    return logarithms.attach_logarithm(
        x.like(reductions.softmax(call, x.data, axis)),
        lambda: x.like(reductions.log_softmax(call, x.data, axis)),
    )
